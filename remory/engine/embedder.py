"""Answers the embedder's calls, in Triton and in the plain local server."""

import threading
import time
from collections.abc import Mapping

from remory.engine.protocol import Embed, Purpose, as_strings
from remory.errors import ConfigError, InvalidInputError
from remory.settings import EmbedderSettings, load
from remory.tensors import Array

_LOAD_AGAIN_AFTER_S = 60
_PURPOSES: dict[bytes, Purpose] = {b"query": "query", b"document": "document"}


class Embedder:
    """Turns texts into vectors, one call at a time.

    Torch and the model are loaded on the first call, so neither can slow or stop a server's start.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._model: Embed | None = None
        self._failure = ""
        self._failed_at = float("-inf")

    def serve(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        texts = [text.decode(errors="replace") for text in inputs["TEXTS"].tolist()]
        purpose = _PURPOSES.get(inputs["PURPOSE"].item())
        if not texts or not purpose:
            raise InvalidInputError("TEXTS must hold a text, and PURPOSE must be query or document")
        with self._lock:
            embed = self._load_once()
            embeddings = embed(texts, purpose)
        return {"VECTORS": embeddings.vectors, "FINGERPRINT": as_strings([embeddings.fingerprint])}

    def _load_once(self) -> Embed:
        """Return the model. After a failed load, repeat its error for a while before retrying."""
        if self._model is None:
            if time.monotonic() - self._failed_at < _LOAD_AGAIN_AFTER_S:
                raise ConfigError(self._failure)
            try:
                self._model = load_embedder()
            except ConfigError as error:
                self._failure = str(error)
                self._failed_at = time.monotonic()
                raise
        return self._model


def load_embedder() -> Embed:
    """Load the model that the settings name. Torch is imported only here."""
    settings = load(EmbedderSettings)
    if not settings.is_on:
        raise ConfigError("REMORY_EMBEDDER is off")
    from remory.engine.sentence_model import SentenceModel

    return SentenceModel(settings)


def failure_of(error: Exception) -> tuple[str, str]:
    """Return Triton's code for an error, and a message that is safe to send."""
    if isinstance(error, InvalidInputError):
        return "INVALID_ARG", str(error)
    if isinstance(error, ConfigError):
        return "INTERNAL", str(error)
    # An unknown error's own words may quote the texts.
    return "INTERNAL", f"the embedder raised {type(error).__name__}"
