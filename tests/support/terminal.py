"""Starting a command with the signals that it would have on a terminal."""

import sys

# A shell's background jobs ignore SIGINT, and those under `nohup` SIGHUP. Their children inherit that.
_LAUNCHER = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


def as_on_a_terminal(command):
    """`preexec_fn` would run gRPC's fork handlers in the child, where they sometimes abort."""
    return [sys.executable, "-c", _LAUNCHER, *command]
