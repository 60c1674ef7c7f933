"""The ledger: what an agent tried, and how each call ended, read from its history without a model."""
