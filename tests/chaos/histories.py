"""Small requests that are just over their budget. No two sessions or steps have the same text."""

from dataclasses import dataclass, replace

from tests.support.histories import call, calls, result, user

BUDGET = 300
PREFIX_LENGTH = 2
_FIRST_STEPS = 7


@dataclass(frozen=True)
class Request:
    """The workload's own copy of what it submits. `messages` is always the whole history."""

    messages: list
    tools: list
    summary: str | None = None


def first_request(rng):
    opening = [{"role": "system", "content": "You are a coding agent."}, user(f"Fix export {rng.randrange(10**6)}.")]
    return Request(opening + _steps(rng, _FIRST_STEPS), [])


def grown(request, rng):
    instruction = [user(f"Keep part{rng.randrange(100)}.py.")] if rng.random() < 0.1 else []
    summary = f"Read {rng.randrange(10**6)} invoices." if rng.random() < 0.3 else None
    return Request(request.messages + instruction + _steps(rng, rng.randint(1, 2)), request.tools, summary)


def rewound(request, rng):
    ends = [at + 1 for at, message in enumerate(request.messages) if message["role"] == "tool"]
    return replace(request, messages=request.messages[: rng.choice(ends[_FIRST_STEPS - 1 :])])


def edited(request, rng):
    messages = list(request.messages)
    at = rng.choice([at for at, message in enumerate(messages) if message["role"] in ("user", "tool")])
    messages[at] = messages[at] | {"content": f"{messages[at]['content']} ({rng.randrange(1000)})"}
    return replace(request, messages=messages)


def retooled(request, rng):
    tools = [] if request.tools else [{"type": "function", "function": {"name": f"run{rng.randrange(10)}"}}]
    return replace(request, tools=tools)


def _steps(rng, count):
    messages = []
    for number in (rng.randrange(10**9) for _ in range(count)):
        output = "Error: no such file" if rng.random() < 0.1 else "invoice ok"
        messages += [
            calls(call(f"c{number}", f"cat part{number % 1000}.py")),
            result(f"c{number}", f"{output} {number}"),
        ]
    return messages
