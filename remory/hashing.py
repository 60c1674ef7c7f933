"""SHA-256 over bytes, files and canonical JSON, and a faster checksum that only finds damage."""

import hashlib
import json
from pathlib import Path

import xxhash


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: object) -> str:
    """Hash canonical JSON: sorted keys, and ASCII escapes so that half an emoji hashes too."""
    return hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode("ascii"))
