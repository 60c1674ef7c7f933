"""The ledger: what an agent tried and how each call ended, read from its history without a model.

Start at `entries`, which builds the ledger from these parts:

- `actions` says what a call does, and `effects` what it leaves behind.
- `outcomes` says how it ended, by asking `failures` and then `evidence`.
- `jobs` follows work that outlasts its call, with `background` to read the harness's reports.
- `mending` finds the failures that later work supersedes.
- `shell` and `wrappers` parse commands. `results`, `wording` and `reasons` read their output.
- `lines` shortens targets for display.
"""
