"""Scoring the next assistant turn under each condition, which is a way of filling the same room.

The summary is followed by nothing, by the latest folded text, by another task's memory or by its
own. Each is compared with the condition "full", which is the whole history.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from remory.model.encoder import Encoder
from remory.model.source import SoftMemory
from remory.model.state import ActorState
from remory.training.examples import Example
from remory.training.objectives import POSITIONS_AT_ONCE, divergence, log_probabilities
from remory.training.student import PrefixCache, Student
from remory.training.teacher import read_as_teacher

CONTROLS = ("summary", "summary_plus_text", "wrong_memory")
CONDITIONS = (*CONTROLS, "memory", "full")
MEASURES = ("kl", "forward_kl", "nll", "top1")


@dataclass(frozen=True, kw_only=True)
class Case:
    """An example, and the soft tokens that the service would make for it."""

    example: Example
    rows: Tensor
    is_later: bool
    """Whether its memory was built on an earlier one."""

    @property
    def place(self) -> tuple[str, list[int]]:
        """A key that identifies the case, and sorts alike in every process."""
        return self.example.conversation.task_hash, self.example.teacher_ids


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The actor's states at the targets under one condition, and the length of its prompt."""

    final_states: Tensor
    positions: int


@dataclass(frozen=True, kw_only=True)
class Score:
    """One case's measures under every condition."""

    task: str
    file: str
    is_later: bool
    num_targets: int
    sums: dict[str, dict[str, float]]
    """Sums over the targets, by condition and then by measure."""
    positions: dict[str, int]


def compact_in_turn(
    encoder: Encoder, prefixes: PrefixCache, examples: Sequence[Example]
) -> list[Case]:
    """Make one conversation's memories as the service does, each built on the one before."""
    cases: list[Case] = []
    previous: SoftMemory | None = None
    for example in examples:
        previous = encoder.encode(
            example.prefix_ids,
            example.new_ids,
            example.summary_ids,
            previous=previous,
            max_soft_tokens=example.max_soft_tokens,
            read_prefix=partial(prefixes.state_of, example),
        ).memory
        cases.append(Case(example=example, rows=previous.rows.cpu(), is_later=bool(cases)))
    return cases


def wrong_rows(case: Case, cases: Sequence[Case]) -> Tensor:
    """Return the memory of another task of the same source, at the length of this case's own.

    The donor is as like this case as can be found. Among equals, it is the next one in `cases`.
    """
    own = case.example.conversation

    def can_lend(other: Case) -> bool:
        theirs = other.example.conversation
        return theirs.source == own.source and theirs.task != own.task

    def differences(other: Case) -> tuple[bool, bool, bool]:
        return (
            other.example.conversation.file != own.file,
            len(other.rows) != len(case.rows),
            other.is_later != case.is_later,
        )

    own_index = next(index for index, each in enumerate(cases) if each.place == case.place)
    donors = [other for other in (*cases[own_index:], *cases[:own_index]) if can_lend(other)]
    rows = min(donors, key=differences).rows
    # The donor's last rows, repeated if it has too few.
    return rows[torch.arange(-len(case.rows), 0) % len(rows)]


def read_conditions(
    encoder: Encoder, prefixes: PrefixCache, cases: Sequence[Case], wrong: Callable[[Case], Tensor]
) -> Iterator[dict[str, Reading]]:
    """Yield the readings, by condition, for each case of one conversation."""
    prefix = prefixes.state_of(cases[0].example)
    teacher = read_as_teacher(encoder.actor, prefix, [case.example for case in cases], taps=())
    for number, case in enumerate(cases):
        readings = _read_as_student(encoder, prefix, case, wrong(case))
        full_length = prefix.length + len(case.example.teacher_ids)
        readings["full"] = Reading(final_states=teacher[f"final.{number}"], positions=full_length)
        yield readings


@torch.no_grad()
def score(encoder: Encoder, case: Case, readings: dict[str, Reading]) -> Score:
    """Compare each condition's predictions with the full history's, and with the real reply."""
    example = case.example
    sums = {name: dict.fromkeys(MEASURES, 0.0) for name in readings}
    for start in range(0, len(example.target_ids), POSITIONS_AT_ONCE):
        part = slice(start, start + POSITIONS_AT_ONCE)
        teacher = log_probabilities(encoder.actor, readings["full"].final_states[part])
        targets = torch.tensor(example.target_ids[part], device=teacher.device)[:, None]
        for name, reading in readings.items():
            if name == "full":
                student = teacher
            else:
                student = log_probabilities(encoder.actor, reading.final_states[part])
            sums[name]["kl"] += float(divergence(student, teacher).sum())
            sums[name]["forward_kl"] += float(divergence(teacher, student).sum())
            sums[name]["nll"] -= float(student.gather(1, targets).sum())
            sums[name]["top1"] += float((student.argmax(dim=1) == teacher.argmax(dim=1)).sum())
    return Score(
        task=example.conversation.task,
        file=example.conversation.file.name,
        is_later=case.is_later,
        num_targets=len(example.target_ids),
        sums=sums,
        positions={name: reading.positions for name, reading in readings.items()},
    )


@torch.no_grad()
def _read_as_student(
    encoder: Encoder, prefix: ActorState, case: Case, wrong: Tensor
) -> dict[str, Reading]:
    """Return the readings under every condition but "full"."""
    example = case.example
    student = Student(encoder, prefix, example)
    text_ids = example.history_ids[-len(case.rows) :]

    def reading(final_states: Tensor, memory_length: int) -> Reading:
        envelopes, _ = encoder.config.layout.wrap(example.summary_ids, memory_length)
        positions = prefix.length + len(envelopes) + len(example.continuation_ids)
        return Reading(final_states=final_states, positions=positions)

    return {
        "summary": reading(student.final_states(), 0),
        "summary_plus_text": reading(student.final_states(text_ids=text_ids), len(text_ids)),
        "wrong_memory": reading(student.final_states(wrong), len(case.rows)),
        "memory": reading(student.final_states(case.rows), len(case.rows)),
    }
