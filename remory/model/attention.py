"""Faster attention: for a chunk that follows a cache, and for bfloat16 on a CPU.

Transformers hands such a chunk an explicit mask. That rules out flash attention on a GPU, and makes
it copy every key once for each query head. Here a mask that is plainly causal is marked, and the
kernels are told so instead.

Shapes: B batch, H query heads, K key-value heads, Q queries, N keys, E head size.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

_NAME = "remory_sdpa"
_SPECIAL_OPTIONS = ("softcap", "position_bias", "s_aux", "dropout")
_QUERIES_AT_ONCE = 192
_MOST_SCORES_KEPT = 2**26
"""For each layer. Beyond this, the fused kernel's small memory is worth its time."""


class _PlainMask(Tensor):
    """A mask that is causal and nothing more. Its type is the mark."""

    # Operations give ordinary tensors, so a mask that the model has changed loses the mark.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Keep the mark on a copy for another device, which each layer on a later GPU gets."""
        moved = super().to(*args, **kwargs)
        if moved.dtype != self.dtype:
            return moved
        return moved.as_subclass(_PlainMask)


def turn_off_cudnn_attention() -> None:
    """Leave attention to torch's own kernels, in every thread of the process.

    On Hopper GPUs and later, torch prefers cuDNN's. That builds a plan for each new length, keeps
    it for one thread, and never evicts it. Our lengths differ with every chunk and written token,
    and each call has a new thread, so plans would be built all the time and hardly ever reused.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def fuse_attention(model: PreTrainedModel) -> None:
    """Switch the model to this module's attention, unless it has attention code of its own."""
    config = model.config.get_text_config(decoder=True)
    # Transformers has no public way to ask either question.
    is_sdpa = config._attn_implementation == "sdpa"  # noqa: SLF001
    if is_sdpa and model._can_set_attn_implementation():  # noqa: SLF001
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, _make_mask)
        model.set_attn_implementation(_NAME)


def _make_mask(**options: Any) -> Tensor | None:
    """Return the stock mask, marked if it is causal and nothing more."""
    mask = sdpa_mask(**options)
    queries_end = options.get("q_offset", 0) + options["q_length"]
    keys_end = options.get("kv_offset", 0) + options["kv_length"]
    is_plain = (
        options.get("mask_function", causal_mask_function) is causal_mask_function
        and options.get("attention_mask") is None
        and queries_end == keys_end
    )
    if mask is not None and is_plain:
        return mask.as_subclass(_PlainMask)
    return mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Use a fused kernel where one gives the same result, and the stock attention elsewhere."""
    has_no_special_option = all(_is_unset(options.get(name)) for name in _SPECIAL_OPTIONS)
    is_ordinary = key.shape == value.shape and has_no_special_option
    is_plainly_causal = (
        isinstance(attention_mask, _PlainMask) and attention_mask.shape[-1] == key.shape[2]
    )
    follows_cache = query.shape[2] < key.shape[2]
    scale = options.get("scaling")
    # Transformers passes no mask where the kernel's own causal one will do.
    looks_ahead = options.get("is_causal", getattr(module, "is_causal", True)) is False
    needs_no_mask = attention_mask is None and not follows_cache and not looks_ahead
    is_causal = is_plainly_causal or needs_no_mask
    if is_ordinary and is_causal and _is_faster_unfused(query, key):
        return _unfused(query, key, value, scale).transpose(1, 2).contiguous(), None
    if is_ordinary and is_plainly_causal and follows_cache:
        if query.is_cuda and query.dtype != torch.float32:
            return _on_gpu(query, key, value, scale).transpose(1, 2).contiguous(), None
        # The CPU path joins its two halves by their log-sum-exps, which have no gradient.
        if query.is_cpu and not torch.is_grad_enabled():
            return _on_cpu(query, key, value, scale).transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _is_unset(option: object) -> bool:
    return not isinstance(option, Tensor) and not option


def _is_faster_unfused(query_BHQE: Tensor, key_BKNE: Tensor) -> bool:
    """Tell whether plain products beat a CPU's fused kernel, and their scores fit in memory.

    In bfloat16 the kernel's backward pass takes five times as long as they do. Its forward pass
    uses AMX or else float32, so with only AVX-512's bfloat16 it takes twice as long.
    """
    if not query_BHQE.is_cpu or query_BHQE.dtype != torch.bfloat16:
        return False
    batch, num_heads, num_queries, _ = query_BHQE.shape
    if not query_BHQE.requires_grad:
        if not _has_bfloat16_without_amx():
            return False
        # Only a backward pass needs the scores of earlier blocks.
        num_queries = min(num_queries, _QUERIES_AT_ONCE)
    return batch * num_heads * num_queries * key_BKNE.shape[2] <= _MOST_SCORES_KEPT


def _has_bfloat16_without_amx() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_bf16")


def _unfused(
    query_BHQE: Tensor, key_BKNE: Tensor, value_BKNE: Tensor, scale: float | None
) -> Tensor:
    """Attend with a block of queries at a time, so that keys after the block cost nothing."""
    batch, num_heads, num_queries, head_size = query_BHQE.shape
    end = key_BKNE.shape[2] - num_queries
    outputs = []
    for block in (query_BHQE * (scale or head_size**-0.5)).split(_QUERIES_AT_ONCE, dim=2):
        size = block.shape[2]
        end += size
        # The query heads that share a key head go into one product.
        grouped = block.reshape(batch, key_BKNE.shape[1], -1, head_size)
        scores = grouped @ key_BKNE[:, :, :end].mT
        future = scores.new_full((size, end), -torch.inf).triu(end - size + 1)
        weights = (scores.unflatten(2, (-1, size)) + future).softmax(dim=-1).flatten(2, 3)
        outputs.append((weights @ value_BKNE[:, :, :end]).view(batch, num_heads, size, head_size))
    return torch.cat(outputs, dim=2)


def _on_gpu(
    query_BHQE: Tensor, key_BKNE: Tensor, value_BKNE: Tensor, scale: float | None
) -> Tensor:
    causal = causal_lower_right(query_BHQE.shape[2], key_BKNE.shape[2])
    return functional.scaled_dot_product_attention(
        query_BHQE, key_BKNE, value_BKNE, causal, scale=scale, enable_gqa=True
    )


def _on_cpu(
    query_BHQE: Tensor, key_BKNE: Tensor, value_BKNE: Tensor, scale: float | None
) -> Tensor:
    """Attend to the cache and to the chunk separately, and mix the two results.

    One call would not do, because this kernel aligns a causal mask with the first key.
    """
    # The public function does not return the log-sum-exp.
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
    num_queries = query_BHQE.shape[2]
    cached = slice(None, -num_queries)
    chunk = slice(-num_queries, None)
    from_cache, cache_log_sum = kernel(
        query_BHQE, key_BKNE[:, :, cached], value_BKNE[:, :, cached], scale=scale
    )
    from_chunk, chunk_log_sum = kernel(
        query_BHQE, key_BKNE[:, :, chunk], value_BKNE[:, :, chunk], is_causal=True, scale=scale
    )
    chunk_share = (chunk_log_sum - cache_log_sum).sigmoid()[..., None].to(from_cache)
    return torch.lerp(from_cache, from_chunk, chunk_share)
