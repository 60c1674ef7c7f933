"""A session's memory, and the context that it makes of a history."""

import warnings
from collections.abc import Iterable
from typing import Any

from remory.context.vllm import RESERVED, escape_reserved
from remory.errors import ModelMismatchError
from remory.history.checks import check_messages
from remory.history.messages import Message
from remory.store.memory import StoredMemory
from remory.tensors import Array


class Memory:
    """One version of a session's memory. It never changes. Get it from `fetch` or `Job.result`."""

    def __init__(self, stored: StoredMemory) -> None:
        self._stored = stored

    @property
    def session(self) -> str:
        return self._stored.manifest.session

    @property
    def version(self) -> int:
        return self._stored.version

    @property
    def summary(self) -> str:
        """The summary's text. It is empty if the history fitted and nothing was folded."""
        return self._stored.summary

    @property
    def soft_tokens(self) -> Array:
        """A read-only NumPy array [rows, width] in the actor's dtype. It may have no rows."""
        return self._stored.soft_tokens

    @property
    def trained(self) -> bool:
        """Whether the memory network was trained. If not, the soft tokens are noise."""
        return self._stored.manifest.model.trained

    @property
    def ledger(self) -> list[dict[str, Any]]:
        """All that was tried in the submitted history, oldest first. Each read downloads it."""
        return self._stored.ledger(self._stored.submitted_history())

    @property
    def history_tokens(self) -> int:
        """The length of the submitted history, in the actor's tokens."""
        return self._stored.manifest.history_tokens

    @property
    def context_tokens(self) -> int:
        """The length of its context, soft tokens included."""
        return self._stored.manifest.context_tokens

    @property
    def budget(self) -> int:
        return self._stored.manifest.budget

    @property
    def notes(self) -> dict[str, str]:
        """Each way in which the memory falls short: a stable code, and a sentence."""
        return dict(self._stored.manifest.notes)

    def apply(self, messages: Iterable[Any]) -> "Context":
        """Replace the folded part of `messages`, and keep everything after it.

        `messages` is the whole history, or a context of this session followed by what came after.
        Only a context of another version needs S3.

        Raises `HistoryMismatchError` for any other history.
        """
        return Context(self._stored, self._stored.apply(check_messages(messages)))

    def __repr__(self) -> str:
        num_rows = len(self.soft_tokens)
        return f"Memory(session={self.session!r}, version={self.version}, soft_tokens={num_rows})"


class Context:
    """What the agent sends to its model next. Get it from `Memory.apply`."""

    def __init__(self, stored: StoredMemory, messages: list[Message]) -> None:
        self._stored = stored
        self._messages = messages

    @property
    def messages(self) -> list[Message]:
        """Plain OpenAI messages, without the soft tokens. Each read gives a new list."""
        return list(self._messages)

    def for_transformers(
        self, model: Any, tokenizer: Any, *, soft_tokens: bool = True
    ) -> dict[str, Any]:
        """Return keyword arguments for `model.generate`, ending where the assistant's reply begins.

        The tools given to `compact` are included. `soft_tokens=False` leaves out the soft tokens.
        """
        from remory.model.resume import embed_prompt

        actor = self._stored.manifest.model
        model_type = model.config.get_text_config(decoder=True).model_type
        width = model.get_input_embeddings().weight.shape[1]
        if (model_type, width) != (actor.model_type, actor.width):
            raise ModelMismatchError(
                f"this memory was made by {actor.actor} ({actor.model_type}, width {actor.width}), "
                f"not by a {model_type} model of width {width}"
            )
        rows = self._rows(soft_tokens)
        ids, soft_start = self._stored.resume_prompt(self._messages, tokenizer, len(rows))
        return embed_prompt(model, ids, soft_start, rows)

    def for_vllm(self, model: str | None = None, *, soft_tokens: bool = True) -> list[Message]:
        """Return `messages` for a vLLM server that runs the actor with `--enable-prompt-embeds`.

        Send them with the tools given to `compact`. For the next step, keep `self.messages` or the
        whole history. `model`, if given, must name the actor. `soft_tokens=False` leaves out the
        soft tokens. This needs no torch.
        """
        manifest = self._stored.manifest
        if model is not None and not self._stored.is_for(model):
            raise ModelMismatchError(
                f"this memory was made by {manifest.model.actor}, not by {model!r:.200}"
            )
        if escape_reserved(manifest.tools) != manifest.tools:
            warnings.warn(
                f"a tool's definition holds {RESERVED}, which vLLM reserves; "
                f"write it as {escape_reserved(RESERVED)} in the tools that you send",
                stacklevel=2,
            )
        encoded_rows = self._stored.encoded_rows if len(self._rows(soft_tokens)) else None
        return self._stored.for_vllm(self._messages, manifest.tools, encoded_rows)

    def _rows(self, are_wanted: bool) -> Array:
        rows = self._stored.soft_tokens if are_wanted else self._stored.soft_tokens[:0]
        if len(rows) and not self._stored.manifest.model.trained:
            warnings.warn(
                "these soft tokens come from an untrained memory network and are noise; "
                "pass soft_tokens=False to leave them out",
                stacklevel=3,
            )
        return rows


def stored_memory_of(memory: Memory) -> StoredMemory:
    """Return the stored version behind a memory, for our own code that is handed one."""
    return memory._stored
