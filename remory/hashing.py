"""SHA-256 over bytes, files and canonical JSON."""

import hashlib
import json
from pathlib import Path


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: object) -> str:
    """Keys are sorted, and non-ASCII text is escaped so that half an emoji hashes too."""
    return hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode("ascii"))
