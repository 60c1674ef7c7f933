"""What one check has found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    """With a warning the proxy works, but less well than it could."""
    detail: str
    fix: str | None = None
    """What to change."""
