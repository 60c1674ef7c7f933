"""Messages: reading and checking them, rendering them to ids, and fitting them to a budget."""
