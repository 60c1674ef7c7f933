"""Sessions in S3: keys, records and the conditional commit."""
