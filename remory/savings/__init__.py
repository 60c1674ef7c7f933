"""What compaction saved and what it cost, for a session and for a tenant."""
