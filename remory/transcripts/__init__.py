"""Reading agents' log files. Only the commands, training and evaluation need this.

`files` turns a file into JSON values, and `detect` finds their format. Each format has a module
with `recognises` and `read`, and with `tips` if one log can hold several conversations.
"""
