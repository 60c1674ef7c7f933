"""The actor: the frozen LLM. It can be any Transformers decoder, and reads in chunks."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from remory.errors import ConfigError, InvalidInputError
from remory.model.attention import fuse_attention, turn_off_cudnn_attention
from remory.model.config import TapKind
from remory.model.state import ActorState
from remory.model.taps import join_taps, watch_tap
from remory.model.tokens import Tokens

WORK_PER_WRITTEN_TOKEN = 32
"""Writing a token takes about as long as reading this many."""

BeforeStep = Callable[[int, int], None]
"""A callback that takes a step's work, in tokens read, and the positions that the actor reads."""

# For recurrent models, whose configs state no limit.
_NO_LIMIT = 2**30
# In Transformers these models lose their state between chunks, or keep a cache of their own. They
# read each input in one pass from its start instead, which is slower and gives the right features.
_CANNOT_CHUNK = frozenset(
    {
        "dory",
        "falcon_mamba",
        "jamba",
        "mamba",
        "minimax",
        "openai-gpt",
        "recurrent_gemma",
        "rwkv",
        "xlstm",
        "zamba",
    }
)


class Actor:
    """Reads tokens, writes text, and exposes the states of chosen layers, which are called taps.

    It works through hooks on the model, so threads may take turns only at `before_step`.
    """

    def __init__(
        self, model: PreTrainedModel, *, chunk_tokens: int = 1024, context_limit: int | None = None
    ) -> None:
        config = model.config.get_text_config(decoder=True)
        self.model = model.eval().requires_grad_(False)
        turn_off_cudnn_attention()
        fuse_attention(model)
        self._decoder, self.layers = _find_decoder(model, config.num_hidden_layers)
        self._embedding = cast(nn.Embedding, model.get_input_embeddings())
        decoder_parameters = inspect.signature(self._decoder.forward).parameters
        self._takes_positions = "position_ids" in decoder_parameters
        self._rereads = config.model_type in _CANNOT_CHUNK
        self.chunk_tokens = _NO_LIMIT if self._rereads else chunk_tokens
        self.vocabulary_size: int = self._embedding.weight.size(0)
        self.width: int = self._embedding.weight.size(1)
        self.dtype: torch.dtype = model.dtype
        stated_limit = getattr(config, "max_position_embeddings", None)
        self.context_limit: int = context_limit or stated_limit or _NO_LIMIT
        self.before_step: BeforeStep = lambda _work, _tokens: None
        """Called before each forward pass. It may wait, or raise to abandon the work."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def paced(self, before_step: BeforeStep, shrinkage: int = 1) -> "Actor":
        """Return one caller's view of the same model, with chunks `shrinkage` times smaller."""
        actor = copy.copy(self)
        actor.before_step = before_step
        if not self._rereads:
            actor.chunk_tokens = max(1, self.chunk_tokens // shrinkage)
        return actor

    def start(self) -> ActorState:
        """Return the state of an actor that has read nothing yet."""
        if self._rereads:
            return ActorState(cache=None, to_reread=Tokens([]))
        return ActorState(DynamicCache(config=self.model.config))

    def read(self, tokens: Tokens, state: ActorState) -> None:
        """Advance `state` past the tokens."""
        for chunk in self._chunks(tokens):
            self._forward(self._decoder, chunk, state)

    def read_final(self, tokens: Tokens, state: ActorState) -> Iterator[Tensor]:
        """Yield each chunk's last-layer states, after the final norm. No logits are computed."""
        for chunk in self._chunks(tokens):
            yield self._final_states(chunk, state)

    def read_taps(
        self, tokens: Tokens, state: ActorState, taps: Sequence[int], kind: TapKind
    ) -> Iterator[Tensor]:
        """Yield each chunk's taps, side by side.

        Deeper layers do not run, so `state` can afterwards be used only to read the same taps.
        """
        for chunk in self._chunks(tokens):
            yield self._tap_chunk(chunk, state, taps, kind)

    def read_taps_and_final(
        self, tokens: Tokens, state: ActorState, taps: Sequence[int], kind: TapKind = "layer_output"
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what `read_taps` and `read_final` would, from one pass over each chunk."""
        for chunk in self._chunks(tokens):
            found: dict[int, Tensor] = {}
            with self._watch_taps(taps, kind, len(chunk), found.__setitem__):
                final = self._final_states(chunk, state)
            yield join_taps(found, taps), final

    def read_batch(self, batch: Sequence[Tokens], positions: Tensor | None = None) -> Tensor:
        """Return the last-layer states of several inputs, read from their starts in one pass.

        Shorter ones are padded at the end, which a causal model cannot see. `positions` has a row
        for each input, and may skip ahead to stand for text that is left out.
        """
        device = self._input_device
        ids = np.zeros((len(batch), max(len(tokens) for tokens in batch)), dtype=np.int64)
        is_soft = np.zeros(ids.shape, dtype=bool)
        for row, tokens in enumerate(batch):
            ids[row, : len(tokens)] = tokens.ids
            for start, rows in tokens.soft:
                is_soft[row, start : start + len(rows)] = True
        soft_places = torch.from_numpy(np.flatnonzero(is_soft)).to(device)
        soft = [rows for tokens in batch for _, rows in tokens.soft]

        def add_soft_tokens(_module: nn.Module, _inputs: object, embeddings: Tensor) -> Tensor:
            flat = embeddings.flatten(0, 1)
            return flat.index_copy(0, soft_places, torch.cat(soft).to(flat)).view_as(embeddings)

        options = {"input_ids": torch.from_numpy(ids).to(device)}
        if positions is not None and self._takes_positions:
            options["position_ids"] = positions.to(device)
            # Without a mask, Transformers takes a skip for the start of another text.
            options["attention_mask"] = torch.ones_like(options["input_ids"])
        with self._embedding.register_forward_hook(add_soft_tokens):
            final: Tensor = self._decoder(**options, use_cache=False).last_hidden_state
        return final

    def embed(self, tokens: Tokens) -> Tensor:
        """Return the tokens' input embeddings, with the soft tokens in their places."""
        embeddings: Tensor = self._embedding(torch.tensor([tokens.ids], device=self._input_device))
        _write_soft_tokens(tokens, embeddings)
        return embeddings[0]

    def embeddings_of(self, ids: Tensor) -> Tensor:
        # Call the module, and do not index its weight: some models scale inside it.
        embeddings: Tensor = self._embedding(ids.to(self._input_device))
        return embeddings

    def sample_embeddings(self) -> Tensor:
        """Return the input embeddings of an even sample of the vocabulary, in float32."""
        ids = torch.arange(0, self.vocabulary_size, max(1, self.vocabulary_size // 4096))
        return self.embeddings_of(ids).float()

    def logits_of(self, final: Tensor) -> Tensor:
        """Return the logits for states that `read_final` gave."""
        final = final.to(self._input_device, self.dtype)
        if not self._head_is_plain:
            return self._run_head(final)
        logits: Tensor = self.model.get_output_embeddings()(final)
        return logits

    def next_logits(self, tokens: Tokens, state: ActorState) -> Tensor:
        """Read the tokens, and return the logits for the one that follows them."""
        last_chunk = tokens.split(self.chunk_tokens)[-1]
        self.read(tokens.before(len(tokens) - len(last_chunk)), state)
        self.before_step(max(len(last_chunk), WORK_PER_WRITTEN_TOKEN), len(last_chunk))
        output = self._forward(self.model, last_chunk, state, logits_to_keep=1)
        logits: Tensor = output.logits[0, -1]
        return logits

    @torch.inference_mode()
    def generate(
        self,
        prompt: Tokens,
        max_new_tokens: int,
        stop_ids: Collection[int],
        state: ActorState | None = None,
    ) -> tuple[list[int], bool]:
        """Write greedily after `prompt`, which follows `state` if one is given.

        Returns the new ids without the stop token, and whether the actor ended the text itself.
        """
        state = state or self.start()
        length = state.length + len(prompt)
        if not prompt or length >= self.context_limit:
            raise InvalidInputError(
                f"a prompt must have 1 to {self.context_limit - 1} tokens for this actor, "
                f"got {length}"
            )
        written: list[int] = []
        unread = prompt
        for _ in range(min(max_new_tokens, self.context_limit - length)):
            token = int(self.next_logits(unread, state).argmax())
            if token in stop_ids:
                return written, True
            state.prepare_to_write()
            written.append(token)
            unread = Tokens([token])
        return written, False

    @property
    def _input_device(self) -> torch.device:
        device = self._embedding.weight.device
        # Offloaded weights are on "meta".
        return torch.device("cpu") if device.type == "meta" else device

    @cached_property
    def _head_is_plain(self) -> bool:
        """Whether the logits are just the output embedding's. Some models cap or scale them."""
        probe = torch.linspace(-30, 30, self.width).to(self._input_device, self.dtype)[None]
        return torch.equal(self.model.get_output_embeddings()(probe), self._run_head(probe))

    def _run_head(self, final: Tensor) -> Tensor:
        """Run the model's own code that follows the decoder. It costs a pass over one token."""

        def replace_states(_module: nn.Module, _inputs: object, output: Any) -> None:
            output.last_hidden_state = final[None]

        with self._decoder.register_forward_hook(replace_states):
            logits: Tensor = self._forward(self.model, Tokens([0]), self.start()).logits[0]
        return logits

    def _chunks(self, tokens: Tokens) -> Iterator[Tokens]:
        for chunk in tokens.split(self.chunk_tokens):
            self.before_step(len(chunk), len(chunk))
            yield chunk

    def _final_states(self, chunk: Tokens, state: ActorState) -> Tensor:
        output = self._forward(self._decoder, chunk, state)
        final: Tensor = output.last_hidden_state[0, -len(chunk) :]
        return final

    def _tap_chunk(
        self, chunk: Tokens, state: ActorState, taps: Sequence[int], kind: TapKind
    ) -> Tensor:
        found: dict[int, Tensor] = {}

        def keep(layer: int, states: Tensor) -> None:
            found[layer] = states
            if layer == max(taps):
                raise _DeepestTapReached

        with self._watch_taps(taps, kind, len(chunk), keep), suppress(_DeepestTapReached):
            self._forward(self._decoder, chunk, state)
        return join_taps(found, taps)

    def _watch_taps(
        self, taps: Sequence[int], kind: TapKind, num_rows: int, keep: Callable[[int, Tensor], None]
    ) -> ExitStack:
        """Pass each tap's layer number and last `num_rows` rows to `keep`, until the exit."""

        def keep_rows(layer: int, states: Tensor) -> None:
            # Where parallel streams leave a layer, their mean stands for them. With one stream
            # the mean is a copy, which is needed too: some layers add to their input in place.
            streams = states[0, -num_rows:].reshape(num_rows, -1, self.width)
            keep(layer, streams.mean(dim=1))

        hooks = ExitStack()
        for layer in set(taps):
            hooks.enter_context(watch_tap(self.layers[layer], kind, partial(keep_rows, layer)))
        return hooks

    def _forward(self, module: nn.Module, chunk: Tokens, state: ActorState, **options: Any) -> Any:
        """Run the decoder or the whole model over one chunk, and advance `state`."""
        device = self._input_device
        state.length += len(chunk)
        if state.to_reread is None:
            options |= {"cache": state.cache, "use_cache": True}
        else:
            state.to_reread = state.to_reread + chunk
            chunk = state.to_reread
            options["use_cache"] = False
        if self._takes_positions:
            positions = torch.arange(state.length - len(chunk), state.length, device=device)
            options["position_ids"] = positions[None]

        def add_soft_tokens(_module: nn.Module, _inputs: object, embeddings: Tensor) -> None:
            _write_soft_tokens(chunk, embeddings)

        # Ids go in, not `inputs_embeds`, because some models also look up per-layer inputs or
        # experts by id.
        with self._embedding.register_forward_hook(add_soft_tokens):
            return module(input_ids=torch.tensor([chunk.ids], device=device), **options)


class _DeepestTapReached(Exception):
    """Raised from a hook to leave the actor's forward pass early, whatever its architecture."""


def _write_soft_tokens(tokens: Tokens, embeddings: Tensor) -> None:
    """Overwrite the placeholders' embeddings with the soft tokens, in place."""
    for start, rows in tokens.soft:
        embeddings[0, start : start + len(rows)] = rows.to(embeddings)


def _find_decoder(model: PreTrainedModel, num_layers: int) -> tuple[nn.Module, nn.ModuleList]:
    """Return the module that runs the decoder layers, and those layers."""
    for root in (model.get_decoder(), model):
        for module in root.modules():
            for child in module.children():
                if isinstance(child, nn.ModuleList) and len(child) == num_layers:
                    return module, child
    raise ConfigError(f"{type(model).__name__} has no list of {num_layers} decoder layers to tap")
