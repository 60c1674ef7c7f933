"""A summary made without a model: one line for each step, dropping the least useful until it fits."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from remory.context.fold import summary_text
from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import Message, calls_of, text_of
from remory.history.shorten import largest_fitting, one_line
from remory.history.turns import opening_summaries, origin_of, prefix_length
from remory.ledger.actions import actions_of
from remory.ledger.outcomes import outcome_of
from remory.summary.task import SummaryTask

_HEADING = "Excerpts from earlier steps, oldest first:"
_FAILED = " -> FAILED: "
_LINE_CHARACTERS = 160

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
    kept = largest_fitting(
        len(prose), lambda count: fits("\n".join(lines[index].text for index in prose[:count]), 1 / 2)
    )
    for index in prose[kept or 1 :]:
        lines[index] = _Line(_ACTION_RANK, lines[index].text)
    lines = [line for line in lines if fits(f"{_HEADING}\n- {line.text}")]
    # A repeated step counts once, where it last happened.
    lines = list(reversed({line.text: line for line in reversed(lines)}.values()))
    by_worth = sorted(range(len(lines)), key=lambda index: (lines[index].rank, -index))

    def write(count: int) -> str:
        kept = [f"- {lines[index].text}" for index in sorted(by_worth[:count])]
        return "\n".join([_HEADING, *kept]) if kept else f"Messages before number {task.end} are in the raw history."

    return write(largest_fitting(len(lines), lambda count: fits(write(count))) or 0)


def _carried_lines(summary: str | None) -> Iterator[_Line]:
    """Our own earlier lines compete with new ones on age; someone else's prose is kept before them."""
    ours = bool(summary and summary.startswith(_HEADING))
    for line in (summary or "").removeprefix(_HEADING).splitlines():
        line = line.removeprefix("- ").strip()
        for text in [line] if ours and line else textwrap.wrap(line, _LINE_CHARACTERS, break_on_hyphens=False):
            yield _Line(_FAILURE_RANK if _FAILED in text else _ACTION_RANK if ours else _CARRIED_RANK, text)


def _new_lines(history: list[Message], start: int, end: int) -> Iterator[_Line]:
    pinned = opening_summaries(history, prefix_length(history))
    messages = history[start:end]
    exchanges = all_exchanges(messages)
    lines = [(each.result_at or each.call_at, _step(each, messages[each.call_at])) for each in exchanges]
    answers = {each.result_at for each in exchanges}
    commands = {each.call_at for each in exchanges if not calls_of(messages[each.call_at])}
    # The user's words have a message of their own.
    for at, message in enumerate(messages):
        origin, text = origin_of(history, start + at), text_of(message)
        if start + at in pinned:
            continue
        if origin == "observation" and at not in answers:
            lines.append((at, _Line(_ACTION_RANK, f"Result -> {_clip(text) or 'done'}")))
        elif origin == "summary":
            lines += [(at, line) for line in _carried_lines(summary_text(message))]
        elif origin == "assistant" and at not in commands and text.strip():
            lines.append((at, _Line(_REMARK_RANK, f"Said: {_clip(text)}")))
    return (line for _, line in sorted(lines, key=lambda each: each[0]))


def _step(exchange: Exchange, caller: Message) -> _Line:
    call, action = exchange.call, actions_of(exchange.call)[0]
    step = _clip(
        f"{call.name}({call.arguments})"
        if calls_of(caller) or action.kind not in ("command", "code")
        else action.target
    )
    if exchange.result is None:
        return _Line(_ACTION_RANK, f"{step} -> no result")
    status, reason = outcome_of(action, exchange.result)
    if status == "failed":
        return _Line(_FAILURE_RANK, f"{step}{_FAILED}{_clip(reason)}")
    return _Line(_ACTION_RANK, f"{step} -> {_clip(text_of(exchange.result)) or 'done'}")


def _clip(text: str) -> str:
    return one_line(text, _LINE_CHARACTERS)
