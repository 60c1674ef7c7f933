"""What the user said, in turns of their own and through tools, and what they were answering."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from remory.history.exchanges import native_exchanges
from remory.history.messages import Call, Message, parse_arguments, text_of
from remory.history.notices import split_notices, split_trailing_notices
from remory.history.turns import origin_of

_LONGEST_SHORT_REPLY = 60
_LONGEST_BARE_REPLY = 16
_LONGEST_QUESTION = 280
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
# A reply that opens like this leans on its question however long it is.
_YES_OR_NO = re.compile(r"\W*(?:yes|no|yep|nope|ok|okay|sure|option|the (?:first|second))\b", re.I)
_SENTENCE_START = re.compile(r"(?<=[^\d\s][.!?] )|(?<=\n)|(?<=\u3002)")
# The user's words may follow the end of one of these elements, in the same turn.
_RESULT_ELEMENT = re.compile(r"\s*<(tool_response|tool_result|function_results)>")
# Claude Code puts what the user said on refusing a call into that call's result.
_REFUSAL = re.compile(
    r"The user doesn't want to (?:proceed|take).{0,400}?the user said:\s*(.+)", re.DOTALL
)
# Cline and its relatives hand the user's words back as a result. Any other result may be a file
# that holds the same tags.
_FEEDBACK = re.compile(
    r"\s*(?:\[(?:attempt_completion|ask_\w+|plan_mode_respon\w+)[^\n]{0,400}\] Result:"
    r"|(?:\[[^\n]{0,400}\] Result:\s*)?The user (?:denied|approved|has provided|replied))"
    r"[^<]{0,400}<(feedback|answer|user_message)>(.*?)</\1>",
    re.DOTALL,
)
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A tool's name, as lower-case words that `_` joins. Only whole words count, and most must end the
# name: `get_task_user` and `get_confirmation_number` are lookups.
_ASKS_THE_USER = re.compile(
    r"(?:^|_)(?:(?:ask|prompt|consult)_?(?:the_|a_)?(?:user|human|operator|customer|follow_?up"
    r"|(?:for_)?clarif)|(?:request|await|wait_for|ask|ask_for)_(?:user_|human_)?(?:input|approval"
    r"|confirmation|clarification|permission|feedback|help)$"
    r"|(?:get|request)_(?:user|human)_(?:input|approval|confirmation|clarification|response)$"
    r"|human_?(?:input|assistance))|^(?:human|clarify)$"
)
# A search service may have such a name too. It is then told where to look.
_ASKS_SOMEONE = re.compile(r"ask|question|ask_questions?")
_IS_NO_ANSWER = re.compile(r"\s*(?:<tool_use_error>|error\b|\[No result)", re.IGNORECASE)
_QUESTION_KEYS = ("question", "prompt", "message", "query", "text")
_ONLY_A_QUESTION = {*_QUESTION_KEYS, "questions", "options", "choices", "title", "header"}


class Utterance(NamedTuple):
    """Something that a person said."""

    position: int
    text: str
    speaker: str = ""
    question: str = ""
    """What the agent had asked, if the text would mean little without it."""


def utterances_in(history: Sequence[Message], start: int) -> list[Utterance]:
    """Return what people said from message `start` on, oldest first."""
    calls = {each.result_at: each.call for each in native_exchanges(history)}
    found = (_utterance(history, at, calls.get(at)) for at in range(start, len(history)))
    return [each for each in found if each and each.text.strip()]


def _utterance(history: Sequence[Message], at: int, call: Call | None) -> Utterance | None:
    message = history[at]
    origin = origin_of(history, at)
    text = text_of(message)
    if origin == "user" and message["role"] == "user":
        words, _ = split_notices(text)
        question = _question_before(history, at, words)
        return Utterance(at, words, str(message.get("name") or ""), question)
    if origin != "observation":
        return None
    if message.get("exit_code") == 0:
        # A command ran, so this is its output, whatever it imitates.
        return None

    refusal = _REFUSAL.match(text)
    if refusal and message.get("is_error") is not False:
        return Utterance(at, split_trailing_notices(refusal[1])[0])
    feedback = _FEEDBACK.match(text)
    if feedback:
        words = feedback[2].strip()
        return Utterance(at, words, question=_question_before(history, at, words))
    if call and _asks_the_user(call):
        if message.get("is_error") or _IS_NO_ANSWER.match(text):
            return None
        answer, _ = split_trailing_notices(text)
        questions = [each for each in _questions_of(call) if each not in answer]
        return Utterance(at, answer, question=_ending(" ".join(questions)))
    element = _RESULT_ELEMENT.match(text)
    if element and message["role"] == "user":
        _, closing_tag, rest = text.rpartition(f"</{element[1]}>")
        return Utterance(at, split_notices(rest)[0].strip()) if closing_tag else None
    return None


def _asks_the_user(call: Call) -> bool:
    name = "_".join(_NAME_WORD.findall(call.name)).lower()
    if _ASKS_SOMEONE.fullmatch(name):
        return _ONLY_A_QUESTION.issuperset(parse_arguments(call.arguments) or {})
    return bool(_ASKS_THE_USER.search(name))


def _question_before(history: Sequence[Message], at: int, reply: str) -> str:
    if not at or history[at - 1]["role"] != "assistant":
        return ""
    question = _ending(text_of(history[at - 1]))
    leans_on_it = len(reply) <= _LONGEST_SHORT_REPLY or _YES_OR_NO.match(reply)
    if leans_on_it and _QUESTION_MARK.search(question):
        return question
    # "Please confirm." is a question too.
    return question if len(reply) <= _LONGEST_BARE_REPLY or _YES_OR_NO.match(reply) else ""


def _ending(text: str) -> str:
    """Return as many of the last sentences as a question may have."""
    text = text.strip()
    if len(text) <= _LONGEST_QUESTION:
        return text
    earliest = len(text) - _LONGEST_QUESTION
    start = _SENTENCE_START.search(text, earliest)
    return text[start.start() if start else earliest :].strip()


def _questions_of(call: Call) -> Iterator[str]:
    arguments = parse_arguments(call.arguments) or {"question": call.arguments}
    listed = arguments.get("questions")
    for fields in listed if isinstance(listed, list) else [arguments]:
        if isinstance(fields, dict):
            yield from (fields[key] for key in _QUESTION_KEYS if isinstance(fields.get(key), str))
            options = fields.get("options") or fields.get("choices")
            if isinstance(options, list) and all(isinstance(each, str) for each in options):
                yield f"({' / '.join(options)})"
