"""The frozen LLM: any Transformers decoder, read chunk by chunk."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, PreTrainedModel

from remory.errors import ConfigError, InvalidInputError
from remory.model.attention import fuse_attention
from remory.model.config import TapKind
from remory.model.state import ActorState
from remory.model.tokens import Tokens

WORK_PER_WRITTEN_TOKEN = 32
"""Writing a token takes about as long as reading this many."""
BeforeStep = Callable[[int, int], None]
"""Told a step's work, in tokens read, and how many positions the actor reads in it."""

# For recurrent models, whose configs state no limit.
_NO_LIMIT = 2**30
# In Transformers these lose their state between chunks, or keep a cache of their own. They read each
# input in one pass from its start instead, which is slower and gives the right features.
_CANNOT_CHUNK = frozenset(
    {"dory", "falcon_mamba", "jamba", "mamba", "minimax", "openai-gpt", "recurrent_gemma", "rwkv", "xlstm", "zamba"}
)


class _DeepestTapReached(Exception):
    """Leaves the actor's forward pass early, whatever its architecture."""


class Actor:
    """Works through hooks on the model, so callers may take turns only at `before_step`."""

    def __init__(self, model: PreTrainedModel, *, chunk_tokens: int = 1024, context_limit: int | None = None) -> None:
        config = model.config.get_text_config(decoder=True)
        self.model = model.eval().requires_grad_(False)
        fuse_attention(model)
        self._decoder, self.layers = _find_decoder(model, config.num_hidden_layers)
        self._embedding = cast(nn.Embedding, model.get_input_embeddings())
        self._takes_positions = "position_ids" in inspect.signature(self._decoder.forward).parameters
        self._rereads = config.model_type in _CANNOT_CHUNK
        self.chunk_tokens = _NO_LIMIT if self._rereads else chunk_tokens
        self.vocabulary_size: int = self._embedding.weight.size(0)
        self.width: int = self._embedding.weight.size(1)
        self.dtype: torch.dtype = model.dtype
        self.context_limit: int = context_limit or getattr(config, "max_position_embeddings", None) or _NO_LIMIT
        self.before_step: BeforeStep = lambda _work, _tokens: None
        """Called before each forward pass. It may wait, or raise to abandon the work."""

    def paced(self, before_step: BeforeStep, shrinkage: int = 1) -> "Actor":
        """The same model for one caller, with chunks that many times smaller."""
        actor = copy.copy(self)
        actor.before_step = before_step
        actor.chunk_tokens = self.chunk_tokens if self._rereads else max(1, self.chunk_tokens // shrinkage)
        return actor

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def embedding_rms(self) -> float:
        # Through the module, not its weight: some models scale inside it.
        ids = torch.arange(0, self.vocabulary_size, max(1, self.vocabulary_size // 4096))
        return float(self._embedding(ids.to(self._input_device)).float().square().mean().sqrt())

    def start(self) -> ActorState:
        if self._rereads:
            return ActorState(cache=None, to_reread=Tokens([]))
        return ActorState(DynamicCache(config=self.model.config))

    def read(self, tokens: Tokens, state: ActorState) -> None:
        for chunk in self._chunks(tokens):
            self._forward(self._decoder, chunk, state)

    def read_final(self, tokens: Tokens, state: ActorState) -> Iterator[Tensor]:
        """Each chunk's last-layer states after the final norm. No logits are computed."""
        for chunk in self._chunks(tokens):
            yield self._forward(self._decoder, chunk, state).last_hidden_state[0, -len(chunk) :]

    def read_taps(self, tokens: Tokens, state: ActorState, taps: Sequence[int], kind: TapKind) -> Iterator[Tensor]:
        """Each chunk's taps, side by side. Deeper layers do not run, so `state` is good only for these taps."""
        for chunk in self._chunks(tokens):
            yield self._tap_chunk(chunk, state, taps, kind)

    def read_taps_and_final(
        self, tokens: Tokens, state: ActorState, taps: Sequence[int], kind: TapKind = "layer_output"
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """What `read_taps` and `read_final` give, from one pass."""
        for chunk in self._chunks(tokens):
            found: dict[int, Tensor] = {}
            with self._watching(taps, kind, len(chunk), found.__setitem__):
                final = self._forward(self._decoder, chunk, state).last_hidden_state[0, -len(chunk) :]
            yield _side_by_side(found, taps), final

    def embed(self, tokens: Tokens) -> Tensor:
        embeddings: Tensor = self._embedding(torch.tensor([tokens.ids], device=self._input_device))
        _splice(tokens, embeddings)
        return embeddings[0]

    def logits_of(self, final: Tensor) -> Tensor:
        """Logits from the states that `read_final` gives."""
        final = final.to(self._input_device, self.dtype)
        logits: Tensor = self.model.get_output_embeddings()(final) if self._head_is_plain else self._run_head(final)
        return logits

    @cached_property
    def _head_is_plain(self) -> bool:
        """Some models cap, scale or transform around their output embedding."""
        probe = torch.linspace(-30, 30, self.width).to(self._input_device, self.dtype)[None]
        return torch.equal(self.model.get_output_embeddings()(probe), self._run_head(probe))

    def _run_head(self, final: Tensor) -> Tensor:
        """The model's own code from the decoder on, at the price of running the decoder on one token."""

        def replace(_module: nn.Module, _inputs: object, output: Any) -> None:
            output.last_hidden_state = final[None]

        with self._decoder.register_forward_hook(replace):
            logits: Tensor = self._forward(self.model, Tokens([0]), self.start()).logits[0]
        return logits

    def next_logits(self, tokens: Tokens, state: ActorState) -> Tensor:
        last = tokens.split(self.chunk_tokens)[-1]
        self.read(tokens.before(len(tokens) - len(last)), state)
        self.before_step(max(len(last), WORK_PER_WRITTEN_TOKEN), len(last))
        logits: Tensor = self._forward(self.model, last, state, logits_to_keep=1).logits[0, -1]
        return logits

    @torch.inference_mode()
    def generate(
        self, prompt: Tokens, max_new_tokens: int, stop_ids: Collection[int], state: ActorState | None = None
    ) -> tuple[list[int], bool]:
        """Greedy text without its stop token, and whether the actor ended it itself. `prompt` follows `state`."""
        state = state or self.start()
        length = state.length + len(prompt)
        if not prompt or length >= self.context_limit:
            raise InvalidInputError(
                f"a prompt must have 1 to {self.context_limit - 1} tokens for this actor, got {length}"
            )
        written: list[int] = []
        for _ in range(min(max_new_tokens, self.context_limit - length)):
            token = int(self.next_logits(Tokens(written[-1:]) if written else prompt, state).argmax())
            if token in stop_ids:
                return written, True
            state.prepare_to_write()
            written.append(token)
        return written, False

    def _chunks(self, tokens: Tokens) -> Iterator[Tokens]:
        for chunk in tokens.split(self.chunk_tokens):
            self.before_step(len(chunk), len(chunk))
            yield chunk

    @property
    def _input_device(self) -> torch.device:
        device = self._embedding.weight.device
        return torch.device("cpu") if device.type == "meta" else device  # Offloaded weights are on "meta".

    def _tap_chunk(self, chunk: Tokens, state: ActorState, taps: Sequence[int], kind: TapKind) -> Tensor:
        found: dict[int, Tensor] = {}

        def keep(layer: int, states: Tensor) -> None:
            found[layer] = states
            if layer == max(taps):
                raise _DeepestTapReached

        with self._watching(taps, kind, len(chunk), keep), suppress(_DeepestTapReached):
            self._forward(self._decoder, chunk, state)
        return _side_by_side(found, taps)

    def _watching(
        self, taps: Sequence[int], kind: TapKind, num_rows: int, keep: Callable[[int, Tensor], None]
    ) -> ExitStack:
        def keep_rows(layer: int, states: Tensor) -> None:
            # Where parallel streams leave a layer, their mean stands for them. With one stream this is a copy,
            # which is needed too: some layers add to their input in place.
            keep(layer, states[0, -num_rows:].reshape(num_rows, -1, self.width).mean(dim=1))

        hooks = ExitStack()
        for layer in set(taps):
            hooks.enter_context(watch_tap(self.layers[layer], kind, partial(keep_rows, layer)))
        return hooks

    def _forward(self, module: nn.Module, chunk: Tokens, state: ActorState, **options: Any) -> Any:
        device = self._input_device
        state.length += len(chunk)
        if state.to_reread is None:
            options |= {"cache": state.cache, "use_cache": True}
        else:
            chunk = state.to_reread = state.to_reread + chunk
            options["use_cache"] = False
        if self._takes_positions:
            options["position_ids"] = torch.arange(state.length - len(chunk), state.length, device=device)[None]
        # Ids go in, not `inputs_embeds`, because some models also look up per-layer inputs or experts by id.
        with self._embedding.register_forward_hook(lambda _, __, embeddings: _splice(chunk, embeddings)):
            return module(input_ids=torch.tensor([chunk.ids], device=device), **options)


def _splice(tokens: Tokens, embeddings: Tensor) -> None:
    for start, rows in tokens.soft:
        embeddings[0, start : start + len(rows)] = rows.to(embeddings)


def _side_by_side(found: dict[int, Tensor], taps: Sequence[int]) -> Tensor:
    return torch.cat([found[layer].to(found[taps[0]].device) for layer in taps], dim=-1)


def has_stream_mix(layer: nn.Module) -> bool:
    return hasattr(layer, "attn_hc")


def watch_tap(layer: nn.Module, kind: TapKind, keep: Callable[[Tensor], None]) -> RemovableHandle:
    """Hand `keep` the states that leave `layer`, or the mix of hyper-connection streams that enters it."""
    if kind == "stream_mix":
        return layer.get_submodule("attn_hc").register_forward_hook(lambda _, __, output: keep(output[-1]))
    return layer.register_forward_hook(lambda _, __, output: keep(output if isinstance(output, Tensor) else output[0]))


def _find_decoder(model: PreTrainedModel, num_layers: int) -> tuple[nn.Module, nn.ModuleList]:
    """The decoder layers, and the module that runs them."""
    for root in (model.get_decoder(), model):
        for module in root.modules():
            for child in module.children():
                if isinstance(child, nn.ModuleList) and len(child) == num_layers:
                    return module, child
    raise ConfigError(f"{type(model).__name__} has no list of {num_layers} decoder layers to tap")
