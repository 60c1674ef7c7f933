"""A stored version with its soft tokens at hand.

`remory.Memory` and `remory.Context` are its public face.
"""

import base64
from functools import cached_property
from typing import Self

from remory.context.vllm import as_torch_file
from remory.errors import CorruptDataError
from remory.store.records import Manifest
from remory.store.session import Session
from remory.store.version import StoredVersion


class StoredMemory(StoredVersion):
    def __init__(self, session: Session, manifest: Manifest) -> None:
        super().__init__(session, manifest)
        self.soft_tokens = self.read_soft_tokens()
        self.soft_tokens.flags.writeable = False

    @classmethod
    def open(cls, session: Session, manifest: Manifest | None) -> Self | None:
        """Download a version's soft tokens. Return None if it was deleted or retired meanwhile."""
        if manifest is None:
            return None
        try:
            return cls(session, manifest)
        except CorruptDataError:
            if session.is_live() and session.versions.get(manifest.version):
                raise
            return None

    @cached_property
    def encoded_rows(self) -> str:
        """The soft tokens as vLLM takes them."""
        return base64.b64encode(as_torch_file(self.soft_tokens)).decode()
