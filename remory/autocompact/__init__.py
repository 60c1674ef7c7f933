"""Compacting on an agent's behalf: when to begin, which version to apply, and when to wait.

The proxy and the LangChain middleware both make a `ModelCall` for each call to the model.
S3 alone decides what is sent. What a process remembers only saves time, so any replica can
serve any call.
"""
