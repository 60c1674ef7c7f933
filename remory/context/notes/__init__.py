"""The message after the summary, which holds whatever the agent is likely to need next.

`words`, `plans`, `tried` and `steps` cut a history into notes. `weights` and `usage` say what their
text and their values are worth. `ranking` picks from them until the room is full, and `message`
puts the picks together.
"""
