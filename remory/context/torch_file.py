"""The bytes that `torch.load` reads as one matrix, written without torch. vLLM takes rows in no other format."""

import io
import pickle
import struct
import zipfile
from typing import Any

from numpy.typing import NDArray

_STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}


def as_torch_file(rows: NDArray[Any]) -> bytes:
    """The same rows give the same bytes."""
    members = {"data.pkl": _pickled(rows), "byteorder": b"little", "data/0": rows.tobytes(), "version": b"3\n"}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return file.getvalue()


def _pickled(rows: NDArray[Any]) -> bytes:
    """By opcode, because the `pickle` module refuses to name a function that it cannot import."""
    count, width = rows.shape
    kind = _name("torch", _STORAGES[rows.dtype.name])
    storage = _tuple(_text("storage"), kind, _text("0"), _text("cpu"), _number(rows.size)) + pickle.BINPERSID
    shape, strides = _tuple(_number(count), _number(width)), _tuple(_number(width), _number(1))
    no_hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, _number(0), shape, strides, pickle.NEWFALSE, no_hooks)
    call = _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
    return pickle.PROTO + b"\x02" + call + pickle.STOP


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _number(number: int) -> bytes:
    return pickle.BININT + struct.pack("<i", number)
