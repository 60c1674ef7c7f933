"""What a token of the agent's steps is worth keeping, by what it is part of and how old it is.

An age is the number of the agent's turns that came later. The figures were chosen on the tuning
half of the corpus, by the context measure and by reading the contexts.
"""

import re
from collections import Counter
from typing import NamedTuple

from remory.context.notes.excerpts import Excerpt, is_definition
from remory.context.notes.note import Fragment, fading, prose
from remory.context.notes.step import Step
from remory.context.notes.usage import LONGEST_SHORT_LIST, Usage
from remory.context.notes.values import values_in


class _Weight(NamedTuple):
    when_new: float
    half_life: float

    def at(self, age: float) -> float:
        return self.when_new * fading(age, self.half_life)

    def steeply_at(self, age: float) -> float:
        return self.at(age) * fading(age, self.half_life)


class _Block(NamedTuple):
    fragments: list[Fragment]
    values: dict[str, int]
    """Each of its values, with the number of the result's blocks that have it."""


# Results.
_CURRENT_TICKET = _Weight(6.0, 40)
_TICKET = _Weight(1.0, 20)
_CLOSED_TICKET = _Weight(0.3, 10)
_FILE = _Weight(0.5, 5)
_FILE_TO_CHANGE = _Weight(2.2, 60)
_CHANGED_AS_ASKED = _Weight(0.5, 15)
_JUST_READ = _Weight(4.0, 3)
_JUST_READ_AS_ASKED = _Weight(5.0, 3)
_JUST_EDITED = _Weight(4.5, 0.8)
_IN_A_FAILURE = _Weight(4.5, 6)
_RECORD = _Weight(1.0, 5)
_CHOSEN_RECORD = _Weight(7.0, 5)
_BLAMED_RECORD = _Weight(60.0, 3)
_DELEGATED = _Weight(1.2, 8)
_PAGE = _Weight(0.6, 8)
_FINDING = _Weight(2.0, 8)
_OUTPUT = _Weight(0.25, 2)
# These are added to a line that defines something, in a file that was read or that was written.
_DEFINITION = _Weight(4.0, 5)
_OWN_DEFINITION = _Weight(10.0, 20)
# Calls. A script is often run again with changes, but what a file tool wrote is seldom quoted.
_READING_CALL = _Weight(0.6, 15)
_CHANGING_CALL = _Weight(1.5, 15)
_CHECK = _Weight(5.0, 40)
_JUST_WRITTEN = _Weight(1.5, 1.5)
_SCRIPT = _Weight(3.5, 6)
_WRITTEN_TEXT = _Weight(0.5, 6)
# The agent's own sentences. What it found outlasts what it meant to do, which its call shows.
_VERDICT = _Weight(4.0, 40)
_REASONING = _Weight(1.2, 15)
_REMARK = _Weight(0.35, 15)
_INTENTION = _Weight(0.15, 15)
_TOLD_THE_USER = _Weight(5.0, 1)
_REPORT = _Weight(4.0, 40)
_SUMMARY = _Weight(3.0, 40)
# These fade with the number of characters into the text, and not with age.
_GUIDANCE = _Weight(16.0, 3000)
_UNREAD_OUTPUT = _Weight(4.0, 800)
_UNREAD_RECEIPT = _Weight(20.0, 800)
_UNREAD_FILE = _Weight(6.0, 40_000)
_UNREAD_REASON = 9.0
_UNREAD_COMPLAINT = _Weight(5.0, 3)
"""This fades with the number of complaints before it."""

_MENTIONED = _Weight(1.5, 2)
"""What a block gains, as a share of its weight, if the agent has written one of its values."""
_ASKED_ABOUT_FACTOR = 2.0
_USUAL_DEFINITIONS = 10
_FEW_PLACES = 4
_OUTDATED_SHARE = 0.5
_LONGEST_FINDING = 400
_USUAL_RESULT_CHARACTERS = 3000
_START_OF_A_REASON = 90

_IS_CHECK = re.compile(r"tests?\b|\b(?:make|build|compile|lint|check|mypy|ruff|tsc|credo|clippy)\b")
_COMPLAINT = re.compile(r"error\b|exception\b|\b(?:fail(?:ed)?|fatal|panic|warn(?:ing)?)\b", re.I)
_IS_VERDICT = re.compile(
    r"\b(?:root cause|caused by|the (?:real |actual )?(?:bug|cause|culprit) is|turns out|unrelated"
    r"|not related|pre-?existing|decid\w+|decision|conclu\w+|ruled? out|dead end|red herring)\b"
    r"|^\s*(?:[-*] )?\[ \]",
    re.IGNORECASE,
)
_IS_REASONING = re.compile(
    r"\b(?:because|so the|therefore|the (?:issue|problem|bug|fix|reason|cause)|confirm(?:s|ed)"
    r"|instead|means|found|must|cannot|won't|not needed|no need|already|remain\w*|still)\b",
    re.IGNORECASE,
)
_IS_INTENTION = re.compile(
    r"\W*(?:THOUGHT: )?(?:(?:now|next|first|then|ok|okay|so),? )?"
    r"(?:let me|let's|I(?: will|'ll| need to| should| am going to| want to)\b)",
    re.IGNORECASE,
)


def of_call(step: Step, age: int) -> float:
    is_check = step.action.kind == "command" and _IS_CHECK.search(step.action.target)
    if is_check and not step.only_reads:
        # The agent will run it again, and had to find out how.
        return _CHECK.at(age)
    return (_READING_CALL if step.only_reads else _CHANGING_CALL).at(age)


def weigh_arguments(excerpt: Excerpt, step: Step, age: int) -> None:
    if step.action.kind == "write":
        # A new text is often corrected within a few turns.
        _weigh_evenly(excerpt, _WRITTEN_TEXT.at(age) + _JUST_WRITTEN.steeply_at(age))
    else:
        _weigh_evenly(excerpt, _SCRIPT.at(age))


def weigh_written(excerpt: Excerpt, view: Step, usage: Usage) -> None:
    """Weigh text that the agent put into a file. It is often corrected within a few turns."""
    age = usage.ages[view.position]
    weight = (_WRITTEN_TEXT.at(age) + _WRITTEN_TEXT.at(_idle_turns(view, usage))) / 2
    passing = _JUST_WRITTEN.steeply_at(age)
    if view.edits:
        passing = max(passing, _JUST_EDITED.steeply_at(usage.ages[view.edits[-1]]))
    weight += max(passing, _of_being_debugged(view, usage))
    _weigh_evenly(excerpt, weight * _OUTDATED_SHARE if view.is_contradicted else weight)
    _favour_definitions(excerpt, _OWN_DEFINITION.at(age))


def weigh_output(excerpt: Excerpt, age: int) -> None:
    """Weigh a result whose call is not known."""
    _weigh_evenly(excerpt, _OUTPUT.at(age))


def weigh_guidance(excerpt: Excerpt) -> None:
    """Guidance holds however old it is. Of a long text, the opening is kept first."""
    offset = 0
    for block in excerpt.blocks:
        for fragment in block:
            fragment.weight = _GUIDANCE.steeply_at(offset)
            offset += len(fragment.text)


def weigh_result(excerpt: Excerpt, step: Step, usage: Usage) -> None:
    if step.loads_a_skill:
        weigh_guidance(excerpt)
        return
    age = usage.ages[step.position]
    _weigh_evenly(excerpt, _of_result(step, usage))
    if age == 0:
        _favour_as_unread(excerpt, step)
    blocks = _blocks_with_values(excerpt)
    _favour_what_was_mentioned(blocks, age, usage)
    if step.files and not step.shows_a_ticket:
        _favour_what_was_asked_about(blocks, usage)
        _favour_definitions(excerpt, _DEFINITION.at(age))
    if step.record:
        _favour_what_was_blamed(excerpt, age, usage)


def weighed_remark(text: str, age: int, *, is_answered: bool, is_report: bool) -> list[Fragment]:
    """Cut a reply into sentences. If the user answered it, the answer is about all of them."""
    least = _TOLD_THE_USER.at(age) if is_answered else 0
    least = max(least, _REPORT.at(age) if is_report else 0)
    sentences = prose(text, 1, half_length=1200)
    for sentence in sentences:
        sentence.weight *= max(_kind_of_sentence(sentence.text).at(age), least)
    return sentences


def weighed_summary(text: str, age: int) -> list[Fragment]:
    return prose(text, _SUMMARY.at(age), half_length=2000)


def _of_result(step: Step, usage: Usage) -> float:
    age = usage.ages[step.position]
    # What the agent still names is in use, however long ago it was read.
    idle = _idle_turns(step, usage)
    if step.is_closed:
        weight = _CLOSED_TICKET.at(age)
    elif step.shows_a_ticket:
        weight = (_CURRENT_TICKET if step.is_current_ticket else _TICKET).at(min(age, idle))
    elif step.files and not step.shows_machine_output:
        weight = _of_file(step, usage, idle)
    elif step.shows_a_report:
        weight = _DELEGATED.at(age)
    elif step.record:
        weight = (_RECORD.at(age) + _RECORD.at(idle)) / 2
    elif _is_a_finding(step):
        weight = _FINDING.at(age)
    elif step.shows_machine_output or step.shows_a_commands_output or step.action.kind == "write":
        weight = _OUTPUT.at(age)
    else:
        weight = _PAGE.at(age)
    return weight * _OUTDATED_SHARE if step.is_outdated else weight


def _is_a_finding(step: Step) -> bool:
    """What a script prints in a few lines is what the agent wrote it to find out."""
    has_run_code = step.shows_a_commands_output and not step.only_reads
    is_brief = len(step.output) <= _LONGEST_FINDING and not step.shows_machine_output
    return has_run_code and is_brief and not _IS_CHECK.search(step.action.target)


def _of_file(step: Step, usage: Usage, idle: int) -> float:
    """A file that was asked for and is still unchanged is work that has yet to be done."""
    age = usage.ages[step.position]
    lasting = _FILE
    just_read = _JUST_READ
    if usage.is_asked_for(step):
        lasting = _CHANGED_AS_ASKED if usage.is_changed_as_asked(step) else _FILE_TO_CHANGE
        just_read = _JUST_READ_AS_ASKED
    # An agent reads a file just before it edits it, and edits come in runs. Both signs fade fast.
    passing = just_read.steeply_at(age)
    if step.edits:
        passing = max(passing, _JUST_EDITED.steeply_at(usage.ages[step.edits[-1]]))
    if step.edits or usage.was_written(step):
        passing = max(passing, _of_being_debugged(step, usage))
    return (lasting.at(age) + lasting.at(idle)) / 2 + passing


def _of_being_debugged(view: Step, usage: Usage) -> float:
    """When a command fails on a file that the agent has changed, it will change that again."""
    age = usage.age_of_failure(view)
    return 0 if age is None or view.is_contradicted else _IN_A_FAILURE.steeply_at(age)


def _kind_of_sentence(sentence: str) -> _Weight:
    if _IS_VERDICT.search(sentence):
        return _VERDICT
    if _IS_REASONING.search(sentence):
        return _REASONING
    return _INTENTION if _IS_INTENTION.match(sentence) else _REMARK


def _idle_turns(step: Step, usage: Usage) -> int:
    """Return how long ago the agent last named the file or the record that a step looked up."""
    names = [file.rpartition("/")[2] for file in step.files] or values_in(
        " ".join(value for value in step.arguments.values() if isinstance(value, str))
    )
    ages = [usage.age_of_use(name) for name in names]
    return max((age for age in ages if age is not None), default=usage.ages[step.position])


def _weigh_evenly(excerpt: Excerpt, weight: float) -> None:
    """Any one line of a long text is somewhat less likely to be needed than one of a short text."""
    fragments = [fragment for block in excerpt.blocks for fragment in block]
    length = sum(len(fragment.text) for fragment in fragments)
    weight *= fading(length, _USUAL_RESULT_CHARACTERS) ** 0.3
    for fragment in fragments:
        fragment.weight = weight


def _favour_as_unread(excerpt: Excerpt, step: Step) -> None:
    """The agent has asked for this and not yet seen it. An output's news is at its two ends."""
    sizes = [sum(len(fragment.text) for fragment in block) for block in excerpt.blocks]
    reason = step.reason[:_START_OF_A_REASON]
    num_complaints = 0
    before = 0
    after = sum(sizes)
    for block, size in zip(excerpt.blocks, sizes, strict=True):
        after -= size
        text = "".join(fragment.joiner + fragment.text for fragment in block)
        weight = _UNREAD_OUTPUT.at(before if step.record else min(before, after))
        if step.files or step.shows_a_ticket:
            weight = _UNREAD_FILE.at(before)
        elif step.record and not step.only_reads and not step.shows_a_commands_output:
            # A lookup can be made again, and an action cannot.
            weight = _UNREAD_RECEIPT.at(min(before, after))
        elif reason and reason in text:
            weight = _UNREAD_REASON
        elif _COMPLAINT.search(text):
            weight = max(weight, _UNREAD_COMPLAINT.at(num_complaints))
            num_complaints += 1
        for fragment in block:
            fragment.weight = max(fragment.weight, weight)
        before += size


def _blocks_with_values(excerpt: Excerpt) -> list[_Block]:
    values = [values_in("\n".join(each.text for each in block)) for block in excerpt.blocks]
    num_blocks = Counter(value for in_block in values for value in in_block)
    return [
        _Block(block, {value: num_blocks[value] for value in in_block})
        for block, in_block in zip(excerpt.blocks, values, strict=True)
    ]


def _favour_what_was_mentioned(blocks: list[_Block], age: int, usage: Usage) -> None:
    """Favour the blocks that have a value which the agent or the user has written since."""
    for fragments, values in blocks:
        uses = {value: usage.age_of_use(value) for value in values}
        later = {value: use for value, use in uses.items() if use is not None and use < age}
        if not later:
            continue
        factor = 1 + _MENTIONED.at(min(later.values()))
        # One record of a long list is singled out by a value that no other has, such as its price.
        own = [use for value, use in later.items() if values[value] == 1]
        is_chosen = own and fragments[0].is_field and len(blocks) > LONGEST_SHORT_LIST
        least = _CHOSEN_RECORD.at(min(own)) if is_chosen else 0
        for fragment in fragments:
            fragment.weight = max(fragment.weight * factor, least)


def _favour_what_was_asked_about(blocks: list[_Block], usage: Usage) -> None:
    """Favour the few places in a file that have a symbol which the request or a ticket names."""
    for fragments, values in blocks:
        rare = (value for value, num_blocks in values.items() if num_blocks <= _FEW_PLACES)
        if any(map(usage.is_in_a_brief, rare)):
            for fragment in fragments:
                fragment.weight *= _ASKED_ABOUT_FACTOR


def _favour_definitions(excerpt: Excerpt, weight: float) -> None:
    """An outline tells the agent what a file offers and how to call it, without a second read."""
    definitions = [each for block in excerpt.blocks for each in block if is_definition(each.text)]
    for fragment in definitions:
        fragment.weight += weight * fading(len(definitions), _USUAL_DEFINITIONS)


def _favour_what_was_blamed(excerpt: Excerpt, age: int, usage: Usage) -> None:
    """Favour the records whose id a later error names. They say why, as a card's balance does."""
    for block in excerpt.blocks:
        if not block[0].is_field:
            continue
        blames = (usage.age_of_blame(value) for value in values_in(block[0].text))
        latest = min((each for each in blames if each is not None), default=age)
        if latest < age:
            for fragment in block:
                fragment.weight = max(fragment.weight, _BLAMED_RECORD.at(latest))
