"""Ways to write the text summary of a folded history."""
