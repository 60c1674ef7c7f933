"""A job's calls to the engine about the messages that it folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from remory.context.render import Prefix
from remory.engine import protocol
from remory.engine.served import EngineClient
from remory.history.messages import Message
from remory.tensors import SOFT_TOKENS, Array


class EarlierRows(NamedTuple):
    """The parent version's or a sub-agent's soft tokens, with the summary that they follow."""

    rows: Array
    summary_ids: list[int]
    node_depths: list[int]

    def named(self, tensor: str) -> protocol.EarlierMemory:
        return protocol.EarlierMemory(
            tensor=tensor, summary_ids=self.summary_ids, node_depths=self.node_depths
        )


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
    branches: Sequence[EarlierRows] = ()
    """Of the sub-agents that the earlier memory lacks."""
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
        branches = {f"branch_{number}": each for number, each in enumerate(self.branches)}
        call = protocol.Encode(
            **self._source_fields(),
            max_soft_tokens=room,
            branches=[each.named(name) for name, each in branches.items()],
        )
        request = self._request(call, SUMMARY_IDS=summary_ids, PROMPT_IDS=continuation_ids)
        tensors = {**request.tensors, **{name: each.rows for name, each in branches.items()}}
        return self.engine.call(replace(request, tensors=tensors), protocol.Encoded)

    @cached_property
    def _history_ids(self) -> list[int]:
        return self.prefix.ids_after(self.messages)

    def _source_fields(self) -> dict[str, Any]:
        return {
            "fingerprint": self.served.model.fingerprint,
            "tenant": self.tenant,
            "shared_length": self.shared_length,
            "previous": self.earlier.named(SOFT_TOKENS) if self.earlier else None,
        }

    def _request(self, call: protocol.Call, **ids: list[int]) -> protocol.EngineRequest:
        ids |= {"PREFIX_IDS": self.prefix.ids, "HISTORY_IDS": self._history_ids}
        tensors = {SOFT_TOKENS: self.earlier.rows} if self.earlier else {}
        return protocol.EngineRequest(call, ids, tensors)
