"""The worker's part in recall."""
