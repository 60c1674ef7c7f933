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
from remory.tensors import SOFT_TOKENS, load_tensors


class StoredMemory(StoredVersion):
    def __init__(self, session: Session, manifest: Manifest) -> None:
        super().__init__(session, manifest)
        self.tensor_file = session.read_tensor(manifest.soft_tokens)
        """The file as it is stored. The soft tokens are a view of it."""
        self.soft_tokens = load_tensors(self.tensor_file)[SOFT_TOKENS]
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
