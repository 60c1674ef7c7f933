"""SummHay's files, and a probe of source attribution on their documents.

The probe needs no judge, and is not the published SummHay score.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from remory.errors import InvalidInputError
from remory.history.messages import Message
from remory.training.conversations import Conversation
from remory.transcripts.files import read_json_values

NUMBERS = ("1", "2", "3")
ANSWER_OPENING = "It is in document ["
_TASK = "Read each document. Afterwards I will ask which of them holds a fact."


class Document(BaseModel):
    document_text: str
    insights_included: set[str]


class Insight(BaseModel):
    insight_id: str
    insight: str = ""
    """The fact in words, which only the probe needs."""


class Subtopic(BaseModel):
    query: str = ""
    """Only the measures of search need it."""
    insights: list[Insight]


class Haystack(BaseModel):
    """One of SummHay's files: documents, and the insights that each of them holds."""

    documents: list[Document]
    subtopics: list[Subtopic]


@dataclass(frozen=True)
class Question:
    """Three documents of one haystack, of which exactly one holds the insight."""

    conversation: Conversation
    answer: int
    """The index of that document."""


@dataclass(frozen=True, kw_only=True)
class Mark:
    """How one question was answered, by condition."""

    task: str
    nll: dict[str, float]
    is_right: dict[str, bool]


def load_haystack(file: Path, needs: Literal["query", "insight"]) -> Haystack:
    """Read one of SummHay's files. `needs` is the optional field that it must have throughout."""
    try:
        haystack = Haystack.model_validate(next(iter(read_json_values(file)), None))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"]) or "its top"
        raise _not_a_haystack(file, where, first["msg"]) from None
    for number, subtopic in enumerate(haystack.subtopics):
        if needs == "query" and needs not in subtopic.model_fields_set:
            raise _not_a_haystack(file, f"subtopics.{number}.query", "Field required")
        for index, insight in enumerate(subtopic.insights):
            if needs == "insight" and needs not in insight.model_fields_set:
                where = f"subtopics.{number}.insights.{index}.insight"
                raise _not_a_haystack(file, where, "Field required")
    return haystack


def read_questions(files: Sequence[Path]) -> list[Question]:
    """Return a question for each insight that allows one, in a fixed, shuffled order."""
    questions = [question for file in files for question in _questions_in(file)]
    random.Random(0).shuffle(questions)
    return questions


def _not_a_haystack(file: Path, where: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"{file} is not a SummHay haystack: at {where}, {problem}")


def _questions_in(file: Path) -> Iterator[Question]:
    haystack = load_haystack(file, needs="insight")
    insights = [insight for subtopic in haystack.subtopics for insight in subtopic.insights]
    for insight in insights:
        key = insight.insight_id
        holders = [each for each in haystack.documents if key in each.insights_included]
        others = [each for each in haystack.documents if key not in each.insights_included]
        if not holders or len(others) < len(NUMBERS) - 1:
            continue
        generator = random.Random(key.encode(errors="replace"))
        documents = generator.sample(others, len(NUMBERS) - 1)
        answer = generator.randrange(len(NUMBERS))
        documents.insert(answer, generator.choice(holders))
        conversation = Conversation(
            task=f"{file.name}/{key}",
            source="summhay",
            file=file,
            messages=_dialogue(documents, insight, answer),
        )
        yield Question(conversation, answer)


def _dialogue(documents: Sequence[Document], insight: Insight, answer: int) -> list[Message]:
    """Return a run in which the assistant reads the documents, is asked, and answers rightly."""
    messages: list[Message] = [{"role": "user", "content": _TASK}]
    for number, document in zip(NUMBERS, documents, strict=True):
        observation = f"Observation: document [{number}]\n{document.document_text}"
        messages += [
            {"role": "assistant", "content": f"Please send document [{number}]."},
            {"role": "user", "content": observation, "origin": "observation"},
        ]
    messages += [
        {"role": "assistant", "content": "I have read them all."},
        {"role": "user", "content": f"Which document says this? {insight.insight}"},
        {"role": "assistant", "content": f"{ANSWER_OPENING}{NUMBERS[answer]}]."},
    ]
    return messages
