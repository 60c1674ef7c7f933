"""Context compaction for long-running agents. The names in `__all__` are the whole public API."""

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
    "QueueFullError",
    "RemoryError",
    "Research",
    "UnavailableError",
    "archive_tools",
]

if TYPE_CHECKING:
    from remory.client.client import AsyncClient, Client
    from remory.client.handles import AsyncJob, AsyncResearch, Job, Research
    from remory.client.memory import Context, Memory
    from remory.handover.note import Handover
    from remory.research.answers import Answer
    from remory.search.hits import Hit
    from remory.search.tools import archive_tools
else:
    _MODULES = {
        "AsyncJob": "client.handles",
        "Job": "client.handles",
        "AsyncResearch": "client.handles",
        "Research": "client.handles",
        "Answer": "research.answers",
        "Handover": "handover.note",
        "Context": "client.memory",
        "Memory": "client.memory",
        "Hit": "search.hits",
        "archive_tools": "search.tools",
    }

    def __getattr__(name: str) -> object:
        # On first use, so that `remory.model` can be imported where only torch and Transformers are installed.
        if name in __all__:
            return getattr(import_module(f"remory.{_MODULES.get(name, 'client.client')}"), name)
        raise AttributeError(f"module 'remory' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
