"""Timings. docs/measurements.md explains each."""
