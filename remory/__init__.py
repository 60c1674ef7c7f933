"""Context compaction for long-running agents. `__all__` and `__version__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from remory.errors import (
    BudgetError,
    ConfigError,
    CorruptDataError,
    HistoryMismatchError,
    InvalidInputError,
    JobCancelledError,
    JobFailedError,
    ModelMismatchError,
    QueueFullError,
    RemoryError,
    UnavailableError,
)

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncJob",
    "AsyncResearch",
    "BudgetError",
    "Client",
    "ConfigError",
    "Context",
    "CorruptDataError",
    "Handover",
    "HistoryMismatchError",
    "Hit",
    "InvalidInputError",
    "Job",
    "JobCancelledError",
    "JobFailedError",
    "Memory",
    "ModelMismatchError",
    "Page",
    "QueueFullError",
    "RemoryError",
    "Research",
    "UnavailableError",
    "archive_tools",
]

if TYPE_CHECKING:
    from remory.client.aio import AsyncClient, AsyncJob, AsyncResearch
    from remory.client.client import Client
    from remory.client.handles import Job, Research
    from remory.client.memory import Context, Memory
    from remory.handover.note import Handover
    from remory.listings import Page
    from remory.research.answers import Answer
    from remory.search.hits import Hit
    from remory.search.tools import archive_tools

    __version__: str
else:
    # These are imported on first use, so that `remory.model` can be imported where only torch and
    # Transformers are installed.
    _MODULES = {
        "Answer": "remory.research.answers",
        "AsyncClient": "remory.client.aio",
        "AsyncJob": "remory.client.aio",
        "AsyncResearch": "remory.client.aio",
        "Client": "remory.client.client",
        "Context": "remory.client.memory",
        "Handover": "remory.handover.note",
        "Hit": "remory.search.hits",
        "Job": "remory.client.handles",
        "Memory": "remory.client.memory",
        "Page": "remory.listings",
        "Research": "remory.client.handles",
        "archive_tools": "remory.search.tools",
    }

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("remory-service")
        if name in _MODULES:
            return getattr(import_module(_MODULES[name]), name)
        raise AttributeError(f"module 'remory' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
