"""The message after the summary, which holds whatever the agent is likely to need next.

`words`, `plans` and `steps` cut a history into weighted notes, `ranking` picks from them until the
room is full, and `message` puts those together.
"""
