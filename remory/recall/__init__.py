"""Reserved for the ledger and for search over the raw history."""
