"""What crosses the wire to the embedder. It matches model_repo/embedder/config.pbtxt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from remory.history.messages import valid_unicode
from remory.tensors import Array

MODEL_NAME = "embedder"

Purpose = Literal["query", "document"]
"""Some models are trained to see a different prompt before each."""


class Embeddings(NamedTuple):
    vectors: Array
    """Unit rows in float32, one for each text."""
    fingerprint: str
    """Of the model's files. Vectors can be compared only if theirs is the same."""


Embed = Callable[[Sequence[str], Purpose], Embeddings]


def embed_through(infer: Callable[[str, dict[str, Array]], Mapping[str, Array]]) -> Embed:
    """`infer` calls one of Triton's models by its name."""

    def embed(texts: Sequence[str], purpose: Purpose) -> Embeddings:
        outputs = infer(MODEL_NAME, {"TEXTS": as_strings(texts), "PURPOSE": as_strings([purpose])})
        return Embeddings(outputs["VECTORS"], outputs["FINGERPRINT"].item().decode())

    return embed


def as_strings(texts: Sequence[str]) -> Array:
    return np.array([valid_unicode(text).encode() for text in texts], dtype=object)
