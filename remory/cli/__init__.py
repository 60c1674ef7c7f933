"""The `remory` command."""
