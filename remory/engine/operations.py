"""The calls that use the device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import BaseModel

from remory.engine import protocol
from remory.errors import InvalidInputError
from remory.hashing import hash_bytes, hash_json
from remory.model.actor import WORK_PER_WRITTEN_TOKEN
from remory.model.architectures import AnyEncoder
from remory.model.cache import DeviceCache, read_prefix
from remory.model.encoder import Encoding
from remory.model.nearest import nearest_tokens
from remory.model.packing.encoder import PackingEncoder
from remory.model.packing.network import SCORED_PER_TOKEN_READ
from remory.model.source import SoftMemory, check_ids, check_inputs, check_rows
from remory.model.state import ActorState
from remory.model.tokens import Tokens, to_array, to_tensor
from remory.tensors import SOFT_TOKENS, Array

Answer = tuple[BaseModel, dict[str, Array]]
"""A call's result, and the tensors that go with it."""


class OverflowedError(Exception):
    """The soft tokens came out NaN or infinite, as can happen in float16."""


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One attempt at any call but `Describe`."""

    request: protocol.EngineRequest
    encoder: AnyEncoder
    cache: DeviceCache
    stop_ids: Collection[int]
    stored_dtype: torch.dtype
    decode: Callable[[Sequence[int]], str]
    on_cached: Callable[[int], None]
    """Called with each number of positions that the cache spares the actor."""

    def run(self) -> Answer:
        call = self.request.call
        if isinstance(call, protocol.Encode):
            return self._encode(call)
        if isinstance(call, protocol.Summarise):
            return self._summarise(call)
        if isinstance(call, protocol.Nearest):
            return self._nearest(call)
        assert isinstance(call, protocol.Generate), "`describe` needs no device"
        return self._generate(call)

    def _encode(self, call: protocol.Encode) -> Answer:
        encoding = self._encoding(call)
        if not encoding.memory.rows.isfinite().all():
            raise OverflowedError(
                "the soft tokens overflowed; set REMORY_DTYPE to bfloat16 or float32"
            )
        result = protocol.Encoded(
            node_depths=list(encoding.memory.node_depths),
            source_tokens=encoding.source_tokens,
            num_windows=encoding.num_windows,
            merged_short_runs=encoding.merged_short_runs,
            prefix_tokens_skipped=encoding.prefix_tokens_skipped,
        )
        return result, {SOFT_TOKENS: to_array(encoding.memory.rows.to(self.stored_dtype))}

    def _encoding(self, call: protocol.Encode) -> Encoding:
        ids = self.request.ids
        encode = partial(
            self.encoder.encode,
            ids["PREFIX_IDS"],
            ids["HISTORY_IDS"],
            ids["SUMMARY_IDS"],
            previous=self._memory(call.previous) if call.previous else None,
            branches=[self._memory(branch) for branch in call.branches],
            max_soft_tokens=call.max_soft_tokens,
        )
        if isinstance(self.encoder, PackingEncoder):
            return encode(continuation_ids=ids["PROMPT_IDS"])
        # A `Summarise` of the same source leaves its blocks behind, but it reads no branches.
        blocks = None
        if not call.branches:
            blocks = self.cache.pop(call.tenant, _source_key(call, self.request))
        self.on_cached(sum(len(block) for block in blocks or ()))
        return encode(read_prefix=partial(self._read_prefix, call), blocks=blocks)

    def _summarise(self, call: protocol.Summarise) -> Answer:
        ids = self.request.ids
        if isinstance(self.encoder, PackingEncoder):
            # Packing has no use for the actor's pass. Only an older worker asks for this.
            prompt = Tokens(ids["PREFIX_IDS"])
            if call.previous:
                earlier = self._memory(call.previous)
                check_inputs(self.encoder.config, self.encoder.actor, [], [earlier], [])
                prompt += earlier.in_envelopes(self.encoder.config.layout)
            prompt += Tokens(ids["HISTORY_IDS"] + ids["PROMPT_IDS"])
            check_ids("the prompt", prompt.ids, self.encoder.actor)
            return self._reply(prompt, call.max_new_tokens)
        summary = self.encoder.summarise(
            ids["PREFIX_IDS"],
            ids["HISTORY_IDS"],
            ids["PROMPT_IDS"],
            max_new_tokens=call.max_new_tokens,
            stop_ids=self.stop_ids,
            previous=self._memory(call.previous) if call.previous else None,
            read_prefix=partial(self._read_prefix, call),
        )
        key = _source_key(call, self.request)
        self.cache.put(call.tenant, key, summary.blocks, tensors=summary.blocks)
        return protocol.Generated(token_ids=summary.ids, finished=summary.finished), {}

    def _generate(self, call: protocol.Generate) -> Answer:
        actor = self.encoder.actor
        prompt = Tokens(self.request.ids["PROMPT_IDS"])
        check_ids("the prompt", prompt.ids, actor)
        if SOFT_TOKENS in self.request.tensors:
            rows = to_tensor(self.request.tensors[SOFT_TOKENS])
            check_rows(rows, actor)
            if call.soft_start + len(rows) > len(prompt):
                raise InvalidInputError("the soft tokens run past the end of the prompt")
            prompt = Tokens(prompt.ids, ((call.soft_start, rows),))
        return self._reply(prompt, call.max_new_tokens)

    def _nearest(self, call: protocol.Nearest) -> Answer:
        if SOFT_TOKENS not in self.request.tensors:
            raise InvalidInputError(f"TENSORS lacks {SOFT_TOKENS!r}")
        rows = to_tensor(self.request.tensors[SOFT_TOKENS])
        check_rows(rows, self.encoder.actor)
        cosines, ids = nearest_tokens(self.encoder.actor, rows, call.count)
        described = [
            [(self.decode([token]), cosine) for token, cosine in zip(*row, strict=True)]
            for row in zip(ids.tolist(), cosines.tolist(), strict=True)
        ]
        return protocol.NearestTokens(rows=described), {}

    def _reply(self, prompt: Tokens, max_new_tokens: int) -> Answer:
        token_ids, finished = self.encoder.actor.generate(prompt, max_new_tokens, self.stop_ids)
        return protocol.Generated(token_ids=token_ids, finished=finished), {}

    def _read_prefix(self, call: protocol.ReadsSource, ids: Sequence[int]) -> ActorState:
        return read_prefix(
            self.encoder.actor,
            self.cache,
            ids,
            tenant=call.tenant,
            shared_length=call.shared_length,
            on_hit=self.on_cached,
        )

    def _memory(self, earlier: protocol.EarlierMemory) -> SoftMemory:
        rows = _rows_of(earlier, self.request)
        return SoftMemory(earlier.summary_ids, to_tensor(rows), earlier.node_depths)


def estimate_work(
    request: protocol.EngineRequest, cache: DeviceCache, *, packs: bool = False
) -> int:
    """Estimate a call's work in tokens read. A reply is taken to be as long as it may be."""
    call = request.call
    if isinstance(call, protocol.Encode) and packs:
        return 1 + len(request.ids["HISTORY_IDS"]) // SCORED_PER_TOKEN_READ
    if isinstance(call, protocol.Encode) and (call.tenant, _source_key(call, request)) in cache:
        return len(request.ids["SUMMARY_IDS"])
    num_ids = sum(len(ids) for ids in request.ids.values())
    num_rows = sum(len(tensor) for tensor in request.tensors.values() if tensor.ndim)
    num_written = 0
    if isinstance(call, protocol.Generate | protocol.Summarise):
        num_written = call.max_new_tokens
    return num_ids + num_rows + WORK_PER_WRITTEN_TOKEN * num_written


def _source_key(call: protocol.ReadsSource, request: protocol.EngineRequest) -> str:
    """Return the cache key of a call's blocks, which covers all that the actor read for them."""
    earlier = None
    if call.previous:
        rows = _rows_of(call.previous, request)
        earlier = [call.previous.summary_ids, hash_bytes(rows.tobytes())]
    return hash_json([request.ids["PREFIX_IDS"], request.ids["HISTORY_IDS"], earlier])


def _rows_of(earlier: protocol.EarlierMemory, request: protocol.EngineRequest) -> Array:
    if earlier.tensor not in request.tensors:
        raise InvalidInputError(f"TENSORS lacks {earlier.tensor!r}")
    return request.tensors[earlier.tensor]
