"""A stored version, and the prompts that it makes of a history."""

import copy
import warnings
from typing import Any

from remory.context.fold import split_context
from remory.context.template import Template
from remory.context.vllm import ChatForm, escape_reserved
from remory.errors import HistoryMismatchError, ModelMismatchError
from remory.hashing import hash_json
from remory.history.chain import hash_chain
from remory.history.messages import Message, Tool, without_annotations
from remory.history.signatures import (
    signatures_as_fields,
    signatures_from_fields,
    without_signatures,
)
from remory.history.turns import prefix_length
from remory.ledger.entries import build_ledger
from remory.settings import DEFAULT_ACTOR
from remory.store.model_names import is_same_model
from remory.store.records import Manifest
from remory.store.session import Session
from remory.store.subagents import histories_and_mask, ledger_of
from remory.tensors import SOFT_TOKENS, Array, load_tensors


class StoredVersion:
    """One version of a session's memory. It never changes, so threads may share it.

    It does not hold the soft tokens, which may be a thousand times its size.
    """

    def __init__(self, session: Session, manifest: Manifest) -> None:
        self.session = session
        self.manifest = manifest

    def read_soft_tokens(self) -> Array:
        return load_tensors(self.session.read_tensor(self.manifest.soft_tokens))[SOFT_TOKENS]

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def summary(self) -> str:
        return self.manifest.fold.summary if self.manifest.fold else ""

    def submitted_history(self) -> list[Message]:
        """Read the raw history that this version was made from."""
        return self.session.read_history(self.manifest.history)

    def ledger(self, history: list[Message]) -> list[dict[str, Any]]:
        """Return the entries of the submitted `history`, and then those of the sub-agents."""
        subagents = self.manifest.subagents or []
        histories, mask = histories_and_mask(self.session, history, subagents)
        entries = [entry.as_dict() for entry in build_ledger(history, mask)]
        for subagent, its_history in zip(subagents, histories, strict=True):
            theirs = ledger_of(subagent, its_history, mask)
            entries += [entry.as_dict() | {"subagent": subagent.session} for entry in theirs]
        return entries

    def apply(self, messages: list[Message]) -> list[Message]:
        """Return the context for a whole history, or for an earlier context and what followed."""
        context = self._extend_own_context(messages)
        if context is not None:
            return context
        history = self.session.raw_history(messages)
        covers = self.manifest.covers
        if hash_chain(history[: covers.count])[-1] != covers.chain:
            raise HistoryMismatchError(
                f"version {self.version} of session {self.manifest.session!r} stands for "
                f"{covers.count} messages, and this history of {len(history)} does not begin with "
                "them; compact it to get a memory of its own"
            )
        return self.context_of(history)

    def context_of(self, history: list[Message]) -> list[Message]:
        """Like `apply`, for a raw history that is known to begin with what this version covers."""
        fold = self.manifest.fold
        history = self._signed_if_allowed(history)
        if fold is None:
            return [without_annotations(signatures_as_fields(message)) for message in history]
        return copy.deepcopy(fold.context(history, self.manifest.marker))

    def is_for(self, model: str) -> bool:
        """Tell whether `model` names the actor. Owners are compared only if both names have one."""
        return is_same_model(model, self.manifest.model.actor)

    def for_vllm(
        self, context: list[Message], tools: list[Tool], encoded_rows: str | None
    ) -> list[Message]:
        """Rewrite a context so that vLLM's chat template gives the checkpoint's layout."""
        # Only the provider that signed the reasoning can use it.
        context = [without_signatures(signatures_from_fields(message)) for message in context]
        fold = self.manifest.fold
        found = split_context(context, self.manifest.marker)
        if fold is None or found is None:
            return [escape_reserved(message) for message in context]
        prefix, summary_at = found
        form = fold.chat_form or self._assumed_chat_form(fold.alternates)
        if encoded_rows and not form.is_exact:
            warnings.warn(
                f"the chat template of {self.manifest.model.actor} cannot write this checkpoint's "
                "envelopes token for token, so the soft tokens are read in a prompt that differs "
                "from their training",
                stacklevel=3,
            )
        rows = {"type": "prompt_embeds", "data": encoded_rows} if encoded_rows else None
        return form.messages(prefix, tools, fold.summary, rows, context[summary_at + 1 :])

    def resume_prompt(
        self, context: list[Message], tokenizer: Any, num_soft_tokens: int
    ) -> tuple[list[int], int]:
        """Return the ids that the actor resumes from, and the first soft token's index."""
        from remory.context.render import Renderer  # It needs Jinja, which the base install lacks.

        manifest = self.manifest
        renderer = Renderer(tokenizer)
        found = split_context(context, manifest.marker)
        if manifest.fold is None or found is None:
            start = prefix_length(context)
            prefix = renderer.prefix(context[:start], manifest.tools)
            return prefix.ids + prefix.ids_after(context[start:], for_reply=True), 0

        opening, summary_at = found
        prefix = renderer.prefix(opening, manifest.tools)
        summary_ids = renderer.encode(manifest.fold.summary)
        if hash_json(summary_ids) != manifest.summary_ids_sha256:
            raise ModelMismatchError(
                f"this memory was made with the tokenizer of {manifest.model.actor}, not this one"
            )
        envelopes, soft_start = manifest.model.layout.wrap(summary_ids, num_soft_tokens)
        continuation = prefix.ids_after(context[summary_at + 1 :], for_reply=True)
        return prefix.ids + envelopes + continuation, len(prefix.ids) + soft_start

    def _extend_own_context(self, messages: list[Message]) -> list[Message] | None:
        """If `messages` begin with this version's context, return them ready to send."""
        fold = self.manifest.fold
        found = split_context(messages, self.manifest.marker)
        if fold is None or found is None:
            return None
        prefix, summary_at = found
        if hash_chain(prefix)[-1] != self.manifest.context_prefix_chain:
            return None
        later = self._signed_if_allowed(messages[summary_at + 1 :])
        return messages[: summary_at + 1] + fold.repaired(later)

    def _signed_if_allowed(self, messages: list[Message]) -> list[Message]:
        """Drop the signed reasoning if this version's contexts do not carry it."""
        if self.manifest.returns_signed_reasoning:
            return messages
        return [without_signatures(message) for message in messages]

    def _assumed_chat_form(self, alternates: bool) -> ChatForm:
        """Guess the form for a version that does not record its chat template."""
        # Of the actors that have a checkpoint, only the default one takes no tools.
        takes_tools = not self.is_for(DEFAULT_ACTOR)
        template = Template(takes_system=True, takes_tools=takes_tools, alternates=alternates)
        return ChatForm(template=template)
