"""The ledger: what an agent tried and how each call ended, read from its history without a model.

`actions` says what a call does, `outcomes` whether it worked, and `effects` what it left behind.
`entries` puts the three together. `shell` and `results` parse commands and their output.
"""
