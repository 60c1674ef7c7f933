"""A summary made without a model: one line for each step, dropping the least useful until it fits."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from remory.history.messages import Message, calls_of, text_of
from remory.history.shorten import largest
from remory.history.turns import is_result
from remory.layout import SUMMARY_HEADING
from remory.summary.task import SummaryTask

_HEADING = "Excerpts from earlier steps, oldest first:"
_FAILED = " -> FAILED: "
_LINE_CHARACTERS = 160
_FAILURE = re.compile(
    r"""\A\W{0,3}(error|fatal|failed|exception)\b|<returncode>-?[1-9]|\bexit (code|status):? -?[1-9]"""
    r"""|^Traceback \(most recent call last\)|\A\{\s*"error":\s*("[^"]|\{|true)""",
    re.IGNORECASE | re.MULTILINE,
)
_REASON = re.compile(r"error|fail|fatal|denied|not found|no such|refused|timed? ?out", re.IGNORECASE)
_FENCE = re.compile(r"```\w*\n(.+?)```", re.DOTALL)

# What is dropped last comes first.
_FAILURE_RANK, _CARRIED_RANK, _ACTION_RANK, _REMARK_RANK = range(4)


@dataclass(frozen=True)
class _Line:
    rank: int
    text: str


def summarise_extractively(task: SummaryTask) -> str:
    def fits(text: str, share: float = 1) -> bool:
        return len(task.prefix.renderer.encode(text)) <= task.target_tokens * share

    lines = [*_carried_lines(task.previous), *_new_lines(task.history, task.start, task.end)]
    # Someone else's prose keeps half the room, and beyond that competes with the steps on age.
    prose = [index for index, line in enumerate(lines) if line.rank == _CARRIED_RANK]
    kept = largest(len(prose), lambda count: fits("\n".join(lines[index].text for index in prose[:count]), 1 / 2))
    for index in prose[kept or 1 :]:
        lines[index] = _Line(_ACTION_RANK, lines[index].text)
    lines = [line for line in lines if fits(f"{_HEADING}\n- {line.text}")]
    # A repeated step counts once, where it last happened.
    lines = list(reversed({line.text: line for line in reversed(lines)}.values()))
    by_worth = sorted(range(len(lines)), key=lambda index: (lines[index].rank, -index))

    def write(count: int) -> str:
        kept = [f"- {lines[index].text}" for index in sorted(by_worth[:count])]
        return "\n".join([_HEADING, *kept]) if kept else f"Messages before number {task.end} are in the raw history."

    return write(largest(len(lines), lambda count: fits(write(count))) or 0)


def _carried_lines(summary: str | None) -> Iterator[_Line]:
    """Our own earlier lines compete with new ones on age; someone else's prose is kept before them."""
    ours = bool(summary and summary.startswith(_HEADING))
    for line in (summary or "").removeprefix(_HEADING).splitlines():
        line = line.removeprefix("- ").strip()
        for text in [line] if ours and line else textwrap.wrap(line, _LINE_CHARACTERS, break_on_hyphens=False):
            yield _Line(_FAILURE_RANK if _FAILED in text else _ACTION_RANK if ours else _CARRIED_RANK, text)


def _new_lines(history: list[Message], start: int, end: int) -> Iterator[_Line]:
    waiting: list[tuple[object, str]] = []
    for at, message in enumerate(history[start:end], start):
        text = text_of(message)
        if is_result(message):
            index = next((i for i, (id_, _) in enumerate(waiting) if id_ == message.get("tool_call_id")), 0)
            yield _outcome(waiting.pop(index)[1] if waiting else "Result", text)
            continue
        yield from (_Line(_ACTION_RANK, f"{action} -> no result") for _, action in waiting)
        waiting = [(call.id, _clip(f"{call.name}({call.arguments})")) for call in calls_of(message)]
        if message["role"] != "assistant":
            # The user's words have a message of their own, but another session's summary does not.
            if text.startswith(SUMMARY_HEADING):
                yield from _carried_lines(text.removeprefix(SUMMARY_HEADING))
        elif not waiting and any(map(is_result, history[at + 1 : at + 2])) and (commands := _FENCE.findall(text)):
            # Code that no observation follows was only shown, not run.
            waiting = [(None, _clip(commands[-1]))]
        elif text.strip():
            yield _Line(_REMARK_RANK, f"Said: {_clip(text)}")
    yield from (_Line(_ACTION_RANK, action) for _, action in waiting)


def _outcome(action: str, result: str) -> _Line:
    if not _FAILURE.search(result):
        return _Line(_ACTION_RANK, f"{action} -> {_clip(result) or 'done'}")
    reason = next((line for line in reversed(result.splitlines()) if _REASON.search(line)), result)
    return _Line(_FAILURE_RANK, f"{action}{_FAILED}{_clip(reason)}")


def _clip(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LINE_CHARACTERS else text[:_LINE_CHARACTERS] + "..."
