"""The ledger: what an agent tried and how each call ended, read from its history without a model.

`actions` says what a call does, `outcomes` whether it worked, and `effects` what it left behind.
`entries` puts the three together, with `background` for jobs that outlast their call and `mending`
for failures that later work supersedes. `shell` and `wrappers` parse commands. `results`, `wording`
and `reasons` read their output. `lines` shortens targets for display.
"""
