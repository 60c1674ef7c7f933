"""The memory network and the frozen actor. Knows nothing of Redis, S3 or Celery."""
