"""Scoring the next assistant turn under each way of filling the same room."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from remory.model.encoder import Encoder
from remory.model.source import SoftMemory
from remory.training.examples import Example
from remory.training.objectives import POSITIONS_AT_ONCE, divergence, log_probabilities
from remory.training.student import PrefixCache, Student
from remory.training.teacher import read_as_teacher

CONTROLS = ("summary", "summary_plus_text", "wrong_memory")
CONDITIONS = (*CONTROLS, "memory", "full")
MEASURES = ("kl", "forward_kl", "nll", "top1")


@dataclass(frozen=True, kw_only=True)
class Case:
    example: Example
    rows: Tensor
    is_later: bool
    """Whether its memory was built on an earlier one."""

    @property
    def place(self) -> tuple[str, list[int]]:
        return self.example.conversation.task_hash, self.example.teacher_ids


@dataclass(frozen=True, kw_only=True)
class Reading:
    final_states: Tensor
    positions: int


@dataclass(frozen=True, kw_only=True)
class Score:
    task: str
    file: str
    is_later: bool
    num_targets: int
    sums: dict[str, dict[str, float]]
    """By condition and measure, over the targets."""
    positions: dict[str, int]


def compact_in_turn(encoder: Encoder, prefixes: PrefixCache, examples: Sequence[Example]) -> list[Case]:
    """One conversation's memories, each built on the one before, by the call that the service makes."""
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
    """The memory of another task of the same source, as like this one as can be found, at the same length."""
    own = case.example.conversation
    place = next(index for index, each in enumerate(cases) if each.place == case.place)
    others = [
        other
        for other in (*cases[place:], *cases[:place])
        if other.example.conversation.source == own.source and other.example.conversation.task != own.task
    ]
    rows = min(
        others,
        key=lambda other: (
            other.example.conversation.file != own.file,
            len(other.rows) != len(case.rows),
            other.is_later != case.is_later,
        ),
    ).rows
    return rows[torch.arange(-len(case.rows), 0) % len(rows)]


def read_conditions(
    encoder: Encoder, prefixes: PrefixCache, cases: Sequence[Case], wrong: Callable[[Case], Tensor]
) -> Iterator[dict[str, Reading]]:
    """For each case of one conversation, the actor's states at the targets under every condition."""
    prefix, layout = prefixes.state_of(cases[0].example), encoder.config.layout
    teacher = read_as_teacher(encoder.actor, prefix, [case.example for case in cases], taps=())
    for number, case in enumerate(cases):
        example = case.example
        with torch.no_grad():
            student, text_ids = Student(encoder, prefix, example), example.history_ids[-len(case.rows) :]
            states = {
                "summary": (student.final_states(), 0),
                "summary_plus_text": (student.final_states(text_ids=text_ids), len(text_ids)),
                "wrong_memory": (student.final_states(wrong(case)), len(case.rows)),
                "memory": (student.final_states(case.rows), len(case.rows)),
            }
        kept = prefix.length + len(example.continuation_ids)
        yield {
            name: Reading(final_states=final, positions=kept + len(layout.wrap(example.summary_ids, room)[0]))
            for name, (final, room) in states.items()
        } | {
            "full": Reading(final_states=teacher[f"final.{number}"], positions=prefix.length + len(example.teacher_ids))
        }


@torch.no_grad()
def score(encoder: Encoder, case: Case, readings: dict[str, Reading]) -> Score:
    example, sums = case.example, {name: dict.fromkeys(MEASURES, 0.0) for name in readings}
    for start in range(0, len(example.target_ids), POSITIONS_AT_ONCE):
        part = slice(start, start + POSITIONS_AT_ONCE)
        teacher = log_probabilities(encoder.actor, readings["full"].final_states[part])
        targets = torch.tensor(example.target_ids[part], device=teacher.device)[:, None]
        for name, reading in readings.items():
            student = teacher if name == "full" else log_probabilities(encoder.actor, reading.final_states[part])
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
