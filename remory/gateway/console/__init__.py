"""The console: pages that are rendered here, and that show one tenant."""
