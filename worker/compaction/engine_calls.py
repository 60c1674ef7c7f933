"""A job's calls to the engine about what it folds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from remory.context.render import Prefix
from remory.engine import protocol
from remory.engine.client import TritonClient
from remory.history.messages import Message
from remory.tensors import SOFT_TOKENS, Array


@dataclass(frozen=True, kw_only=True)
class EncoderInput:
    """What the actor reads: the prefix, an earlier memory if there is one, and the newly folded messages."""

    engine: TritonClient
    served: protocol.Description
    tenant: str
    prefix: Prefix
    shared_length: int
    messages: list[Message]
    earlier: tuple[protocol.EarlierMemory, Array] | None = None

    def summarise(self, request_ids: list[int], max_tokens: int) -> tuple[list[int], bool] | None:
        """The actor's reply, from a pass that also serves `encode`. None if that would outgrow its context."""
        length = len(self.prefix.ids) + len(self._history_ids) + len(request_ids) + max_tokens
        if self.earlier:
            length += len(self.served.model.layout.wrap(self.earlier[0].summary_ids, len(self.earlier[1]))[0])
        if length > self.served.context_limit:
            return None
        call = protocol.Summarise(**self._fields, max_new_tokens=max_tokens)
        reply, _ = self.engine.call(self._request(call, PROMPT_IDS=request_ids), protocol.Generated)
        return reply.token_ids, reply.finished

    def encode(self, summary_ids: list[int], room: int) -> tuple[protocol.Encoded, dict[str, Array]]:
        call = protocol.Encode(**self._fields, max_soft_tokens=room)
        return self.engine.call(self._request(call, SUMMARY_IDS=summary_ids), protocol.Encoded)

    @cached_property
    def _history_ids(self) -> list[int]:
        return self.prefix.ids_after(self.messages)

    @property
    def _fields(self) -> dict[str, Any]:
        return {
            "fingerprint": self.served.model.fingerprint,
            "tenant": self.tenant,
            "shared_length": self.shared_length,
            "previous": self.earlier[0] if self.earlier else None,
        }

    def _request(self, call: protocol.Call, **ids: list[int]) -> protocol.EngineRequest:
        ids |= {"PREFIX_IDS": self.prefix.ids, "HISTORY_IDS": self._history_ids}
        return protocol.EngineRequest(call, ids, {SOFT_TOKENS: self.earlier[1]} if self.earlier else {})
