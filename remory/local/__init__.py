"""Redis, S3, Triton and a worker as plain processes on one machine."""
