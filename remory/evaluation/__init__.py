"""Measuring whether a memory is worth its room. docs/training.md explains the method."""
