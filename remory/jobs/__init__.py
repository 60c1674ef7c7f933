"""Job records in S3 and the queue in Redis."""
