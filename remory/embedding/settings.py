"""Which sentence model is served. docs/recall.md explains each setting."""

from remory.settings import Settings


class EmbedderSettings(Settings):
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    embedder_revision: str | None = None
    embedder_device: str = "cpu"

    @property
    def is_on(self) -> bool:
        return self.embedder.lower() not in ("off", "none", "false")
