"""Scoring the next assistant turn under each condition, which is a way of filling the same room.

Each is compared with the condition "full", which is the whole history.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from remory.evaluation.values import Value, ValueMark, mark_value
from remory.model.actor import Actor
from remory.model.architectures import AnyEncoder
from remory.model.packing.encoder import PackingEncoder
from remory.model.source import SoftMemory
from remory.model.state import ActorState
from remory.model.tokens import Tokens
from remory.training.examples import Example
from remory.training.losses import POSITIONS_AT_ONCE, divergence, log_probabilities
from remory.training.student import PrefixCache, read_targets
from remory.training.teacher import read_as_teacher

CONTROLS = ("summary", "summary_plus_text", "text_only", "wrong_memory", "untrained")
CONDITIONS = (*CONTROLS, "memory", "full")
OPENING_TOKENS = 48
"""A reply's opening is mostly form, so its part in a gain is reported apart."""
MEASURES = ("kl", "forward_kl", "nll", "top1")


@dataclass(frozen=True, kw_only=True)
class Case:
    """An example, and the soft tokens that the service would make for it."""

    example: Example
    rows: Tensor
    untrained_rows: Tensor
    """The same choice of text, written by the network as it was before training."""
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
    opening_kl: dict[str, float]
    """The sum of `kl` over the reply's opening, by condition."""
    positions: dict[str, int]
    values: list[ValueMark]


def compact_in_turn(
    encoder: AnyEncoder, untrained: AnyEncoder, prefixes: PrefixCache, examples: Sequence[Example]
) -> list[Case]:
    """Make one conversation's memories as the service does, one compaction after another."""
    cases: list[Case] = []
    previous: SoftMemory | None = None
    for example in examples:
        # Both build on the trained memory, so that both choose from the same source.
        untrained_rows = _encode(untrained, prefixes, example, previous).rows.cpu()
        previous = _encode(encoder, prefixes, example, previous)
        rows = previous.rows.cpu()
        cases.append(
            Case(example=example, rows=rows, untrained_rows=untrained_rows, is_later=bool(cases))
        )
    return cases


def _encode(
    encoder: AnyEncoder, prefixes: PrefixCache, example: Example, previous: SoftMemory | None
) -> SoftMemory:
    if isinstance(encoder, PackingEncoder):
        return encoder.encode(
            example.prefix_ids,
            example.packed_ids,
            example.summary_ids,
            continuation_ids=example.continuation_ids,
            max_soft_tokens=example.max_soft_tokens,
        ).memory
    return encoder.encode(
        example.prefix_ids,
        example.new_ids,
        example.summary_ids,
        previous=previous,
        max_soft_tokens=example.max_soft_tokens,
        read_prefix=partial(prefixes.state_of, example),
    ).memory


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
    encoder: AnyEncoder,
    prefixes: PrefixCache,
    cases: Sequence[Case],
    wrong: Callable[[Case], Tensor],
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
def score(
    actor: Actor,
    case: Case,
    readings: dict[str, Reading],
    values: Sequence[Value],
    spell: Callable[[int], str],
) -> Score:
    """Compare each condition's predictions with the full history's, and with the real reply."""
    example = case.example
    parts: dict[str, list[Tensor]] = {name: [] for name in readings}
    choices: dict[str, list[int]] = {name: [] for name in readings}
    for start in range(0, len(example.target_ids), POSITIONS_AT_ONCE):
        part = slice(start, start + POSITIONS_AT_ONCE)
        teacher = log_probabilities(actor, readings["full"].final_states[part])
        targets = torch.tensor(example.target_ids[part], device=teacher.device)[:, None]
        for name, reading in readings.items():
            student = (
                teacher if name == "full" else log_probabilities(actor, reading.final_states[part])
            )
            chosen = student.argmax(dim=1)
            measured = {
                "kl": divergence(student, teacher),
                "forward_kl": divergence(teacher, student),
                "nll": -student.gather(1, targets)[:, 0],
                "top1": chosen == teacher.argmax(dim=1),
            }
            parts[name].append(torch.stack([measured[measure] for measure in MEASURES]).cpu())
            choices[name] += chosen.tolist()

    by_target = {
        name: dict(zip(MEASURES, torch.cat(each, dim=1), strict=True))
        for name, each in parts.items()
    }
    return Score(
        task=example.conversation.task,
        file=example.conversation.file.name,
        is_later=case.is_later,
        num_targets=len(example.target_ids),
        sums={
            name: {measure: float(figures.sum()) for measure, figures in measured.items()}
            for name, measured in by_target.items()
        },
        opening_kl={
            name: float(each["kl"][:OPENING_TOKENS].sum()) for name, each in by_target.items()
        },
        positions={name: reading.positions for name, reading in readings.items()},
        values=[mark_value(value, example.target_ids, choices, spell) for value in values],
    )


@torch.no_grad()
def _read_as_student(
    encoder: AnyEncoder, prefix: ActorState, case: Case, wrong: Tensor
) -> dict[str, Reading]:
    """Return the readings under every condition but "full"."""
    example = case.example
    layout = encoder.config.layout
    continuation = Tokens(example.continuation_ids)

    def with_rows(rows: Tensor) -> Tokens:
        return SoftMemory(example.summary_ids, rows, ()).in_envelopes(layout) + continuation

    def with_text(text_ids: list[int]) -> Tokens:
        ids, start = layout.wrap(example.summary_ids, len(text_ids))
        ids[start : start + len(text_ids)] = text_ids
        return Tokens(ids) + continuation

    contexts = {
        "summary": with_text([]),
        "summary_plus_text": with_text(example.history_ids[-len(case.rows) :]),
        "text_only": Tokens(example.text_only_ids),
        "wrong_memory": with_rows(wrong),
        "untrained": with_rows(case.untrained_rows),
        "memory": with_rows(case.rows),
    }
    return {
        name: Reading(
            final_states=read_targets(encoder.actor, prefix.fork(), context, example.target_ids),
            positions=prefix.length + len(context),
        )
        for name, context in contexts.items()
    }
