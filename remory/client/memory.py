"""A stored memory, and the context that it makes of a history."""

import base64
import copy
import re
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from remory.context.fold import split_context
from remory.context.template import Template
from remory.context.vllm import RESERVED, ChatForm, as_torch_file, escape_reserved
from remory.errors import CorruptDataError, HistoryMismatchError, ModelMismatchError
from remory.hashing import hash_json
from remory.history.chain import hash_chain
from remory.history.checks import check_messages
from remory.history.messages import Message, Tool, without_annotations
from remory.history.turns import prefix_length
from remory.ledger.entries import build_ledger
from remory.settings import DEFAULT_ACTOR
from remory.store.records import Manifest
from remory.store.session import Session
from remory.tensors import SOFT_TOKENS, Array, load_tensors


class Memory:
    """One version of a session's memory. It never changes. Get it from `fetch` or `Job.result`."""

    def __init__(self, session: Session, manifest: Manifest) -> None:
        self._session = session
        self._manifest = manifest
        self._soft_tokens = load_tensors(session.read_tensor(manifest.soft_tokens))[SOFT_TOKENS]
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
        covers = self._manifest.covers
        if hash_chain(history[: covers.count])[-1] != covers.chain:
            raise HistoryMismatchError(
                f"version {self.version} of session {self.session!r} stands for {covers.count} messages, and this "
                f"history of {len(history)} does not begin with them; compact it to get a memory of its own"
            )
        return self._context_of(history)

    def __repr__(self) -> str:
        return f"Memory(session={self.session!r}, version={self.version}, soft_tokens={len(self.soft_tokens)})"

    def _context_of(self, history: list[Message]) -> "Context":
        """For a raw history that is known to begin with what this version stands for."""
        if (fold := self._manifest.fold) is None:
            return Context(self, [without_annotations(message) for message in history])
        return Context(self, copy.deepcopy(fold.context(history, self._manifest.marker)))

    def _is_for(self, model: str) -> bool:
        """A folder, or a name without its owner, can be told by its last part alone."""
        (owner, name), (own_owner, own_name) = _owner_and_name(model), _owner_and_name(self._manifest.model.actor)
        return name == own_name and (owner == own_owner or not owner or not own_owner)

    @cached_property
    def _rows_for_vllm(self) -> str:
        return base64.b64encode(as_torch_file(self._soft_tokens)).decode()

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
        rows = self._rows(soft_tokens)
        return embed_prompt(model, *resume_prompt(memory._manifest, self._messages, tokenizer, len(rows)), rows)

    def for_vllm(self, model: str | None = None, *, soft_tokens: bool = True) -> list[Message]:
        """`messages` for a vLLM server that runs the actor with `--enable-prompt-embeds`. It needs no torch.

        Send them with the tools given to `compact`, and keep `self.messages` or the whole history for the next step.
        `model`, if given, must name the actor. `soft_tokens=False` leaves the summary on its own.
        """
        manifest = self._memory._manifest
        if model is not None and not self._memory._is_for(model):
            raise ModelMismatchError(f"this memory was made by {manifest.model.actor}, not by {model!r:.200}")
        if escape_reserved(manifest.tools) != manifest.tools:
            advice = f"write it as {escape_reserved(RESERVED)} in the tools that you send"
            warnings.warn(f"a tool's definition holds {RESERVED}, which vLLM reserves; {advice}", stacklevel=2)
        return self._for_vllm(manifest.tools, len(self._rows(soft_tokens)) > 0)

    def _for_vllm(self, tools: list[Tool], with_rows: bool) -> list[Message]:
        manifest, fold = self._memory._manifest, self._memory._manifest.fold
        found = split_context(self._messages, manifest.marker)
        if fold is None or found is None:
            return [escape_reserved(message) for message in self._messages]
        # For a version that does not record its template. Of the actors with a checkpoint, one takes no tools.
        takes_tools = not self._memory._is_for(DEFAULT_ACTOR)
        usual = Template(takes_system=True, takes_tools=takes_tools, alternates=fold.alternates)
        form = fold.chat_form or ChatForm(template=usual)
        if with_rows and not form.is_exact:
            warnings.warn(
                f"the chat template of {manifest.model.actor} cannot write this checkpoint's envelopes token for "
                "token, so the soft tokens are read in a prompt that differs from their training",
                stacklevel=3,
            )
        rows = {"type": "prompt_embeds", "data": self._memory._rows_for_vllm} if with_rows else None
        return form.messages(found[0], tools, fold.summary, rows, self._messages[found[1] + 1 :])

    def _rows(self, are_wanted: bool) -> Array:
        rows = self._memory.soft_tokens if are_wanted else self._memory.soft_tokens[:0]
        if len(rows) and not self._memory.trained:
            warnings.warn(
                "these soft tokens come from an untrained memory network and are noise; "
                "pass soft_tokens=False to leave them out",
                stacklevel=3,
            )
        return rows


def _owner_and_name(model: str) -> tuple[str, str]:
    model = model.lower().rstrip("/")
    # As a Hugging Face id, or as its folder in the cache.
    found = re.fullmatch(r"(\w[\w.-]*)/([^/]+)", model) or re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", model)
    return (found[1], found[2]) if found else ("", model.rpartition("/")[2])


def resume_prompt(
    manifest: Manifest, context: list[Message], tokenizer: Any, num_soft_tokens: int
) -> tuple[list[int], int]:
    """The ids that the actor resumes from, and the index of the first soft token among them."""
    from remory.context.render import Renderer  # It needs Jinja, which the base install lacks.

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
