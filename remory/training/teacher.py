"""The teacher: the actor as it reads the full history.

It gives its final states at the targets, and the taps of what was folded. Both are kept on disk.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from remory.context.render import common_length
from remory.hashing import hash_bytes, hash_json
from remory.model.actor import Actor
from remory.model.state import ActorState
from remory.model.tokens import Tokens
from remory.training.examples import Example

_Ids = tuple[int, ...]
_Chunk = tuple[Tensor, Tensor]
"""The taps and the final states of one chunk."""


@dataclass(frozen=True)
class Lesson:
    """An example, and where its teacher's tensors are."""

    example: Example
    file: Path
    number: int
    """The example's number within its conversation."""
    holder: int
    """The number of the example whose stored taps begin with this one's."""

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
    """The teacher's tensors, in one file for each conversation.

    A file is named for its content, so that runs with other recipes can share it.
    """

    folder: Path
    actor: Actor
    actor_digest: str
    taps: Sequence[int]

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        """Return the lessons for one conversation's examples. Their file need not exist yet."""
        file = self.file_of(examples)
        return [
            Lesson(example, file, number, _holder_of(examples, number) if self.taps else number)
            for number, example in enumerate(examples)
        ]

    def file_of(self, examples: Sequence[Example]) -> Path:
        content = [
            hash_bytes(array("i", ids).tobytes())
            for each in examples
            for ids in (
                each.prefix_ids,
                each.teacher_ids,
                each.target_ids,
                each.history_ids if self.taps else [],
            )
        ]
        key = hash_json([self.actor_digest, list(self.taps), content])
        return self.folder / f"{key}.safetensors"

    def fill(self, examples: Sequence[Example], prefix: ActorState) -> None:
        """Have the teacher read one conversation's examples, and write their file."""
        tensors = read_as_teacher(self.actor, prefix, examples, self.taps)
        # Taps are most of the cache. Float16 would overflow on some models' largest channels.
        tensors = {
            name: tensor.bfloat16() if name.startswith("taps") else tensor
            for name, tensor in tensors.items()
        }
        file = self.file_of(examples)
        partial_file = file.with_suffix(".partial")
        save_file(tensors, partial_file)
        partial_file.replace(file)


@torch.no_grad()
def read_as_teacher(
    actor: Actor, prefix: ActorState, examples: Sequence[Example], taps: Sequence[int]
) -> dict[str, Tensor]:
    """Read one conversation's examples with their full histories, and return tensors by name.

    `final.N` holds the states that predict example N's targets. `taps.N` holds the taps of its
    folded history, and is left out if a later example's history begins with the same ids.
    """
    scored = [(*example.teacher_ids, *example.target_ids[:-1]) for example in examples]
    holders = {_holder_of(examples, number) for number in range(len(examples))} if taps else set()
    folded = {number: tuple(examples[number].history_ids) for number in holders}
    ordered = sorted({*scored, *folded.values()})
    # A sequence that another one continues is read as part of that one.
    sequences = [ids for ids, after in pairwise([*ordered, ()]) if after[: len(ids)] != ids]

    tensors = {}
    # The pass needs a tap even when none is wanted.
    for ids, chunks in _read_tree(actor, prefix.fork(), sequences, taps or [0], [], 0):
        final = torch.cat([chunk_final for _, chunk_final in chunks])
        for number, example in enumerate(examples):
            end = len(scored[number])
            if ids[:end] == scored[number]:
                states = final[end - len(example.target_ids) : end]
                tensors[f"final.{number}"] = states.to("cpu", copy=True)
        for number, history_ids in folded.items():
            if ids[: len(history_ids)] == history_ids:
                all_taps = torch.cat([chunk_taps for chunk_taps, _ in chunks])
                tensors[f"taps.{number}"] = all_taps[: len(history_ids)].to("cpu", copy=True)
    return tensors


def _holder_of(examples: Sequence[Example], number: int) -> int:
    """Return the last example whose folded history begins with this one's, and so has its taps."""
    ids = examples[number].history_ids
    return max(index for index, each in enumerate(examples) if each.history_ids[: len(ids)] == ids)


def _read_tree(
    actor: Actor,
    state: ActorState,
    sequences: list[_Ids],
    taps: Sequence[int],
    read: list[_Chunk],
    length: int,
) -> Iterator[tuple[_Ids, list[_Chunk]]]:
    """Yield each of the sorted sequences with its chunks, reading what they share only once.

    `state` has already read their first `length` ids, which gave the chunks in `read`. For most
    templates this is one pass over the conversation.
    """
    while sequences:
        shared = common_length(sequences[0], sequences[-1])
        chunks = actor.read_taps_and_final(Tokens(sequences[0][length:shared]), state, taps)
        read = [*read, *chunks]
        length = shared
        if len(sequences[0]) == shared:
            yield sequences[0], read
            sequences = sequences[1:]
        # The rest part ways at the next id. The largest branch goes on in this loop, with no fork.
        branches = [list(group) for _, group in groupby(sequences, key=itemgetter(shared))]
        sequences = max(branches, key=len, default=[])
        for branch in branches:
            if branch is not sequences:
                yield from _read_tree(actor, state.fork(), branch, taps, read, length)
