"""The three protocols that agents speak: OpenAI's chat completions and Responses, and Anthropic's.

Compaction works on chat messages. The other two are read as such, and a context goes back into the
agent's protocol, or on as chat completions to an upstream that speaks no other.
"""
