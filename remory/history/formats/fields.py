"""Taking fields from records of any shape. A field of the wrong type is refused by its name."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from remory.errors import InvalidInputError
from remory.history.json_size import check_values

Record = dict[str, Any]
T = TypeVar("T")

_TYPE_NAMES = {
    str: "text",
    int: "a number",
    float: "a fraction",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def describe(value: Any) -> str:
    """Name a JSON value's type, for an error message."""
    return _TYPE_NAMES.get(type(value), "null")


def optional(record: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    """Return a field that must be of type `kind`, or None if it is missing or null."""
    value: Any = record.get(key)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # Data frames write 2 as 2.0.
    if value is not None and type(value) is not kind:
        raise InvalidInputError(f"its {key} is {describe(value)}, not {_TYPE_NAMES[kind]}")
    checked: T | None = value
    return checked


def required(record: Mapping[str, Any], key: str, kind: type[T]) -> T:
    """Return a field that must be there, and of type `kind`."""
    value = optional(record, key, kind)
    if value is None:
        raise InvalidInputError(f"it has no {key}")
    return value


def text(record: Record, *keys: str) -> str:
    """Return the first of these text fields that is not empty, or an empty string."""
    for key in keys:
        value = optional(record, key, str)
        if value:
            return value
    return ""


def first_present(record: Record, *keys: str, default: Any = None) -> Any:
    """Return the first of these fields that the record has, whatever its value."""
    for key in keys:
        if key in record:
            return record[key]
    return default


def child(record: Record, *path: str) -> Record:
    """Return the object at `path`, or an empty one."""
    for key in path:
        record = optional(record, key, dict) or {}
    return record


def children(record: Record, key: str) -> list[Record]:
    """Return the list of objects under `key`, or an empty one."""
    items = optional(record, key, list) or []
    for item in items:
        if not isinstance(item, dict):
            raise InvalidInputError(f"an item of its {key} is {describe(item)}, not an object")
    return items


def tag(record: Any, key: str = "type") -> str:
    """Return a text field by which records are told apart, or an empty string.

    Unlike `text`, this never raises, because the record may be of another format.
    """
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, str) else ""


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def embedded_json(value: Any) -> Any:
    """Parse a list or an object that is kept as a JSON string, as data sets often do.

    Any other value comes back as it is.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    check_values(value, "a string of JSON")
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
