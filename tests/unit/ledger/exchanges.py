"""One call with its result, and what the ledger makes of some."""

import json

from remory.ledger.entries import build_ledger
from tests.support.histories import calls, result


def use(tool, arguments, text, **flags):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    made = {"id": "same", "type": "function", "function": {"name": tool, "arguments": written}}
    return [calls(made), result("same", text) | flags]


def run(command, text="", **flags):
    return use("bash", {"command": command}, text, **flags)


def listed(messages, status):
    return [entry.target for entry in build_ledger(messages) if entry.status == status]


def statuses(messages):
    return [entry.status for entry in build_ledger(messages)]


def lines(messages):
    return [str(entry) for entry in build_ledger(messages)]
