"""The model as a server sees it: the wire protocol and the calls that it answers."""
