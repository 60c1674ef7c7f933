"""A stored memory, and the context that it makes of a history."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

from remory.errors import CorruptDataError, HistoryMismatchError, ModelMismatchError
from remory.hashing import hash_json
from remory.history.annotations import without_annotations
from remory.history.chain import hash_chain
from remory.history.checks import check_messages
from remory.history.fold import split_context
from remory.history.messages import Message
from remory.history.turns import prefix_length
from remory.recall.ledger import build_ledger
from remory.store.records import Manifest
from remory.store.session import Session
from remory.tensors import SOFT_TOKENS, Array, load_tensors


class Memory:
    """One version of a session's memory. It never changes. Get it from `fetch` or `Job.result`."""

    def __init__(self, session: Session, manifest: Manifest) -> None:
        self._session = session
        self._manifest = manifest
        self._soft_tokens = load_tensors(session.read_tensor(manifest.soft_tokens.sha256))[SOFT_TOKENS]
        self._soft_tokens.flags.writeable = False

    @property
    def session(self) -> str:
        return self._manifest.session

    @property
    def version(self) -> int:
        return self._manifest.version

    @property
    def summary(self) -> str:
        """Empty if the history fitted its budget and nothing was folded."""
        return self._manifest.fold.summary if self._manifest.fold else ""

    @property
    def soft_tokens(self) -> Array:
        """A read-only NumPy array [rows, width] in the actor's dtype. A text-only memory has no rows."""
        return self._soft_tokens

    @property
    def trained(self) -> bool:
        """False if the memory network was freshly initialised, which makes the soft tokens noise."""
        return self._manifest.model.trained

    @property
    def ledger(self) -> list[dict[str, Any]]:
        """What was tried in the submitted history, oldest first and without a cap. It reads that history from S3."""
        return [entry.as_dict() for entry in build_ledger(self._session.read_history(self._manifest.history))]

    def apply(self, messages: Iterable[Any]) -> "Context":
        """Replace the folded part of `messages`, and keep everything after it.

        `messages` is the whole history, or a context of this session followed by what came after.
        Only a context of another version needs S3. Raises `HistoryMismatchError` for any other history.
        """
        history = check_messages(messages)
        if (context := self._as_own_context(history)) is not None:
            return Context(self, context)
        history = self._session.raw_history(history)
        covers, fold = self._manifest.covers, self._manifest.fold
        if hash_chain(history[: covers.count])[-1] != covers.chain:
            raise HistoryMismatchError(
                f"version {self.version} of session {self.session!r} stands for {covers.count} messages, and this "
                f"history of {len(history)} does not begin with them; compact it to get a memory of its own"
            )
        if fold is None:
            return Context(self, [without_annotations(message) for message in history])
        return Context(self, copy.deepcopy(fold.context(history, self._manifest.marker)))

    def __repr__(self) -> str:
        return f"Memory(session={self.session!r}, version={self.version}, soft_tokens={len(self.soft_tokens)})"

    def _as_own_context(self, messages: list[Message]) -> list[Message] | None:
        """None unless `messages` begin with this version's context."""
        manifest, fold = self._manifest, self._manifest.fold
        found = split_context(messages, manifest.marker)
        if fold is None or found is None or hash_chain(found[0])[-1] != manifest.context_prefix_chain:
            return None
        return messages[: found[1] + 1] + fold.repaired(messages[found[1] + 1 :])


def open_memory(session: Session, manifest: Manifest | None) -> Memory | None:
    """None also if the version was deleted or retired between reading its manifest and its tensor."""
    if manifest is None:
        return None
    try:
        return Memory(session, manifest)
    except CorruptDataError:
        if session.is_live() and session.versions.get(manifest.version):
            raise
        return None


class Context:
    """What the agent sends to its model next. Get it from `Memory.apply`."""

    def __init__(self, memory: Memory, messages: list[Message]) -> None:
        self._memory = memory
        self._messages = messages

    @property
    def messages(self) -> list[Message]:
        """Plain OpenAI messages, without the soft tokens. Each read is a new list."""
        return list(self._messages)

    def for_transformers(self, model: Any, tokenizer: Any, *, soft_tokens: bool = True) -> dict[str, Any]:
        """Keyword arguments for `model.generate`, ending where the assistant's reply begins.

        The tools given to `compact` are included. `soft_tokens=False` leaves the summary on its own.
        """
        from remory.model.resume import embed_prompt

        memory, info = self._memory, self._memory._manifest.model
        given = (model.config.get_text_config(decoder=True).model_type, model.get_input_embeddings().weight.shape[1])
        if given != (info.model_type, info.width):
            raise ModelMismatchError(
                f"this memory was made by {info.actor} ({info.model_type}, width {info.width}), "
                f"not by a {given[0]} model of width {given[1]}"
            )
        rows = memory.soft_tokens if soft_tokens else memory.soft_tokens[:0]
        if len(rows) and not memory.trained:
            warnings.warn(
                "these soft tokens come from an untrained memory network and are noise; "
                "pass soft_tokens=False to leave them out",
                stacklevel=2,
            )
        return embed_prompt(model, *resume_prompt(memory._manifest, self._messages, tokenizer, len(rows)), rows)


def resume_prompt(
    manifest: Manifest, context: list[Message], tokenizer: Any, num_soft_tokens: int
) -> tuple[list[int], int]:
    """The ids that the actor resumes from, and the index of the first soft token among them."""
    from remory.history.render import Renderer  # It needs Jinja, which the base install lacks.

    renderer, fold = Renderer(tokenizer), manifest.fold
    found = split_context(context, manifest.marker)
    if fold is None or found is None:
        start = prefix_length(context)
        prefix = renderer.prefix(context[:start], manifest.tools)
        return prefix.ids + prefix.ids_after(context[start:], for_reply=True), 0
    prefix, summary_at = renderer.prefix(found[0], manifest.tools), found[1]
    summary_ids = renderer.encode(fold.summary)
    if hash_json(summary_ids) != manifest.summary_ids_sha256:
        raise ModelMismatchError(f"this memory was made with the tokenizer of {manifest.model.actor}, not this one")
    envelopes, soft_start = manifest.model.layout.wrap(summary_ids, num_soft_tokens)
    continuation = prefix.ids_after(context[summary_at + 1 :], for_reply=True)
    return prefix.ids + envelopes + continuation, len(prefix.ids) + soft_start
