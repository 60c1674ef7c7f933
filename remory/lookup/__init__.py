"""Recall over stored sessions: building and loading their indexes, and their repositories' handover notes."""
