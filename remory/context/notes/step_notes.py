"""Notes of the agent's steps: what it called, what came back, and what it made of that."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from remory.context.inherited import summary_text
from remory.context.notes import weights
from remory.context.notes.excerpts import Excerpt, excerpt_of_json, excerpt_of_lines, short_json
from remory.context.notes.file_edits import OLD_TEXT_KEYS, whole_content
from remory.context.notes.note import CLOSING_WORDS, Fragment, Note, Section, paragraphs
from remory.context.notes.step import Step
from remory.context.notes.usage import Usage
from remory.history.messages import Message, calls_of, text_of
from remory.history.shorten import one_line
from remory.history.turns import origin_of

_LONGEST_CALL_IN_A_HEADING = 240
_LONGEST_LAST_LINE = 120
_MOST_LINES_AFTER_A_VERDICT = 30
_BRIEF_CALL = 90
_CLOSING_WEIGHT = 15.0
_MOST_TICKETS_NAMED = 8
# How test runners, linters and compilers sum up.
_VERDICT = re.compile(
    r"\b(?:\d+|no) (?:tests? |checks? )?(?:passed|passing|failed|failing|failures?|errors?|issues?"
    r"|problems?|offen[cs]es?)\b|\bfailures: \d|\bbuild (?:success|fail)|\bchecks passed\b"
    r"|^(?-i:OK|FAILED)(?: \(|$)",
    re.IGNORECASE,
)
# What marks a call that is written as text.
_CALL_MARKUP = re.compile(r"```[\w-]*\s*(?:```|\Z)|^THOUGHT: *|<(\w+)>\s*</\1>", re.IGNORECASE)
_FENCE_LINE = re.compile(r"^ {0,8}```[\w-]* *(?:\n|\Z)", re.MULTILINE)
_CALL_OPENING = re.compile(r"<(?:function|invoke|tool_call|\w{1,40}_files?>)|^Action ?\d*:", re.M)


def step_notes(step: Step, usage: Usage, listed: Collection[int]) -> Iterator[Note]:
    """Yield a note of the call's text, if that is long, and one of the call with its result.

    `listed` has the positions of the results that the ledger tells of.
    """
    exchange = step.exchange
    age = usage.ages[exchange.call_at]
    call = _call_text(step)
    result = _past_the_echo(step, age)
    is_short = len(call) <= _LONGEST_CALL_IN_A_HEADING and "\n" not in call
    if _wrote_what_may_have_changed(step):
        # The call's own text is no longer what the file holds.
        is_short = False
    if result is not step:
        # Without its echo, a short write would be offered nowhere.
        is_short = False
    if not is_short:
        if step.written is None:
            yield _arguments_note(step, age)
        elif not step.written.is_replaced:
            yield _written_note(step.written, usage)
        call = _brief_call(step)
    if step.is_replaced or exchange.result_at is None:
        return

    tells_nothing_new = step.position in listed or step.status == "failed" or not is_short
    weight = 0 if tells_nothing_new else weights.of_call(step, age)
    heading = Fragment(f"#{step.position} {call}{_remarks(step)}", weight)
    caveat = _caveats_of_result(step)
    if not step.only_reads and not step.written:
        # Here it is the call that quotes the file, as with a here-string.
        heading.text += caveat
        caveat = ""
    excerpt = _excerpt_of_output(result, call)
    weights.weigh_result(excerpt, result, usage)
    heading.needs = _last_word(step, excerpt)
    if heading.needs:
        heading.needs.weight = max(heading.needs.weight, weight)
    # Alone, the heading of a write would repeat the ledger's line, long path and all.
    alone = [] if step.action.kind == "write" and step.status == "done" else [[heading]]
    yield Note(
        section=Section.STEPS,
        position=step.position,
        heading=heading,
        caveat=caveat,
        body=excerpt.fragments,
        offers=[*alone, *excerpt.offers],
        style=excerpt.style,
        is_unread=usage.ages[step.position] == 0,
    )


def message_note(
    history: Sequence[Message],
    at: int,
    age: int,
    steps: Sequence[Step],
    quoted: str,
    is_report: bool,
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
        is_answered = at + 1 < len(history) and origin_of(history, at + 1) == "user"
        body = weights.weighed_remark(text, age, is_answered=is_answered, is_report=is_report)
    elif origin == "summary":
        label = "a summary of the work before"
        body = weights.weighed_summary(summary_text(history, at), age)
    elif origin == "observation" and not steps:
        excerpt = excerpt_of_lines(text_of(message).split("\n"))
        weights.weigh_output(excerpt, age)
        return _fenced_note(at, f"#{at} a result", excerpt)
    else:
        return None
    heading = Fragment(f"#{at} {label}: ")
    return Note(
        section=Section.STEPS, position=at, heading=heading, body=body, offers=paragraphs(body)
    )


def closing_note(last_step: Step) -> Note:
    """Return the notes' last words, which are offered only if the tail shows no call.

    With no call to imitate, a small model otherwise answers by writing more notes.
    """
    line = Fragment(CLOSING_WORDS, _CLOSING_WEIGHT)
    position = last_step.exchange.call_at
    return Note(section=Section.END, position=position, heading=line, offers=[[line]])


def skill_note(position: int, text: str) -> Note:
    """Return a note of a skill whose text came in a message of its own."""
    excerpt = excerpt_of_lines(text.split("\n"))
    weights.weigh_guidance(excerpt)
    return _fenced_note(position, f"#{position} a skill that you loaded", excerpt)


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


def _last_word(step: Step, excerpt: Excerpt) -> Fragment | None:
    """Return the line without which a call tells nothing, such as "5 passed"."""
    if step.action.kind == "write" or excerpt.style != "lines" or step.files:
        return None
    lines = [each for block in excerpt.blocks for each in block if each.text.strip()]
    ends_with_its_outcome = step.action.kind == "command" and not step.only_reads
    is_reading_command = step.action.kind == "command" and step.only_reads
    if step.shows_a_commands_output and not is_reading_command:
        # Timings, hints and warnings often follow the verdict.
        for line in reversed(lines[-_MOST_LINES_AFTER_A_VERDICT:]):
            if len(line.text) <= _LONGEST_LAST_LINE and _VERDICT.search(line.text):
                return line
    if not lines or (len(lines) > 1 and not ends_with_its_outcome):
        return None
    if len(lines[-1].text) > _LONGEST_LAST_LINE:
        return None
    return lines[-1]


def _remarks(step: Step) -> str:
    """Say how a call ended, and what has become of the tickets that it shows."""
    remarks = [step.status] if step.status in ("failed", "interrupted") else []
    closed = list(step.closed_at.items())[:_MOST_TICKETS_NAMED]
    remarks += [f"you asked to close {one_line(name, 40)} at #{at}" for name, at in closed]
    return _in_brackets(remarks)


def _caveats(view: Step) -> str:
    """Say how a file's text differs from what the call gave, or may differ from the file."""
    caveats = [f"with your edits up to #{view.edits[-1]}"] if view.edits else []
    if view.changed_at:
        caveats.append(f"the file was changed later, at #{view.changed_at}")
    elif view.doubted_at:
        caveats.append(f"the file may have changed at #{view.doubted_at}")
    return _in_brackets(caveats)


def _in_brackets(clauses: list[str]) -> str:
    return f" ({'; '.join(clauses)})" if clauses else ""


def _wrote_what_may_have_changed(step: Step) -> bool:
    written = step.written
    return written is not None and (written.is_replaced or bool(_caveats(written)))


def _past_the_echo(step: Step, age: int) -> Step:
    """Leave out the copy of the file with which a write's result opens. Diagnostics may follow."""
    if step.written is None or age == 0:
        return step
    copy = (whole_content(step) or "").removesuffix("\n")
    is_echoed = copy and f"{step.output}\n".startswith(f"{copy}\n")
    if not is_echoed:
        return step
    return replace(step, output=step.output[len(copy) :].strip("\n"), first_line_number=None)


def _caveats_of_result(step: Step) -> str:
    """Later edits are applied to the note of what was written, and not to a snippet in a result."""
    if step.first_line_number and _wrote_what_may_have_changed(step):
        return " (the file may have changed since)"
    return _caveats(step)


def _written_note(view: Step, usage: Usage) -> Note:
    at = view.exchange.call_at
    excerpt = _excerpt_of_output(view, "")
    weights.weigh_written(excerpt, view, usage)
    verb = "wrote" if view.first_line_number else "put this into"
    file = one_line(view.action.target, 4 * _BRIEF_CALL)
    return _fenced_note(at, f"#{at} you {verb} the file {file}{_caveats(view)}", excerpt)


def _arguments_note(step: Step, age: int) -> Note:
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
    weights.weigh_arguments(excerpt, step, age)
    heading += _remarks(step)
    if not step.only_reads:
        heading += _caveats(step)
    return _fenced_note(at, heading, excerpt)


def _excerpt_of_output(step: Step, call: str) -> Excerpt:
    if not step.output.strip():
        return Excerpt("lines")
    if step.record:
        return excerpt_of_json(step.record, call)
    # An edit moves the lines after it.
    first_number = None if step.edits else step.first_line_number
    return excerpt_of_lines(step.output.split("\n"), first_number)


def _remark(reply: Message, steps: Sequence[Step]) -> str:
    """Return a reply's own words, without any calls that it writes as text."""
    text = text_of(reply)
    if steps and not calls_of(reply):
        opening = _CALL_OPENING.search(text)
        text = text[: opening.start()] if opening else text
        for step in steps:
            before, _, after = text.rpartition(step.action.target)
            text = before + after
    # Half of a fenced block would put the rest of the notes inside or outside the wrong fence.
    return _FENCE_LINE.sub("", _CALL_MARKUP.sub("", text)).strip()
