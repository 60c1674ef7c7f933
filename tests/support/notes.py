"""Steps to put in a history, and the text of the context that it folds to."""

import json

from remory.history.messages import text_of
from tests.support.contexts import check_context, plan
from tests.support.histories import call, calls, history, result


def tool(call_id, name, output, **arguments):
    made = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [calls(made), result(call_id, output if isinstance(output, str) else json.dumps(output))]


def chatter(num_steps):
    """Steps with long outputs that nothing later needs."""
    return [
        message
        for step in range(num_steps)
        for message in (
            calls(call(f"n{step}", f"ls {'d' * step}")),
            result(f"n{step}", f"{'a' * step} and more\n" * 40),
        )
    ]


def context_of(turns, tokens=2500, **options):
    messages = [*history(0), *turns]
    context = check_context(messages, *plan(messages, tokens, **{"summary": None, "rows": 0} | options))
    return "\n".join(text_of(message) for message in context)
