"""Taking fields from records of any shape, so that a wrong type is refused by its name."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from remory.errors import InvalidInputError

Record = dict[str, Any]
T = TypeVar("T")

_NAMES = {str: "text", int: "a number", float: "a fraction", bool: "true or false", list: "a list", dict: "an object"}


def describe(value: Any) -> str:
    return _NAMES.get(type(value), "null")


def optional(record: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    value: Any = record.get(key)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # Data frames write 2 as 2.0.
    if value is not None and type(value) is not kind:
        raise InvalidInputError(f"its {key} is {describe(value)}, not {_NAMES[kind]}")
    checked: T | None = value
    return checked


def required(record: Mapping[str, Any], key: str, kind: type[T]) -> T:
    value = optional(record, key, kind)
    if value is None:
        raise InvalidInputError(f"it has no {key}")
    return value


def text(record: Record, *keys: str) -> str:
    """The first of these fields that is not empty."""
    return next((value for key in keys if (value := optional(record, key, str))), "")


def child(record: Record, *path: str) -> Record:
    """The object at `path`, or an empty one."""
    for key in path:
        record = optional(record, key, dict) or {}
    return record


def children(record: Record, key: str) -> list[Record]:
    items = optional(record, key, list) or []
    for item in items:
        if not isinstance(item, dict):
            raise InvalidInputError(f"an item of its {key} is {describe(item)}, not an object")
    return items


def tag(record: Any, key: str = "type") -> str:
    """A field by which records are told apart. It never raises, because a record may be of another format."""
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, str) else ""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def embedded_json(value: Any) -> Any:
    """Data sets often keep a list or an object as a JSON string. Any other value comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
