"""Finding a model's files, in a folder or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from remory.errors import ConfigError


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def locate(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """`name` itself if it is a folder; otherwise the hub's top-level files that match, downloaded once."""
    if is_folder(name):
        return Path(name).expanduser()
    try:
        folder = snapshot_download(name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*")
    except Exception as error:  # The hub client's errors share no base class.
        wanted = f"{name!r} at revision {revision!r}" if revision else repr(name)
        raise ConfigError(f"{wanted} is not a folder, and the hub did not serve it: {error}") from error
    return Path(folder)
