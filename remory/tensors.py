"""Safetensors without torch. bfloat16 stays bfloat16, bit for bit."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from remory.errors import InvalidInputError

Array = NDArray[Any]

SOFT_TOKENS = "soft_tokens"
_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def save_tensors(arrays: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def load_tensors(data: bytes) -> dict[str, Array]:
    try:
        return {
            name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in safetensors.deserialize(data)
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise InvalidInputError(f"not a safetensors file of float tensors: {error}") from error


def no_rows(width: int, dtype: str) -> Array:
    """The soft tokens of a text-only memory."""
    return np.empty((0, width), dtype=dtype)
