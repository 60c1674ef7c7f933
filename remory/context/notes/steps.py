"""Notes of the agent's steps: what it called, what came back, and what it made of that."""

import json
import re
from collections.abc import Collection, Iterator, Sequence

from remory.context.fold import summary_text
from remory.context.notes.excerpts import Excerpt, excerpt_of_json, excerpt_of_lines, short_json
from remory.context.notes.note import Fragment, Note, Section, fading, paragraphs, prose
from remory.context.notes.usage import Usage
from remory.context.notes.values import values_in
from remory.context.notes.working_set import OLD_TEXT_KEYS, Step
from remory.history.messages import Message, calls_of, text_of
from remory.history.shorten import one_line
from remory.history.turns import origin_of

# The weights of what is new. They fade with age, by the half-lives below, in the agent's turns.
_FILE = 1.0
_RECORD = 1.0
_OUTPUT = 0.6
_UNREAD = 2.0
_OWN_TEXT = 1.6
_CALL = 1.0
_CHANGE = 2.5
_REMARK = 0.8
_CONCLUSION = 2.5
_INTENTION = 0.3
_SKILL = 12.0
_SUMMARY = 3.0
_FILE_HALF_LIFE = 5.0
_OUTPUT_HALF_LIFE = 2.0
_OWN_TEXT_HALF_LIFE = 6.0
_THREAD_HALF_LIFE = 10.0

_USUAL_RESULT_CHARACTERS = 3000
_LONGEST_CALL_IN_A_HEADING = 160
_BRIEF_CALL = 90
_UNREAD_HALF_LENGTH = 800
_OUTDATED = 0.5
_FOCUS = 1.5
"""How much more a block is worth if it has a value that the agent has just mentioned."""

_GUIDANCE_FILE = re.compile(r"(?:SKILL|AGENTS|CLAUDE|GEMINI)\.md\b")
_CONCLUDES = re.compile(
    r"\b(?:because|so the|therefore|root cause|caused by|the (?:issue|problem|bug|fix|reason|cause)"
    r"|confirm(?:s|ed)|unrelated|not related|pre-?existing|decid\w+|instead|turns out|means"
    r"|found|conclu\w+|must|cannot|won't|not needed|no need|already|remain\w*|still)\b"
    r"|^\s*(?:[-*] )?\[ \]",
    re.IGNORECASE,
)
_INTENDS = re.compile(
    r"\W*(?:THOUGHT: )?(?:(?:now|next|first|then|ok|okay|so),? )?"
    r"(?:let me|let's|I(?: will|'ll| need to| should| am going to| want to)\b)",
    re.IGNORECASE,
)
# What marks a call that is written as text.
_CALL_MARKUP = re.compile(r"```[\w-]*\s*(?:```|\Z)|^THOUGHT: *|<(\w+)>\s*</\1>", re.IGNORECASE)
_CALL_OPENING = re.compile(r"<(?:function|invoke|tool_call|\w{1,40}_files?>)|^Action ?\d*:", re.M)


def step_notes(step: Step, usage: Usage, listed: Collection[int]) -> Iterator[Note]:
    """Yield a note of the call's text, if that is long, and one of the call with its result.

    `listed` has the positions of the results that the ledger tells of.
    """
    exchange = step.exchange
    age = usage.ages[exchange.call_at]
    call = _call_text(step)
    is_short = len(call) <= _LONGEST_CALL_IN_A_HEADING and "\n" not in call
    if not is_short:
        yield _arguments_note(step, _OWN_TEXT * fading(age, _OWN_TEXT_HALF_LIFE))
        call = _brief_call(step)
    if step.is_replaced or exchange.result_at is None:
        return

    weight = (_CALL if step.only_reads else _CHANGE) * fading(age, _THREAD_HALF_LIFE)
    if step.position in listed or step.status == "failed" or not is_short:
        weight = 0
    heading = Fragment(f"#{step.position} {call}{_caveats(step)}", weight)
    excerpt = _excerpt_of_output(step, call)
    _weigh_output(excerpt, step, usage)
    yield Note(
        section=Section.STEPS,
        position=step.position,
        heading=heading,
        body=excerpt.fragments,
        offers=[[heading], *excerpt.offers],
        style=excerpt.style,
        is_unread=usage.ages[step.position] == 0,
    )


def message_note(
    history: Sequence[Message], at: int, age: int, steps: Sequence[Step], quoted: str
) -> Note | None:
    """Return a note of a message that is no part of a step, or of a reply's own words.

    `steps` are those that the message has a part in. `quoted` is its ending, if the user's note
    has that already.
    """
    message = history[at]
    origin = origin_of(history, at)
    if origin == "assistant":
        text = _remark(message, steps).removesuffix(quoted).strip()
        label = "you said"
        body = prose(text, fading(age, _THREAD_HALF_LIFE), half_length=1200)
        for fragment in body:
            fragment.weight *= _sentence_weight(fragment.text)
    elif origin == "summary":
        label = "a summary of the work before"
        body = prose(summary_text(message), _SUMMARY * fading(age, 40), half_length=2000)
    elif origin == "observation" and not steps:
        excerpt = excerpt_of_lines(text_of(message).split("\n"))
        _weigh(excerpt, _OUTPUT * fading(age, _OUTPUT_HALF_LIFE))
        return _fenced_note(at, f"#{at} a result", excerpt)
    else:
        return None
    heading = Fragment(f"#{at} {label}: ")
    return Note(
        section=Section.STEPS, position=at, heading=heading, body=body, offers=paragraphs(body)
    )


def skill_note(position: int, text: str) -> Note:
    """Return a note of a skill whose text came in a message of its own."""
    excerpt = excerpt_of_lines(text.split("\n"))
    _weigh_as_guidance(excerpt)
    return _fenced_note(position, f"#{position} a skill that you loaded", excerpt)


def loads_a_skill(step: Step) -> bool:
    is_skill_tool = "skill" in step.exchange.call.name.lower()
    reads_guidance = any(_GUIDANCE_FILE.search(file) for file in step.files)
    return step.status != "failed" and (is_skill_tool or reads_guidance)


def _fenced_note(position: int, heading: str, excerpt: Excerpt) -> Note:
    return Note(
        section=Section.STEPS,
        position=position,
        heading=Fragment(heading),
        body=excerpt.fragments,
        offers=excerpt.offers,
        style=excerpt.style,
    )


def _call_text(step: Step) -> str:
    call = step.exchange.call
    if step.action.kind in ("command", "code"):
        folder = f" (in {step.action.folder})" if step.action.folder else ""
        return f"{call.name}: {step.action.target}{folder}"
    if not step.arguments:
        return f"{call.name} {call.arguments}".removesuffix(" {}")
    if len(step.arguments) == 1 and step.action.kind in ("read", "url"):
        return f"{call.name} {step.action.target}"
    arguments = short_json(step.arguments) or json.dumps(step.arguments, ensure_ascii=False)
    return f"{call.name}({arguments})"


def _brief_call(step: Step) -> str:
    if step.action.kind in ("read", "write", "url"):
        return f"{step.exchange.call.name} {one_line(step.action.target, 4 * _BRIEF_CALL)}"
    lines = _call_text(step).split("\n")
    if len(lines) == 1:
        return one_line(lines[0], _BRIEF_CALL)
    # What a script is run with usually follows it.
    return f"{one_line(lines[0], _BRIEF_CALL)} ... {one_line(lines[-1], _BRIEF_CALL)}"


def _caveats(step: Step) -> str:
    """Say what the reader would otherwise get wrong about a result."""
    caveats = [] if step.status in ("done", "running") else [step.status]
    if step.edits:
        caveats.append(f"with your edits up to #{step.edits[-1]}")
    if step.changed_at:
        caveats.append(f"the file was changed later, at #{step.changed_at}")
    return f" ({'; '.join(caveats)})" if caveats else ""


def _arguments_note(step: Step, weight: float) -> Note:
    at = step.exchange.call_at
    if step.action.kind in ("command", "code") or not step.arguments:
        text = step.action.target if step.arguments else step.exchange.call.arguments
        excerpt = excerpt_of_lines(text.split("\n"))
        heading = f"#{at} you ran"
    else:
        # The text that an edit replaced is no longer in the file.
        left_out = OLD_TEXT_KEYS if step.status == "done" else ()
        arguments = {key: value for key, value in step.arguments.items() if key not in left_out}
        heading = f"#{at} you called {step.exchange.call.name}"
        if step.action.kind == "write":
            heading += f" on {one_line(step.action.target, 4 * _BRIEF_CALL)}"
            arguments = {
                key: value
                for key, value in arguments.items()
                if value != step.action.target and value is not False
            }
        excerpt = excerpt_of_json(arguments)
    _weigh(excerpt, weight)
    failed = f" ({step.status})" if step.status in ("failed", "interrupted") else ""
    return _fenced_note(at, heading + failed, excerpt)


def _excerpt_of_output(step: Step, call: str) -> Excerpt:
    if not step.output.strip():
        return Excerpt("lines")
    if step.record:
        return excerpt_of_json(step.record, call)
    # An edit moves the lines after it.
    first_number = None if step.edits else step.first_line_number
    return excerpt_of_lines(step.output.split("\n"), first_number)


def _weigh_output(excerpt: Excerpt, step: Step, usage: Usage) -> None:
    if loads_a_skill(step):
        _weigh_as_guidance(excerpt)
        return
    age = usage.ages[step.position]
    if step.files or excerpt.style == "records":
        # What the agent still names is in use, however long ago it was read.
        freshness = fading(age, _FILE_HALF_LIFE) + fading(_idle_turns(step, usage), _FILE_HALF_LIFE)
        weight = (_FILE if step.files else _RECORD) * freshness / 2
    else:
        weight = _OUTPUT * fading(age, _OUTPUT_HALF_LIFE)
    _weigh(excerpt, weight * _OUTDATED if step.changed_at else weight)
    if age == 0:
        _weigh_as_unread(excerpt, step)

    for block in excerpt.blocks:
        values = values_in("\n".join(fragment.text for fragment in block))
        mentions = [usage.age_of_use(value) for value in values]
        later = [mention for mention in mentions if mention is not None and mention < age]
        if later:
            for fragment in block:
                fragment.weight *= 1 + _FOCUS * fading(min(later), _OUTPUT_HALF_LIFE)


def _idle_turns(step: Step, usage: Usage) -> int:
    """Return how long ago the agent last named the file or the record that a step looked up."""
    names = [file.rpartition("/")[2] for file in step.files] or values_in(
        " ".join(value for value in step.arguments.values() if isinstance(value, str))
    )
    ages = [usage.age_of_use(name) for name in names]
    return max((age for age in ages if age is not None), default=usage.ages[step.position])


def _weigh(excerpt: Excerpt, weight: float) -> None:
    """Give every fragment a weight. Any one line of a long text is less likely to be needed."""
    length = sum(len(fragment.text) for block in excerpt.blocks for fragment in block)
    weight *= fading(length, _USUAL_RESULT_CHARACTERS) ** 0.5
    for block in excerpt.blocks:
        for fragment in block:
            fragment.weight = weight


def _weigh_as_unread(excerpt: Excerpt, step: Step) -> None:
    """The agent has asked for this and not yet seen it. An output's news is at its ends."""
    sizes = [sum(len(fragment.text) for fragment in block) for block in excerpt.blocks]
    before = 0
    after = sum(sizes)
    for block, size in zip(excerpt.blocks, sizes, strict=True):
        after -= size
        depth = before if step.files or step.record else min(before, after)
        weight = _UNREAD * fading(depth, _UNREAD_HALF_LENGTH * (4 if step.files else 1))
        if step.reason and any(step.reason[:_BRIEF_CALL] in each.text for each in block):
            weight = _UNREAD * 3
        for fragment in block:
            fragment.weight = max(fragment.weight, weight)
        before += size


def _weigh_as_guidance(excerpt: Excerpt) -> None:
    """Guidance holds however old it is. Of a long text, the opening is kept first."""
    offset = 0
    for fragment in (each for block in excerpt.blocks for each in block):
        fragment.weight = _SKILL * fading(offset, _USUAL_RESULT_CHARACTERS) ** 2
        offset += len(fragment.text)


def _remark(reply: Message, steps: Sequence[Step]) -> str:
    """Return a reply's own words, without any calls that it writes as text."""
    text = text_of(reply)
    if steps and not calls_of(reply):
        opening = _CALL_OPENING.search(text)
        text = text[: opening.start()] if opening else text
        for step in steps:
            before, _, after = text.rpartition(step.action.target)
            text = before + after
    return _CALL_MARKUP.sub("", text).strip()


def _sentence_weight(sentence: str) -> float:
    """What the agent found out outlasts what it was about to do, which its next call shows."""
    if _CONCLUDES.search(sentence):
        return _CONCLUSION
    return _INTENTION if _INTENDS.match(sentence) else _REMARK
