"""Safetensors without torch. bfloat16 stays bfloat16, bit for bit."""

import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from remory.errors import InvalidInputError

Array = NDArray[Any]

SOFT_TOKENS = "soft_tokens"
HEADER_BYTES = 4096
_LENGTH_BYTES = 8
_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def save_tensors(arrays: Mapping[str, Array], version: int | None = None) -> bytes:
    """Write a safetensors file. One that is stored states the `version` that it is made for."""
    return safetensors.numpy.save(
        {name: np.ascontiguousarray(array) for name, array in arrays.items()},
        None if version is None else {"version": str(version)},
    )


def stated_version(beginning: bytes) -> int | None:
    """Return the version that a file's first `HEADER_BYTES` state. Older files state none."""
    try:
        header_end = _LENGTH_BYTES + int.from_bytes(beginning[:_LENGTH_BYTES], "little")
        return int(json.loads(beginning[_LENGTH_BYTES:header_end])["__metadata__"]["version"])
    except (KeyError, RecursionError, TypeError, ValueError):
        return None


def load_tensors(data: bytes | memoryview) -> dict[str, Array]:
    """Read a safetensors file as views of `data`.

    The library's own reader would copy each tensor, which takes as long as downloading it.
    """
    try:
        body_start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        header = json.loads(bytes(data[_LENGTH_BYTES:body_start]))
        body = memoryview(data)[body_start:]
        return {
            name: _view(body, **each) for name, each in header.items() if name != "__metadata__"
        }
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InvalidInputError(f"not a safetensors file of float tensors: {error}") from error


def _view(body: memoryview, dtype: str, shape: list[int], data_offsets: list[int]) -> Array:
    start, stop = data_offsets
    if not 0 <= start <= stop <= len(body) or min(shape, default=0) < 0:
        raise ValueError("a tensor lies outside the file")
    return np.frombuffer(body[start:stop], _DTYPES[dtype]).reshape(shape)


def no_rows(width: int, dtype: str) -> Array:
    """Return the soft tokens of a text-only memory."""
    return np.empty((0, width), dtype=dtype)
