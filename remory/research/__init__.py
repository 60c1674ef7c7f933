"""Research: a model answers a question from the raw history, with quotes that are checked."""
