"""A summary made without a model: a line for each step, less the least useful until it fits."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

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
_PROSE_SHARE = 1 / 2


class _Rank(IntEnum):
    """The higher the rank, the sooner a line is dropped. Within a rank, the oldest goes first."""

    FAILURE = 0
    PROSE = 1
    """A line of an earlier summary that someone else wrote."""
    ACTION = 2
    REMARK = 3


@dataclass(frozen=True)
class _Line:
    rank: _Rank
    text: str


def summarise_extractively(task: SummaryTask) -> str:
    """Return the most useful lines of the previous summary and the new steps, oldest first."""

    def fits(text: str, share: float = 1) -> bool:
        return len(task.prefix.renderer.encode(text)) <= task.target_tokens * share

    lines = [*_carried_lines(task.previous), *_new_lines(task.history, task.start, task.end)]
    lines = _demote_excess_prose(lines, lambda text: fits(text, _PROSE_SHARE))
    lines = [line for line in lines if fits(f"{_HEADING}\n- {line.text}")]
    lines = _without_repeats(lines)
    most_useful_first = sorted(range(len(lines)), key=lambda index: (lines[index].rank, -index))

    def write(count: int) -> str:
        kept = [f"- {lines[index].text}" for index in sorted(most_useful_first[:count])]
        if not kept:
            return f"Messages before number {task.end} are in the raw history."
        return "\n".join([_HEADING, *kept])

    count = largest_fitting(len(lines), lambda count: fits(write(count))) or 0
    return write(count)


def _carried_lines(summary: str | None) -> Iterator[_Line]:
    """Yield the lines of an earlier summary.

    Our own lines compete with new ones on age. Someone else's prose is kept before them.
    """
    if not summary:
        return
    is_ours = summary.startswith(_HEADING)
    usual_rank = _Rank.ACTION if is_ours else _Rank.PROSE
    for line in summary.removeprefix(_HEADING).splitlines():
        line = line.removeprefix("- ").strip()
        if is_ours and line:
            texts = [line]
        else:
            texts = textwrap.wrap(line, _LINE_CHARACTERS, break_on_hyphens=False)
        for text in texts:
            yield _Line(_Rank.FAILURE if _FAILED in text else usual_rank, text)


def _new_lines(history: list[Message], start: int, end: int) -> list[_Line]:
    """Return the lines of the messages from `start` up to `end`, in order.

    The user's words get none, since the context has a message of its own for them. Nor do the
    summaries that the history opens with, which the fold keeps.
    """
    inherited = opening_summaries(history, prefix_length(history))
    messages = history[start:end]
    exchanges = all_exchanges(messages)
    placed = [
        (each.result_at or each.call_at, _step_line(each, messages[each.call_at]))
        for each in exchanges
    ]
    paired_results = {each.result_at for each in exchanges}
    commands_in_text = {each.call_at for each in exchanges if not calls_of(messages[each.call_at])}
    for at, message in enumerate(messages):
        if start + at in inherited:
            continue
        origin = origin_of(history, start + at)
        text = text_of(message)
        if origin == "observation" and at not in paired_results:
            placed.append((at, _Line(_Rank.ACTION, f"Result -> {_clip(text) or 'done'}")))
        elif origin == "summary":
            placed += [(at, line) for line in _carried_lines(summary_text(message))]
        elif origin == "assistant" and at not in commands_in_text and text.strip():
            placed.append((at, _Line(_Rank.REMARK, f"Said: {_clip(text)}")))
    placed.sort(key=lambda each: each[0])
    return [line for _, line in placed]


def _step_line(exchange: Exchange, caller: Message) -> _Line:
    """Return the line for one call: what was done, and what came of it."""
    call = exchange.call
    action = actions_of(call)[0]
    is_command_in_text = not calls_of(caller) and action.kind in ("command", "code")
    step = _clip(action.target if is_command_in_text else f"{call.name}({call.arguments})")
    if exchange.result is None:
        return _Line(_Rank.ACTION, f"{step} -> no result")
    status, reason = outcome_of(action, exchange.result)
    if status == "failed":
        return _Line(_Rank.FAILURE, f"{step}{_FAILED}{_clip(reason)}")
    return _Line(_Rank.ACTION, f"{step} -> {_clip(text_of(exchange.result)) or 'done'}")


def _demote_excess_prose(lines: list[_Line], fits_share: Callable[[str], bool]) -> list[_Line]:
    """Make the prose beyond its share compete with the steps on age. Its first line never does."""
    prose = [index for index, line in enumerate(lines) if line.rank == _Rank.PROSE]

    def fits(count: int) -> bool:
        return fits_share("\n".join(lines[index].text for index in prose[:count]))

    num_kept = largest_fitting(len(prose), fits) or 1
    demoted = list(lines)
    for index in prose[num_kept:]:
        demoted[index] = _Line(_Rank.ACTION, lines[index].text)
    return demoted


def _without_repeats(lines: list[_Line]) -> list[_Line]:
    """Keep a repeated line once, where it last stood and with the rank that it first had."""
    newest_first = {line.text: line for line in reversed(lines)}
    return list(reversed(newest_first.values()))


def _clip(text: str) -> str:
    return one_line(text, _LINE_CHARACTERS)
