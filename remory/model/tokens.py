"""The actor's input, ids mixed with soft tokens, and soft tokens as tensors or NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """Token ids, some of whose places hold soft tokens."""

    ids: Sequence[int]
    soft: tuple[tuple[int, Tensor], ...] = ()
    """Runs of rows that replace the ids' embeddings, each after the index where it starts."""

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        moved = tuple((len(self) + start, rows) for start, rows in other.soft)
        return Tokens([*self.ids, *other.ids], self.soft + moved)

    def split(self, size: int) -> list["Tokens"]:
        return [self._span(start, start + size) for start in range(0, len(self), size)]

    def before(self, count: int) -> "Tokens":
        return self._span(0, count)

    def after(self, count: int) -> "Tokens":
        return self._span(count, len(self))

    def _span(self, start: int, stop: int) -> "Tokens":
        soft = []
        for at, rows in self.soft:
            if at < stop and at + len(rows) > start:
                rows_inside = rows[max(start - at, 0) : stop - at]
                soft.append((max(at - start, 0), rows_inside))
        return Tokens(self.ids[start:stop], tuple(soft))


def to_tensor(array: NDArray[Any]) -> Tensor:
    """Copy an array into a tensor. Torch cannot read NumPy's bfloat16, so that goes as bits."""
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor's values as an array of the same dtype, bfloat16 included."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        # Imported here, so that the encoder runs where only torch and Transformers are installed.
        import ml_dtypes

        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()
