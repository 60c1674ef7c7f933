"""Reading agents' log files. Only the commands, training and evaluation need it."""
