"""Converting the messages of other APIs and SDKs to OpenAI chat messages.

There is a reader for each API, and each writes into a `Reading`. `mixed` picks the reader.
"""
