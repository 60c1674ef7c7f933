"""A job's calls to the engine about the messages that it folds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from remory.context.render import Prefix
from remory.engine import protocol
from remory.engine.served import EngineClient
from remory.history.messages import Message
from remory.tensors import SOFT_TOKENS, Array


class EarlierRows(NamedTuple):
    """The parent version's soft tokens, with the summary that they follow."""

    rows: Array
    summary_ids: list[int]
    node_depths: list[int]


@dataclass(frozen=True, kw_only=True)
class EncoderInput:
    """What the actor reads: the prefix, any earlier memory, and the newly folded messages."""

    engine: EngineClient
    served: protocol.Description
    tenant: str
    prefix: Prefix
    shared_length: int
    messages: list[Message]
    earlier: EarlierRows | None
    notes: dict[str, str]
    """For the manifest, if an earlier memory could not be used."""

    def summarise(self, request_ids: list[int], max_tokens: int) -> tuple[list[int], bool] | None:
        """Have the actor answer a request for a summary, in a pass that also serves `encode`.

        Returns the reply's ids and whether it is complete, or None if it would outgrow the context.
        """
        length = len(self.prefix.ids) + len(self._history_ids) + len(request_ids) + max_tokens
        if self.earlier:
            layout = self.served.model.layout
            envelopes, _ = layout.wrap(self.earlier.summary_ids, len(self.earlier.rows))
            length += len(envelopes)
        if length > self.served.context_limit:
            return None
        call = protocol.Summarise(**self._source_fields(), max_new_tokens=max_tokens)
        reply, _ = self.engine.call(self._request(call, PROMPT_IDS=request_ids), protocol.Generated)
        return reply.token_ids, reply.finished

    def encode(
        self, summary_ids: list[int], continuation_ids: list[int], room: int
    ) -> tuple[protocol.Encoded, dict[str, Array]]:
        """Have the memory network write at most `room` soft tokens."""
        call = protocol.Encode(**self._source_fields(), max_soft_tokens=room)
        request = self._request(call, SUMMARY_IDS=summary_ids, PROMPT_IDS=continuation_ids)
        return self.engine.call(request, protocol.Encoded)

    @cached_property
    def _history_ids(self) -> list[int]:
        return self.prefix.ids_after(self.messages)

    def _source_fields(self) -> dict[str, Any]:
        previous = None
        if self.earlier:
            previous = protocol.EarlierMemory(
                tensor=SOFT_TOKENS,
                summary_ids=self.earlier.summary_ids,
                node_depths=self.earlier.node_depths,
            )
        return {
            "fingerprint": self.served.model.fingerprint,
            "tenant": self.tenant,
            "shared_length": self.shared_length,
            "previous": previous,
        }

    def _request(self, call: protocol.Call, **ids: list[int]) -> protocol.EngineRequest:
        ids |= {"PREFIX_IDS": self.prefix.ids, "HISTORY_IDS": self._history_ids}
        tensors = {SOFT_TOKENS: self.earlier.rows} if self.earlier else {}
        return protocol.EngineRequest(call, ids, tensors)
