"""The HTTP API and the proxy, which `remory serve` runs.

They need S3 and Redis, and never reach Triton.
"""
