"""Copies of a session: a fork, and the file that moves one between deployments."""
