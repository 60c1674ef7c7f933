"""Finding a model's config and tokenizer, in a folder or on the hub, without its weights."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from remory.errors import ConfigError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_TIMEOUT_S = 5


def find_folder(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Return a folder with the model's files that match. Raises `ConfigError` with a short reason.

    A hub that cannot be reached costs seconds, and the copy from an earlier run is then used.
    """
    if is_folder(name):
        return Path(name).expanduser()
    if not _HUB_NAME.fullmatch(name):
        # A server's private alias is not sent to the hub.
        raise ConfigError("it is neither a folder nor a hub name")

    options: dict[str, Any] = {
        "revision": revision,
        "allow_patterns": patterns,
        "ignore_patterns": "*/*",
    }
    try:
        # The download alone would wait for a silent hub without any limit.
        HfApi().model_info(name, revision=revision, timeout=_HUB_TIMEOUT_S)
        return Path(snapshot_download(name, **options))
    except Exception as error:  # The hub client's errors share no base class.
        with suppress(OSError, ValueError):
            return Path(snapshot_download(name, local_files_only=True, **options))
        raise ConfigError(_why_not_served(error)) from error


def is_folder(name: str) -> bool:
    try:
        return Path(name).expanduser().is_dir()
    except (OSError, RuntimeError):
        # A server's name for its model may be a path that we may not look into.
        return False


def read_config(folder: Path) -> dict[str, Any]:
    """Return what config.json holds, or nothing if it is missing or is no JSON object."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def _why_not_served(error: Exception) -> str:
    if isinstance(error, HfHubHTTPError):
        return f"the hub answered {error.response.status_code}; a gated model needs HF_TOKEN"
    return f"the hub did not serve it: {type(error).__name__}"
