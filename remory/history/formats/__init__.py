"""One reader for each log format. All of them write OpenAI chat messages into a `Reading`."""
