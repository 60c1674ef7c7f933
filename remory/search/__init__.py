"""Finding old text in a session's raw history, by its words and by its meaning."""
