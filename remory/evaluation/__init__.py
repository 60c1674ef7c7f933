"""Reserved for measuring what a memory is worth."""
