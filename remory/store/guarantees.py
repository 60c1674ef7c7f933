"""Checking that an S3 server keeps the two promises on which every commit rests."""

import secrets
from contextlib import suppress

from remory.errors import ConfigError, RemoryError
from remory.store.bucket import Bucket
from remory.store.keys import probe_prefix

_NAMES_IN_WRITING_ORDER = "4170526938"


class UnsuitableStoreError(ConfigError):
    """The server answers, but would lose versions or hand out old ones."""


def check_guarantees(bucket: Bucket) -> None:
    """Write a few objects, and remove them. Raises `UnsuitableStoreError` naming what failed."""
    prefix = probe_prefix(secrets.token_hex(8))
    keys = [prefix + name for name in _NAMES_IN_WRITING_ORDER]
    written = []
    try:
        for key in keys:
            bucket.create(key, b"first")
            written.append(key)
        if bucket.create(keys[0], b"second") or bucket.get(keys[0]) != b"first":
            raise UnsuitableStoreError(
                f"the server of S3 bucket {bucket.name!r} ignores `If-None-Match: *`, "
                "so two workers could commit the same version"
            )
        if list(bucket.keys(prefix)) != sorted(keys):
            raise UnsuitableStoreError(
                f"the server of S3 bucket {bucket.name!r} does not list new keys at once and in "
                "order, so an old version could pass for the newest"
            )
    finally:
        with suppress(RemoryError):
            bucket.delete_all(written)
