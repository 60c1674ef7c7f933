"""Experimental: CoReMem's seven segments of a trajectory, and what each is worth to the next task."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from remory.errors import InvalidInputError
from remory.handover.anchors import anchors_in, exit_code_of, same_path
from remory.handover.commands import is_checker, script_of
from remory.handover.rewards import check_steps
from remory.history.checks import check_messages
from remory.history.estimate import CountTokens, estimate_tokens
from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import calls_of, text_of
from remory.ledger.actions import Action, actions_of
from remory.ledger.shell import statements_in

Task = TypeVar("Task")

Segment = Literal["reasoning", "commands", "content_read", "test_output", "final_diff", "outcome", "scratch_files"]
SEGMENTS: tuple[Segment, ...] = get_args(Segment)
_RESAMPLES = 4000
_DIFF = re.compile(r"^diff --git ", re.MULTILINE)
_WRITTEN_CALL = re.compile(r"<(tool_call|function|invoke|execute\w*)\b.*|```[\w-]*\s*```", re.DOTALL)


class Part(NamedTuple):
    segment: Segment
    position: int
    text: str


@dataclass(frozen=True, kw_only=True)
class SegmentValue:
    steps_saved: float | None
    """The median over pairs of the steps without it, less the steps with it. None if no trajectory has it."""
    ci95: tuple[float, float] | None
    """From drawing whole tasks, so it needs two of them."""
    pairs: int
    tokens: float
    """Its mean size in the trajectories that have it."""

    @property
    def keep(self) -> bool:
        return (self.steps_saved or 0) > 0


def split_segments(messages: Iterable[Any]) -> list[Part]:
    """Experimental. What the agent wrote and saw, in order. The system prompt and the user's turns are in none."""
    history = check_messages(messages)
    exchanges = all_exchanges(history)
    lasting = [anchor.target for anchor in anchors_in(history) if anchor.kind == "changed"]
    diffs = [each for each in exchanges if each.result and _DIFF.search(text_of(each.result))]
    parts: list[Part] = []
    commands: dict[int, list[str]] = {}
    for exchange in exchanges:
        commands.setdefault(exchange.call_at, []).append(actions_of(exchange.call)[0].target)
        parts += _parts_of(exchange, lasting, is_final_diff=bool(diffs) and exchange is diffs[-1])
    turns, said = [at for at, message in enumerate(history) if message["role"] == "assistant"], []
    for at in turns:
        text = text_of(history[at])
        if at in commands and not calls_of(history[at]):
            for command in commands[at]:
                text = "".join(text.rsplit(command, 1))
            text = _WRITTEN_CALL.sub("", text)
        thought = history[at].get("reasoning_content") or history[at].get("reasoning")
        said += [Part("reasoning", at, thought)] if isinstance(thought, str) else []
        is_outcome = at == turns[-1] and (at not in commands or not calls_of(history[at]))
        said.append(Part("outcome" if is_outcome else "reasoning", at, text.strip()))
    return sorted((part for part in said + parts if part.text.strip()), key=lambda part: part.position)


def value_segments(
    handoffs: Iterable[tuple[Iterable[Any], Task]],
    run: Callable[[Task, str, int], tuple[bool, int]],
    *,
    step_limit: int,
    repeats: int = 1,
    count_tokens: CountTokens = estimate_tokens,
) -> dict[Segment, SegmentValue]:
    """Experimental. Runs each next task with the whole earlier trajectory as its memory, and without each segment.

    A handoff is a trajectory and the task that follows it. `run(task, memory, seed)` starts from the repository as
    that trajectory left it, and returns whether it resolved the task and its steps. A pair of runs shares a seed.
    """
    check_steps(0, step_limit)
    if repeats < 1:
        raise InvalidInputError(f"repeats must be 1 or more, got {repeats}")

    def steps(task: Task, parts: Iterable[Part], seed: int) -> int:
        is_resolved, taken = run(task, "\n\n".join(f"[{part.segment}]\n{part.text}" for part in parts), seed)
        check_steps(taken, step_limit)
        return min(taken, step_limit) if is_resolved else step_limit

    savings: dict[Segment, list[list[int]]] = {segment: [] for segment in SEGMENTS}
    sizes: dict[Segment, list[int]] = {segment: [] for segment in SEGMENTS}
    # All are read first, so that a bad one is refused before any costly run.
    for parts, task in [(split_segments(messages), task) for messages, task in handoffs]:
        with_all = [steps(task, parts, seed) for seed in range(repeats)]
        for segment in dict.fromkeys(part.segment for part in parts):
            rest = [part for part in parts if part.segment != segment]
            savings[segment].append([steps(task, rest, seed) - with_all[seed] for seed in range(repeats)])
            sizes[segment].append(sum(count_tokens(part.text) for part in parts if part.segment == segment))
    return {segment: _value_of(savings[segment], sizes[segment]) for segment in SEGMENTS}


def _parts_of(exchange: Exchange, lasting: Sequence[str], is_final_diff: bool) -> Iterator[Part]:
    def is_scratch(paths: Sequence[str]) -> bool:
        return bool(paths) and not any(same_path(path, each) for path in paths for each in lasting)

    action, at = actions_of(exchange.call)[0], exchange.call_at
    command = action.target if action.kind in ("command", "code") else f"{exchange.call.name} {exchange.call.arguments}"
    if action.kind == "write" and is_scratch([posixpath.normpath(action.target)]):
        yield Part("scratch_files", at, command)
        command = f"{exchange.call.name} {action.target}"
    for statement in statements_in(action.target, action.folder) if action.kind == "command" else ():
        if statement.heredoc and is_scratch(
            [statement.path(file) for each in statement.programs for file in each.outputs]
        ):
            yield Part("scratch_files", at, statement.heredoc)
            command = command.replace(statement.heredoc, "", 1)
    code = exit_code_of(exchange.result) if exchange.result else None
    yield Part("commands", at, command if code is None else f"{command}\n(exit {code})")
    if exchange.result and exchange.result_at is not None:
        segment: Segment = "final_diff" if is_final_diff else "test_output" if _is_check(action) else "content_read"
        yield Part(segment, exchange.result_at, text_of(exchange.result))


def _is_check(action: Action) -> bool:
    statements = statements_in(action.target) if action.kind == "command" else []
    return any(is_checker(program) or script_of(program, each.text) for each in statements for program in each.programs)


def _value_of(savings: list[list[int]], sizes: list[int]) -> SegmentValue:
    if not savings:
        return SegmentValue(steps_saved=None, ci95=None, pairs=0, tokens=0)
    by_task = np.array(savings)
    drawn = np.random.default_rng(0).integers(len(by_task), size=(_RESAMPLES, len(by_task)))
    low, high = np.percentile(np.median(by_task[drawn], axis=(1, 2)), [2.5, 97.5]).tolist()
    return SegmentValue(
        steps_saved=float(np.median(by_task)),
        ci95=(low, high) if len(by_task) > 1 else None,
        pairs=by_task.size,
        tokens=float(np.mean(sizes)),
    )
