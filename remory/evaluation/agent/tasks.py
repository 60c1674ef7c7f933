"""A task with simulated tools: its history so far, what its tools answer, and when it is solved."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from remory.history.messages import Message, Tool

Arguments = Mapping[str, Any]

_SYSTEM_PROMPT = "You are an operations agent. Do each request with one tool call at a time."
_ROOMS_OF_HISTORY = 3
_CHARACTERS_PER_TOKEN = 2
"""About right for these histories' logs. A task must not depend on any model's tokenizer."""
_EARLY_SHARE = 2 / 3
"""The step that matters lies in this first part of the history."""
_SERVICES = ("billing", "checkout", "search", "mailer", "gateway", "uploads", "reports", "login")
_LOG_EVENTS = (
    "served {big} requests, slowest in {small} ms",
    "cache holds {big} keys, with {small} evicted",
    "worker w{small} finished batch {big}",
    "rotated {small} files into archive-{big}.tar",
    "replica is {small} ms behind, at offset {big}",
)


class Action(NamedTuple):
    """A tool call."""

    name: str
    arguments: Arguments

    def as_call(self, call_id: str) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments)}
        return {"id": call_id, "type": "function", "function": function}


class Result(NamedTuple):
    """What a tool answers, and what that means for the task."""

    text: str
    is_error: bool = False
    solves: bool = False
    spoils: bool = False
    """Whether it did harm that no later call can mend."""


class Step(NamedTuple):
    """One request of the user's that the agent has already dealt with."""

    request: str
    action: Action
    result: Result
    remark: str


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """What a family of tasks decides. `build_task` surrounds it with routine work."""

    brief: str
    tools: list[Tool]
    key_step: Step
    lookalikes: list[Step]
    """Steps of the same kind about other things, so that the kind alone gives nothing away."""
    request: str
    right_action: Action
    respond: Callable[[Action], Result | None]
    """Returns None for a tool that it does not know."""


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    family: str
    history: list[Message]
    """It ends with the request that the model is to deal with."""
    compact_at: list[int]
    """The history's length at each compaction. The last is that of the whole."""
    scenario: Scenario

    @property
    def tools(self) -> list[Tool]:
        return [*self.scenario.tools, _READ_LOG]

    def run(self, action: Action) -> Result:
        result = self.scenario.respond(action)
        if result is not None:
            return result
        if action.name == "read_log":
            return Result("No new lines since the last read.")
        return error(f"there is no tool named {action.name}")


def tool(name: str, description: str, argument: str) -> Tool:
    """Define a tool that takes one string."""
    properties = {argument: {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def error(reason: str) -> Result:
    return Result(f"Error: {reason}.", is_error=True)


def argument_of(action: Action, name: str) -> str:
    return str(action.arguments.get(name, "")).strip()


_READ_LOG = tool("read_log", "Read the newest lines of a service's log.", "service")


def build_task(
    name: str, family: str, scenario: Scenario, room: int, compactions: int, rng: random.Random
) -> Task:
    """Put the scenario's steps among routine ones, in a history of about three rooms."""
    steps = list(scenario.lookalikes)
    services = rng.sample(_SERVICES, len(_SERVICES))
    wanted = _ROOMS_OF_HISTORY * room * _CHARACTERS_PER_TOKEN
    while _characters([*steps, scenario.key_step]) < wanted:
        steps.append(routine_step(services[len(steps) % len(services)], rng))
    rng.shuffle(steps)
    steps.insert(rng.randrange(max(1, int(len(steps) * _EARLY_SHARE))), scenario.key_step)

    history: list[Message] = [
        {"role": "system", "content": _SYSTEM_PROMPT},
        {"role": "user", "content": scenario.brief},
        {"role": "assistant", "content": "Understood."},
    ]
    step_ends = []
    for number, step in enumerate(steps):
        call_id = f"past{number:05d}"
        history += [
            {"role": "user", "content": step.request},
            {"role": "assistant", "content": "", "tool_calls": [step.action.as_call(call_id)]},
            {"role": "tool", "tool_call_id": call_id, "content": step.result.text},
            {"role": "assistant", "content": step.remark},
        ]
        step_ends.append(len(history))
    history.append({"role": "user", "content": scenario.request})

    # The earlier compactions divide the later part evenly, since the first room's worth fits.
    shares = [(number + 2) / (compactions + 1) for number in range(compactions - 1)]
    earlier = sorted({step_ends[int(share * (len(steps) - 1))] for share in shares})
    compact_at = [*earlier, len(history)]
    return Task(name=name, family=family, history=history, compact_at=compact_at, scenario=scenario)


def routine_step(service: str, rng: random.Random) -> Step:
    lines = []
    for event in rng.sample(_LOG_EVENTS, 4):
        text = event.format(big=rng.randrange(1000, 99999), small=rng.randrange(10, 999))
        lines.append(f"INFO {service}: {text}")
    return Step(
        request=f"Check the log of the {service} service.",
        action=Action("read_log", {"service": service}),
        result=Result("\n".join(lines)),
        remark=f"The {service} service looks healthy.",
    )


def _characters(steps: Sequence[Step]) -> int:
    return sum(
        len(step.request + json.dumps(step.action) + step.result.text + step.remark)
        for step in steps
    )
