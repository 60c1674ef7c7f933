"""The actor with the full history: its final states at the targets, and the features of what was folded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from remory.context.render import common_length
from remory.hashing import hash_json
from remory.model.actor import Actor
from remory.model.state import ActorState
from remory.model.tokens import Tokens
from remory.training.examples import Example

_Ids = tuple[int, ...]
_Chunk = tuple[Tensor, Tensor]


@torch.no_grad()
def read_as_teacher(
    actor: Actor, prefix: ActorState, examples: Sequence[Example], taps: Sequence[int]
) -> dict[str, Tensor]:
    """`final.N` for each example N of one conversation, and `taps.N` for each that no later one's history extends."""
    scored = [(*each.teacher_ids, *each.target_ids[:-1]) for each in examples]
    holders = {_holder(examples, number) for number in range(len(examples))} if taps else set()
    folded = {number: tuple(examples[number].history_ids) for number in holders}
    tensors = {}
    for ids, chunks in _read_tree(actor, prefix.fork(), sorted({*scored, *folded.values()}), taps or [0], [], 0):
        for number, example in enumerate(examples):
            if scored[number] == ids:
                final = torch.cat([final for _, final in chunks])
                tensors[f"final.{number}"] = final[-len(example.target_ids) :].clone()
            if folded.get(number) == ids:
                tensors[f"taps.{number}"] = torch.cat([taps for taps, _ in chunks])
    return tensors


def _holder(examples: Sequence[Example], number: int) -> int:
    """The last example whose folded history begins with this one's, and so holds its features."""
    ids = examples[number].history_ids
    return max(index for index, each in enumerate(examples) if each.history_ids[: len(ids)] == ids)


def _read_tree(
    actor: Actor, state: ActorState, sequences: list[_Ids], taps: Sequence[int], read: list[_Chunk], length: int
) -> Iterator[tuple[_Ids, list[_Chunk]]]:
    """Reads what sorted sequences share only once. For most templates that is one pass over the conversation."""
    while sequences:
        shared = common_length(sequences[0], sequences[-1])
        chunks = actor.read_taps_and_final(Tokens(sequences[0][length:shared]), state, taps)
        read, length = [*read, *((taps.cpu(), final.cpu()) for taps, final in chunks)], shared
        if len(sequences[0]) == shared:
            yield sequences[0], read
            sequences = sequences[1:]
        branches = [list(group) for _, group in groupby(sequences, key=lambda ids, at=shared: ids[at])]  # type: ignore[misc]
        sequences = max(branches, key=len, default=[])
        for branch in branches:
            if branch is not sequences:
                yield from _read_tree(actor, state.fork(), branch, taps, read, length)


@dataclass(frozen=True)
class Lesson:
    """An example, and where its teacher's tensors are."""

    example: Example
    file: Path
    number: int
    holder: int

    def final_states(self) -> Tensor:
        with safe_open(self.file, framework="pt") as file:
            final: Tensor = file.get_tensor(f"final.{self.number}")
        return final

    def taps(self) -> Tensor:
        with safe_open(self.file, framework="pt") as file:
            taps: Tensor = file.get_slice(f"taps.{self.holder}")[: len(self.example.history_ids)]
        return taps


@dataclass(frozen=True)
class TeacherCache:
    """One file for each conversation, named for its content, so that runs with other recipes can share it."""

    folder: Path
    actor: Actor
    actor_digest: str
    taps: Sequence[int]

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        file = self.file_of(examples)
        return [Lesson(each, file, number, _holder(examples, number)) for number, each in enumerate(examples)]

    def file_of(self, examples: Sequence[Example]) -> Path:
        content = [[each.prefix_ids, each.history_ids, each.teacher_ids, each.target_ids] for each in examples]
        return self.folder / f"{hash_json([self.actor_digest, list(self.taps), content])}.safetensors"

    def fill(self, examples: Sequence[Example], prefix: ActorState) -> None:
        tensors = read_as_teacher(self.actor, prefix, examples, self.taps)
        # Taps are most of the cache. Float16 would overflow on some models' largest channels.
        tensors = {name: each.bfloat16() if name.startswith("taps") else each for name, each in tensors.items()}
        file = self.file_of(examples)
        save_file(tensors, file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)
