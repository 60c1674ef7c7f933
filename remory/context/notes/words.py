"""Notes of what the user said, and of the harness's notices, which are kept apart from that."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from remory.context.notes.note import Fragment, Note, Section, fading, prose, singly
from remory.history.exchanges import native_exchanges
from remory.history.messages import SYSTEM_ROLES, Message, text_of
from remory.history.notices import Notice, split_notices, split_trailing_notices
from remory.history.shorten import is_rule, one_line
from remory.history.speech import Utterance
from remory.history.turns import origin_of
from remory.ledger.actions import actions_of
from remory.ledger.outcomes import outcome_of

_CURRENT_REQUEST = 1000.0
_RULE = 60.0
_OTHER_WORDS = 30.0
_LEAST_WORDS = 2.5
_CHATTER = 3.0
_ROUTINE_REQUEST = 0.3
_SYSTEM_MESSAGE = 60.0
_NOTICE = 9.0
_PASSING_NOTICE = 0.5

_LONGEST_UNCUT = 400
"""A shorter text is kept whole or not at all, since half of it could mean something else."""
_SHORTEST_REQUEST = 30
_WORD = re.compile(r"[^\W\d]+")
_OPENING_WORDS = 4
_MOST_TURNS_WITH_ONE_OPENING = 2
_MOST_NOTICES = 20
_MODE = re.compile(r"\b(\w{1,20})[ _-]mode\b", re.IGNORECASE)
_IN_A_MODE = re.compile(
    r"\A\W*(?:you are (?:now |currently )?in [\w-]{1,20} mode|[\w-]{1,20} mode is (?:active|on)\b)",
    re.IGNORECASE,
)
_SWITCHES_MODE = ("switchmode", "setmode", "changemode")
_ANY_MODE = ""


def user_notes(said: Sequence[Utterance], carried_out: Collection[int]) -> Iterator[Note]:
    """Yield a note for each thing that was said, where it was said last, and the newest first.

    `carried_out` has the positions of the requests that the agent acted on and then reported on.
    """
    uses = Counter(_opening_words(each.text) for each in said)
    latest = {each._replace(position=0): each for each in said}
    newest_first = sorted(latest.values(), reverse=True)

    def is_chatter(utterance: Utterance) -> bool:
        return uses[_opening_words(utterance.text)] > _MOST_TURNS_WITH_ONE_OPENING

    # "Go on" is no request of its own, so the current one may lie before the newest turn.
    requests = (each for each in newest_first if len(each.text) >= _SHORTEST_REQUEST)
    current = [*newest_first[:1], next(requests, None)]
    num_newer: Counter[bool] = Counter()
    for utterance in newest_first:
        rank = num_newer[is_chatter(utterance)]
        num_newer[is_chatter(utterance)] += 1
        if utterance in current:
            weight = _CURRENT_REQUEST
        elif is_chatter(utterance):
            is_done = utterance.position in carried_out
            weight = (_ROUTINE_REQUEST if is_done else _CHATTER) * fading(rank, 4)
        else:
            weight = _LEAST_WORDS + _OTHER_WORDS * fading(rank, 3) ** 2
        yield _user_note(utterance, weight, rule_weight=_RULE * fading(rank, 10))


def _user_note(utterance: Utterance, weight: float, rule_weight: float) -> Note:
    text = utterance.text
    if len(text) <= _LONGEST_UNCUT:
        body = [Fragment(text, weight, joiner="")]
    else:
        body = prose(text, weight, half_length=_LONGEST_UNCUT)
    for fragment in body:
        if is_rule(fragment.text):
            fragment.weight = max(fragment.weight, rule_weight)

    speaker = f"{one_line(utterance.speaker, 64)}: " if utterance.speaker else ""
    question = one_line(utterance.question, _LONGEST_UNCUT)
    context = f'(after you said "{question}") ' if question else ""
    return Note(
        section=Section.USER,
        position=utterance.position,
        heading=Fragment(f"- {context}{speaker}", weight if len(body) == 1 else body[0].weight),
        body=body,
        offers=singly(body),
        is_essential=weight == _CURRENT_REQUEST,
    )


def notice_notes(
    history: Sequence[Message], start: int, ages: Sequence[int], except_at: Collection[int]
) -> list[Note]:
    """Return the newest notices. None is kept without those after it, which may lift it."""
    latest: dict[str, tuple[int, Notice]] = {}
    for at in range(start, len(history)):
        for notice in [] if at in except_at else _notices_at(history, at):
            latest.pop(_subject(notice), None)
            latest[_subject(notice)] = at, notice
    left_at = _modes_left(history)

    notes: list[Note] = []
    for at, notice in reversed(list(latest.values())[-_MOST_NOTICES:]):
        mode = _MODE.search(notice.text)
        if mode and left_at.get(mode[1].lower(), 0) > at:
            continue
        # A switch does not say which mode it leaves, but a notice says which one is on.
        if _IN_A_MODE.search(notice.text) and left_at.get(_ANY_MODE, 0) > at:
            continue
        if notice.tag == "system":
            weight = _SYSTEM_MESSAGE
        elif notice.tag == "harness" or notice.tag.startswith("environment"):
            weight = _PASSING_NOTICE * fading(ages[at], 5)
        else:
            weight = _NOTICE * fading(ages[at], 50)
        # A page can imitate a notice, so the reader is told which ones came with a result.
        source = ", with a tool's result" if origin_of(history, at) == "observation" else ""
        text = " ".join(notice.text.split())
        opening = text[: _LONGEST_UNCUT + text[_LONGEST_UNCUT:].find(" ") + 1]
        if len(text) <= 2 * _LONGEST_UNCUT:
            opening = text
        heading = Fragment(f"- (#{at}{source}) {opening}", weight)
        heading.needs = notes[-1].heading if notes else None
        body = prose(text[len(opening) :], weight / 2, half_length=_LONGEST_UNCUT)
        offers = [[heading], *singly(body)]
        notes.append(
            Note(section=Section.NOTICES, position=at, heading=heading, body=body, offers=offers)
        )
    return notes[::-1]


def _notices_at(history: Sequence[Message], at: int) -> list[Notice]:
    message = history[at]
    text = text_of(message)
    origin = origin_of(history, at)
    if message["role"] in SYSTEM_ROLES:
        notices = [Notice("system", text)]
    elif origin == "observation":
        _, notices = split_trailing_notices(text)
    elif origin in ("user", "harness"):
        rest, notices = split_notices(text)
        if origin == "harness":
            notices.append(Notice("harness", rest))
    else:
        notices = []
    return [notice for notice in notices if notice.text.strip()]


def _subject(notice: Notice) -> str:
    """Return what a newer notice must share with this one to replace it."""
    return notice.tag if notice.tag.startswith("environment") else notice.text


def _modes_left(history: Sequence[Message]) -> dict[str, int]:
    """Find calls such as ExitPlanMode, which lift a notice though no other notice says so."""
    left_at = {}
    for exchange in native_exchanges(history):
        name = exchange.call.name.lower().replace("_", "")
        if not name.endswith("mode") or exchange.result is None:
            continue
        # A refusal does not always come with `is_error`.
        outcome = outcome_of(actions_of(exchange.call)[0], exchange.result)
        if outcome.status in ("failed", "interrupted"):
            continue
        if name.startswith("exit"):
            left_at[name.removeprefix("exit").removesuffix("mode")] = exchange.call_at
        elif name in _SWITCHES_MODE:
            left_at[_ANY_MODE] = exchange.call_at
    return left_at


def _opening_words(text: str) -> tuple[str, ...]:
    """A turn that opens as many others do is likely chatter."""
    return tuple(_WORD.findall(text[:_LONGEST_UNCUT].lower())[:_OPENING_WORDS])
