"""The frozen LLM: any Transformers decoder, read chunk by chunk."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from remory.errors import ConfigError, InvalidInputError
from remory.model.config import TapKind
from remory.model.tokens import Tokens

# For recurrent models, whose configs state no limit.
_NO_LIMIT = 2**30


@dataclass
class ActorState:
    """What the actor has read so far. Reading advances it; `fork` keeps a copy to go on from."""

    cache: DynamicCache
    length: int = 0

    def fork(self) -> "ActorState":
        return copy.deepcopy(self)


class _DeepestTapReached(Exception):
    """Leaves the actor's forward pass early, whatever its architecture."""


def _carry_on() -> None:
    """The default `between_chunks`."""


class Actor:
    """Works through hooks on the model, so it serves one caller at a time."""

    def __init__(self, model: PreTrainedModel, *, chunk_tokens: int = 1024, context_limit: int | None = None):
        self.model = model.eval().requires_grad_(False)
        self.chunk_tokens = chunk_tokens
        self.between_chunks: Callable[[], None] = _carry_on
        """Called before each forward pass. It may raise, to abandon the work."""
        self._decoder = model.get_decoder()
        self._embedding = cast(nn.Embedding, model.get_input_embeddings())
        config = model.config.get_text_config(decoder=True)
        self.layers = _find_layers(self._decoder, config.num_hidden_layers)
        self.vocabulary_size: int = self._embedding.weight.size(0)
        self.width: int = self._embedding.weight.size(1)
        self.dtype: torch.dtype = model.dtype
        self.context_limit: int = context_limit or getattr(config, "max_position_embeddings", None) or _NO_LIMIT
        self._takes_positions = "position_ids" in inspect.signature(self._decoder.forward).parameters

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def embedding_rms(self) -> float:
        # Through the module, not its weight: some models scale inside it.
        ids = torch.arange(0, self.vocabulary_size, max(1, self.vocabulary_size // 4096))
        return float(self._embedding(ids.to(self._input_device)).float().square().mean().sqrt())

    def start(self) -> ActorState:
        return ActorState(DynamicCache(config=self.model.config))

    def read_final(self, tokens: Tokens, state: ActorState) -> Iterator[Tensor]:
        """Each chunk's last-layer states after the final norm. No logits are computed."""
        for chunk in tokens.split(self.chunk_tokens):
            yield self._forward(self._decoder, chunk, state).last_hidden_state[0]

    def read_taps(self, tokens: Tokens, state: ActorState, taps: Sequence[int], kind: TapKind) -> Iterator[Tensor]:
        """Each chunk's taps, side by side. Deeper layers do not run, so `state` is good only for these taps."""
        for chunk in tokens.split(self.chunk_tokens):
            found: dict[int, Tensor] = {}

            def keep(layer: int, states: Tensor, found: dict[int, Tensor] = found) -> None:
                # A copy, because some layers add to their input in place.
                found[layer] = states[0].clone()
                if layer == max(taps):
                    raise _DeepestTapReached

            with ExitStack() as hooks, suppress(_DeepestTapReached):
                for layer in set(taps):
                    hooks.enter_context(watch_tap(self.layers[layer], kind, partial(keep, layer)))
                self._forward(self._decoder, chunk, state)
            yield torch.cat([found[layer].to(found[taps[0]].device) for layer in taps], dim=-1)

    def next_logits(self, tokens: Tokens, state: ActorState) -> Tensor:
        *earlier, last = tokens.split(self.chunk_tokens)
        for chunk in earlier:
            self._forward(self._decoder, chunk, state)
        logits: Tensor = self._forward(self.model, last, state, logits_to_keep=1).logits[0, -1]
        return logits

    @torch.inference_mode()
    def generate(self, prompt: Tokens, max_new_tokens: int, stop_ids: Collection[int]) -> tuple[list[int], bool]:
        """Greedy text without its stop token, and whether the actor ended it itself."""
        if not 0 < len(prompt) < self.context_limit:
            raise InvalidInputError(
                f"a prompt must have 1 to {self.context_limit - 1} tokens for this actor, got {len(prompt)}"
            )
        state = self.start()
        written: list[int] = []
        for _ in range(min(max_new_tokens, self.context_limit - len(prompt))):
            token = int(self.next_logits(Tokens(written[-1:]) if written else prompt, state).argmax())
            if token in stop_ids:
                return written, True
            written.append(token)
        return written, False

    @property
    def _input_device(self) -> torch.device:
        device: torch.device = self._embedding.weight.device
        return torch.device("cpu") if device.type == "meta" else device  # Offloaded weights are on "meta".

    def _forward(self, module: nn.Module, chunk: Tokens, state: ActorState, **options: Any) -> Any:
        self.between_chunks()
        device = self._input_device
        if self._takes_positions:
            options["position_ids"] = torch.arange(state.length, state.length + len(chunk), device=device)[None]
        state.length += len(chunk)

        def splice(_module: nn.Module, _inputs: object, embeddings: Tensor) -> None:
            for start, rows in chunk.soft:
                embeddings[0, start : start + len(rows)] = rows.to(embeddings)

        # Ids go in, not `inputs_embeds`, because some models also look up per-layer inputs or experts by id.
        with self._embedding.register_forward_hook(splice):
            return module(
                input_ids=torch.tensor([chunk.ids], device=device), cache=state.cache, use_cache=True, **options
            )


def has_stream_mix(layer: nn.Module) -> bool:
    return hasattr(layer, "attn_hc")


def watch_tap(layer: nn.Module, kind: TapKind, keep: Callable[[Tensor], None]) -> torch.utils.hooks.RemovableHandle:
    """Hand `keep` the states that leave `layer`, or the mix of hyper-connection streams that enters it."""
    if kind == "stream_mix":
        return layer.get_submodule("attn_hc").register_forward_hook(lambda _, __, output: keep(output[-1]))
    return layer.register_forward_hook(lambda _, __, output: keep(output if isinstance(output, Tensor) else output[0]))


def _find_layers(decoder: nn.Module, num_layers: int) -> nn.ModuleList:
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise ConfigError(f"{type(decoder).__name__} has no list of {num_layers} decoder layers to tap")
