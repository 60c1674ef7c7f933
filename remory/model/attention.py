"""Fused attention for a chunk that follows a cache.

Transformers hands such a chunk an explicit mask. That rules out flash attention on a GPU, and makes it copy every key
once for each query head. Here a mask that is plainly causal is marked, and the kernels are told so instead.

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
# An attribute of the mask. A model that changes the mask makes a new tensor, which lacks it.
_IS_PLAIN = "remory_is_plainly_causal"
_SPECIAL_OPTIONS = ("softcap", "position_bias", "s_aux", "dropout")


def fuse_attention(model: PreTrainedModel) -> None:
    """Leaves alone a model that has attention code of its own."""
    is_sdpa = model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
    if is_sdpa and model._can_set_attn_implementation():
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, _make_mask)
        model.set_attn_implementation(_NAME)


def _make_mask(**options: Any) -> Tensor | None:
    mask = sdpa_mask(**options)
    is_plain = (
        options.get("mask_function", causal_mask_function) is causal_mask_function
        and options.get("attention_mask") is None
        and options.get("q_offset", 0) + options["q_length"] == options.get("kv_offset", 0) + options["kv_length"]
    )
    if mask is not None and is_plain:
        setattr(mask, _IS_PLAIN, True)
    return mask


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    is_ordinary = key.shape == value.shape and all(_is_unset(options.get(name)) for name in _SPECIAL_OPTIONS)
    follows_cache = getattr(attention_mask, _IS_PLAIN, False) and attention_mask.shape[-1] == key.shape[2]  # type: ignore[union-attr]
    if is_ordinary and follows_cache and query.shape[2] < key.shape[2]:
        if query.is_cuda and query.dtype != torch.float32:
            return _on_gpu(query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None
        # The two halves are joined by a figure that has no gradient.
        if query.is_cpu and not torch.is_grad_enabled():
            return _on_cpu(query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _is_unset(option: object) -> bool:
    return not isinstance(option, Tensor) and not option


def _on_gpu(query_BHQE: Tensor, key_BKNE: Tensor, value_BKNE: Tensor, scale: float | None) -> Tensor:
    causal = causal_lower_right(query_BHQE.shape[2], key_BKNE.shape[2])
    return functional.scaled_dot_product_attention(
        query_BHQE, key_BKNE, value_BKNE, causal, scale=scale, enable_gqa=True
    )


def _on_cpu(query_BHQE: Tensor, key_BKNE: Tensor, value_BKNE: Tensor, scale: float | None) -> Tensor:
    """This kernel aligns a causal mask with the first key. So the cache and the chunk are attended to apart."""
    kernel, cached = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, -query_BHQE.shape[2]
    old, old_log_sum = kernel(query_BHQE, key_BKNE[:, :, :cached], value_BKNE[:, :, :cached], scale=scale)
    new, new_log_sum = kernel(
        query_BHQE, key_BKNE[:, :, cached:], value_BKNE[:, :, cached:], is_causal=True, scale=scale
    )
    return torch.lerp(old, new, (new_log_sum - old_log_sum).sigmoid()[..., None].to(old))
