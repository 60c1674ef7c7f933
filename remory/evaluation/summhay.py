"""A source-attribution probe on SummHay's documents. It needs no judge, and is not the published SummHay score."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from remory.errors import InvalidInputError
from remory.history.messages import Message
from remory.training.conversations import Conversation
from remory.transcripts.files import read_json_values

NUMBERS = ("1", "2", "3")
ANSWER_OPENING = "It is in document ["
_TASK = "Read each document. Afterwards I will ask which of them holds a fact."


class _Document(BaseModel):
    document_text: str
    insights_included: list[str]


class _Insight(BaseModel):
    insight_id: str
    insight: str


class _Subtopic(BaseModel):
    insights: list[_Insight]


class _Haystack(BaseModel):
    documents: list[_Document]
    subtopics: list[_Subtopic]


@dataclass(frozen=True)
class Question:
    """Three documents of one haystack, of which exactly one holds the insight."""

    conversation: Conversation
    answer: int


@dataclass(frozen=True, kw_only=True)
class Mark:
    """How one question was answered, by condition."""

    task: str
    nll: dict[str, float]
    is_right: dict[str, bool]


def read_questions(files: Sequence[Path]) -> list[Question]:
    questions = [question for file in files for question in _questions_in(file)]
    random.Random(0).shuffle(questions)
    return questions


def _questions_in(file: Path) -> Iterator[Question]:
    try:
        haystack = _Haystack.model_validate(next(iter(read_json_values(file)), None))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its top"
        raise InvalidInputError(f"{file} is not a SummHay haystack: at {where}, {first['msg']}") from None
    for insight in (insight for subtopic in haystack.subtopics for insight in subtopic.insights):
        holders = [each for each in haystack.documents if insight.insight_id in each.insights_included]
        others = [each for each in haystack.documents if insight.insight_id not in each.insights_included]
        if not holders or len(others) < len(NUMBERS) - 1:
            continue
        chance = random.Random(insight.insight_id.encode(errors="replace"))
        documents, answer = chance.sample(others, len(NUMBERS) - 1), chance.randrange(len(NUMBERS))
        documents.insert(answer, chance.choice(holders))
        messages: list[Message] = [{"role": "user", "content": _TASK}]
        for number, document in zip(NUMBERS, documents, strict=True):
            messages += [
                {"role": "assistant", "content": f"Please send document [{number}]."},
                {
                    "role": "user",
                    "content": f"Observation: document [{number}]\n{document.document_text}",
                    "origin": "observation",
                },
            ]
        messages += [
            {"role": "assistant", "content": "I have read them all."},
            {"role": "user", "content": f"Which document says this? {insight.insight}"},
            {"role": "assistant", "content": f"{ANSWER_OPENING}{NUMBERS[answer]}]."},
        ]
        task = f"{file.name}/{insight.insight_id}"
        yield Question(Conversation(task=task, source="summhay", file=file, messages=messages), answer)
