"""Handover notes: what the next task on a repository should know of the earlier ones."""
