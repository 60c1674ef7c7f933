"""Experimental: the seven segments of a trajectory, and what each is worth to the next task.

The segments, and valuing each by leaving it out, are from the CoReMem method.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from remory.errors import InvalidInputError
from remory.handover.anchors import anchors_in
from remory.handover.commands import is_checker, script_of
from remory.handover.endings import exit_code_of
from remory.handover.paths import same_path
from remory.handover.rewards import check_steps
from remory.history.checks import check_messages
from remory.history.estimate import CountTokens, estimate_tokens
from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import Message, calls_of, text_of
from remory.ledger.actions import Action, actions_of
from remory.ledger.shell import statements_in

Task = TypeVar("Task")

Segment = Literal[
    "reasoning", "commands", "content_read", "test_output", "final_diff", "outcome", "scratch_files"
]
SEGMENTS: tuple[Segment, ...] = get_args(Segment)
_RESAMPLES = 4000
_DIFF = re.compile(r"^diff --git ", re.MULTILINE)
# What is left of a call written in text once its command is taken out: all from an opening tag on,
# or an empty code fence.
_WRITTEN_CALL = re.compile(
    r"<(tool_call|function|invoke|execute\w*)\b.*|```[\w-]*\s*```", re.DOTALL
)


class Part(NamedTuple):
    """The text that the message at `position` adds to one segment."""

    segment: Segment
    position: int
    text: str


@dataclass(frozen=True, kw_only=True)
class SegmentValue:
    """What one segment of a trajectory is worth to the next task."""

    steps_saved: float | None
    """The median, over pairs of runs, of the steps without it less the steps with it. It is None if
    no trajectory has the segment."""
    ci95: tuple[float, float] | None
    """A 95% interval for `steps_saved`. It comes from resampling whole tasks, so it needs two."""
    pairs: int
    tokens: float
    """Its mean size in the trajectories that have it."""

    @property
    def keep(self) -> bool:
        """Whether the segment saves steps."""
        return self.steps_saved is not None and self.steps_saved > 0


def split_segments(messages: Iterable[Any]) -> list[Part]:
    """Experimental. Return what the agent wrote and saw, in order, each part with its segment.

    The system prompt and the user's turns are in no segment.
    """
    history = check_messages(messages)
    exchanges = all_exchanges(history)
    changed_files = [anchor.target for anchor in anchors_in(history) if anchor.kind == "changed"]
    diffs = [each for each in exchanges if each.result and _DIFF.search(text_of(each.result))]
    final_diff = diffs[-1] if diffs else None

    parts = list(_parts_of_prose(history, exchanges))
    for exchange in exchanges:
        parts += _parts_of_call(exchange, changed_files, is_final_diff=exchange is final_diff)
    return sorted((part for part in parts if part.text.strip()), key=lambda part: part.position)


def value_segments(
    handoffs: Iterable[tuple[Iterable[Any], Task]],
    run: Callable[[Task, str, int], tuple[bool, int]],
    *,
    step_limit: int,
    repeats: int = 1,
    count_tokens: CountTokens = estimate_tokens,
) -> dict[Segment, SegmentValue]:
    """Experimental. Measure how many steps each segment saves the next task.

    A handoff is a trajectory and the task that follows it. That task is run with the whole
    trajectory as its memory, and then without each segment. A pair of runs shares a seed.

    `run(task, memory, seed)` starts from the repository as the trajectory left it, and returns
    whether it resolved the task and how many steps it took.
    """
    check_steps(0, step_limit)
    if repeats < 1:
        raise InvalidInputError(f"repeats must be 1 or more, got {repeats}")
    # All are read first, so that a bad one is refused before any costly run.
    split_handoffs = [(split_segments(messages), task) for messages, task in handoffs]

    def steps(task: Task, parts: Iterable[Part], seed: int) -> int:
        memory = "\n\n".join(f"[{part.segment}]\n{part.text}" for part in parts)
        is_resolved, taken = run(task, memory, seed)
        check_steps(taken, step_limit)
        return min(taken, step_limit) if is_resolved else step_limit

    savings: dict[Segment, list[list[int]]] = {segment: [] for segment in SEGMENTS}
    sizes: dict[Segment, list[int]] = {segment: [] for segment in SEGMENTS}
    for parts, task in split_handoffs:
        with_all = [steps(task, parts, seed) for seed in range(repeats)]
        for segment in dict.fromkeys(part.segment for part in parts):
            rest = [part for part in parts if part.segment != segment]
            saved = [steps(task, rest, seed) - with_all[seed] for seed in range(repeats)]
            savings[segment].append(saved)
            size = sum(count_tokens(part.text) for part in parts if part.segment == segment)
            sizes[segment].append(size)
    return {segment: _value_of(savings[segment], sizes[segment]) for segment in SEGMENTS}


def _parts_of_prose(history: Sequence[Message], exchanges: Sequence[Exchange]) -> Iterator[Part]:
    """Yield what the agent said besides its calls. Its last words are the outcome."""
    commands: dict[int, list[str]] = {}
    for exchange in exchanges:
        commands.setdefault(exchange.call_at, []).append(actions_of(exchange.call)[0].target)
    turns = [at for at, message in enumerate(history) if message["role"] == "assistant"]
    for at in turns:
        message = history[at]
        thought = message.get("reasoning_content") or message.get("reasoning")
        if isinstance(thought, str):
            yield Part("reasoning", at, thought)

        text = text_of(message)
        has_native_calls = at in commands and bool(calls_of(message))
        if at in commands and not has_native_calls:
            text = _without_commands(text, commands[at])
        is_outcome = at == turns[-1] and not has_native_calls
        yield Part("outcome" if is_outcome else "reasoning", at, text.strip())


def _without_commands(text: str, commands: Sequence[str]) -> str:
    """Take the last copy of each command out of a turn's text, and the markup around it."""
    for command in commands:
        text = "".join(text.rsplit(command, 1))
    return _WRITTEN_CALL.sub("", text)


def _parts_of_call(
    exchange: Exchange, changed_files: Sequence[str], is_final_diff: bool
) -> Iterator[Part]:
    """Yield the scratch files that a call writes, then the rest of the call, then its result."""
    call = exchange.call
    at = exchange.call_at
    action = actions_of(call)[0]
    is_command = action.kind in ("command", "code")
    command = action.target if is_command else f"{call.name} {call.arguments}"
    if action.kind == "write" and _are_scratch([posixpath.normpath(action.target)], changed_files):
        yield Part("scratch_files", at, command)
        command = f"{call.name} {action.target}"
    elif action.kind == "command":
        for statement in statements_in(action.target, action.folder):
            outputs = [statement.path(file) for each in statement.programs for file in each.outputs]
            if statement.heredoc and _are_scratch(outputs, changed_files):
                yield Part("scratch_files", at, statement.heredoc)
                command = command.replace(statement.heredoc, "", 1)

    exit_code = exit_code_of(exchange.result) if exchange.result else None
    if exit_code is not None:
        command += f"\n(exit {exit_code})"
    yield Part("commands", at, command)

    if exchange.result and exchange.result_at is not None:
        segment = _segment_of_result(action, is_final_diff)
        yield Part(segment, exchange.result_at, text_of(exchange.result))


def _are_scratch(paths: Sequence[str], changed_files: Sequence[str]) -> bool:
    """Return whether there are paths, and none is among the files that the run left changed."""
    if not paths:
        return False
    return not any(same_path(path, changed) for path in paths for changed in changed_files)


def _segment_of_result(action: Action, is_final_diff: bool) -> Segment:
    if is_final_diff:
        return "final_diff"
    return "test_output" if _is_check(action) else "content_read"


def _is_check(action: Action) -> bool:
    if action.kind != "command":
        return False
    return any(
        is_checker(program) or script_of(program, statement.text)
        for statement in statements_in(action.target)
        for program in statement.programs
    )


def _value_of(savings: list[list[int]], sizes: list[int]) -> SegmentValue:
    """Sum up one segment. `savings` has a row for each task, and a column for each seed."""
    if not savings:
        return SegmentValue(steps_saved=None, ci95=None, pairs=0, tokens=0)
    by_task = np.array(savings)
    num_tasks = len(by_task)
    drawn_tasks = np.random.default_rng(0).integers(num_tasks, size=(_RESAMPLES, num_tasks))
    medians = np.median(by_task[drawn_tasks], axis=(1, 2))
    low, high = np.percentile(medians, [2.5, 97.5]).tolist()
    return SegmentValue(
        steps_saved=float(np.median(by_task)),
        ci95=(low, high) if num_tasks > 1 else None,
        pairs=by_task.size,
        tokens=float(np.mean(sizes)),
    )
