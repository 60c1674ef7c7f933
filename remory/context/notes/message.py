"""All the notes that one history offers, and the message that a pick of them makes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from remory.context.notes.errands import errands_in
from remory.context.notes.note import Fragment, Note, Section
from remory.context.notes.plans import is_planning, plan_notes
from remory.context.notes.ranking import Appraiser, Pick, rank
from remory.context.notes.step import Step
from remory.context.notes.step_notes import closing_note, message_note, skill_note, step_notes
from remory.context.notes.subagents import SubagentWork, subagent_notes
from remory.context.notes.tried import ledger_notes, media_notes
from remory.context.notes.usage import Usage
from remory.context.notes.values import readable_text
from remory.context.notes.words import notice_notes, user_notes
from remory.context.notes.working_set import steps_in
from remory.history.media import Media
from remory.history.messages import Message, text_of
from remory.history.speech import Utterance, utterances_in
from remory.history.turns import opening_summaries
from remory.ledger.entries import Entry


class Notes:
    """What could be said of the messages from `start` on, wherever the fold ends.

    `history` is text only, with its credentials masked. The notes are made anew from it at each
    compaction, so nothing is lost by being summarised again and again.
    """

    def __init__(
        self,
        history: Sequence[Message],
        start: int,
        ledger: Sequence[Entry],
        media: Sequence[Media],
        count_tokens: Callable[[str], int],
        subagents: Sequence[SubagentWork] = (),
    ) -> None:
        steps = steps_in(history, start)
        usage = Usage(history, start, steps)
        self._appraiser = Appraiser(count_tokens, usage.worth)
        self.replaced_reads = [step.position for step in steps if step.is_replaced and step.files]
        """The positions of the files' texts that a later read or write has made obsolete."""

        skills = _skill_messages(history, steps)
        said = [each for each in utterances_in(history, start) if each.position not in skills]
        self.short_replies = {each.position for each in said if each.question}
        """The positions of what the user said that means little without the message before."""

        notices = notice_notes(history, start, usage.ages, except_at=skills)
        errands = errands_in(history, said, steps)
        listed = {entry.position for entry in ledger}
        reports = {each.report_at for each in errands if each.is_worth_keeping(history, listed)}
        timeline = [
            *_timeline(history, start, steps, said, usage, listed, reports),
            *(skill_note(at, text_of(history[at])) for at in skills),
            *media_notes([each for each in media if each.position >= start], usage.ages),
        ]
        self._notes = [
            *reversed(list(user_notes(said, {each.request_at for each in errands}))),
            *notices,
            *sorted(timeline, key=lambda note: note.position),
            *subagent_notes(subagents),
            *ledger_notes(ledger, usage.ages),
            *plan_notes(steps, usage.ages),
            *map(closing_note, steps[-1:]),
        ]

    def unread(self) -> list[Note]:
        """Return the notes of the results that the model has yet to answer."""
        return [note for note in self._notes if note.is_unread and note.body]

    def pick(
        self,
        end: int,
        room: int,
        shown: Iterable[Message],
        *,
        first: Iterable[Pick] = (),
        unread: Sequence[Note] = (),
    ) -> list[Pick]:
        """Fill `room` tokens with notes of the messages before `end`, the most needed first.

        `shown` is the rest of the context. `first` is taken before all else. `unread` are notes of
        later results that compete too, since those are too long to be shown whole.
        """
        shown_text = "\n".join(readable_text(message) for message in shown)
        # A notice in the tail is shown as it is, and so no longer holds back the older ones.
        in_tail = [note.heading for note in self._notes if note.position >= end]
        notes = [*self._folded(end), *unread]
        return rank(notes, room, self._appraiser, shown_text, first, in_tail)

    def write(self, end: int, picks: Iterable[Pick]) -> tuple[str | None, str | None]:
        """Return the user's words, and all the other sections."""
        kept = {fragment for pick in picks for fragment in pick.fragments}
        by_section: dict[Section, list[Note]] = defaultdict(list)
        for note in self._folded(end):
            by_section[note.section].append(note)
        users, *others = (_write_section(each, by_section[each], kept) for each in Section)
        if not users and not any(others[:-1]):
            # The last section only says that the notes end, and there are none.
            return None, None
        return users or None, "\n\n".join(text for text in others if text) or None

    def _folded(self, end: int) -> list[Note]:
        return [note for note in self._notes if note.position < end]


def _timeline(
    history: Sequence[Message],
    start: int,
    steps: Sequence[Step],
    said: Sequence[Utterance],
    usage: Usage,
    listed: set[int],
    reports: set[int],
) -> Iterator[Note]:
    """Yield the notes of the agent's steps and remarks, less what other sections have."""
    steps_at: dict[int, list[Step]] = defaultdict(list)
    for step in steps:
        for at in {step.exchange.call_at, step.position}:
            steps_at[at].append(step)
    answers = {each.position: each for each in said}
    inherited = opening_summaries(history, start)

    for at in range(start, len(history)):
        if at in inherited or at in answers:
            continue
        answer = answers.get(at + 1)
        quoted = answer.question if answer else ""
        note = message_note(history, at, usage.ages[at], steps_at[at], quoted, at in reports)
        if note:
            yield note
    for step in steps:
        answer = answers.get(step.position)
        is_only_an_answer = answer and answer.text.strip() == step.output.strip()
        if not is_planning(step) and not is_only_an_answer:
            yield from step_notes(step, usage, listed)


def _skill_messages(history: Sequence[Message], steps: Sequence[Step]) -> set[int]:
    """Find where a harness has sent a skill's text as a user turn, after a result that says so."""
    positions = set()
    for step in steps:
        at = step.position + 1
        only_announces = step.output.startswith("Launching skill")
        if step.loads_a_skill and only_announces and at < len(history):
            positions.add(at)
    return {at for at in positions if history[at]["role"] == "user"}


def _write_section(section: Section, notes: Sequence[Note], kept: set[Fragment]) -> str:
    lines = [note.write(kept) for note in notes if note.heading in kept]
    if not lines:
        return ""
    left_out = [note for note in notes if note.heading not in kept]
    if left_out and section is Section.USER:
        newest = left_out[-1].position
        lines.insert(0, f"[{len(left_out)} left out; see the raw history up to message {newest}]")
    elif left_out and section is not Section.STEPS:
        lines.append(f"[{len(left_out)} more in the raw history]")
    return "\n".join([section.value, *lines])
