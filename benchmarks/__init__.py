"""Timings. docs/performance.md explains each."""
