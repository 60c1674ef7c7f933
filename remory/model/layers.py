"""The memory network's building blocks. Attribute names are the checkpoint's tensor names.

Shapes: B blocks, M slots, N rows, D width, H heads, E head size, G channel groups.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from remory.model.config import ConvolutionConfig, NetworkConfig

ROPE_BASE = 1e7
NORM_EPSILON = 1e-6

KeysValues = tuple[Tensor, Tensor]


class Norm(nn.Module):
    """RMS normalisation, computed in float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + NORM_EPSILON)
        # Unlike nn.RMSNorm, round before the weight: the released weights saw that in bfloat16.
        return self.weight * normalised.to(x.dtype)


@dataclass(frozen=True)
class Rotation:
    """Rotary position embeddings (RoPE) for a list of positions."""

    cos_NE: Tensor
    sin_NE: Tensor

    @classmethod
    def at(cls, positions_N: Tensor, config: NetworkConfig, dtype: torch.dtype) -> "Rotation":
        exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
        frequencies = 1.0 / ROPE_BASE**exponents
        if config.rounded_rope:
            frequencies = frequencies.bfloat16().float()
        frequencies = frequencies.to(positions_N.device)
        angles_NE = (positions_N.float()[:, None] * frequencies).repeat(1, 2)
        return cls(angles_NE.cos().to(dtype), angles_NE.sin().to(dtype))

    def __call__(self, x_BHNE: Tensor) -> Tensor:
        """Rotate by the last N positions: slots follow the source, so both can share one table."""
        rows = x_BHNE.shape[2]
        first, second = x_BHNE.chunk(2, dim=-1)
        along_BHNE = x_BHNE * self.cos_NE[-rows:]
        across_BHNE = torch.cat([-second, first], dim=-1) * self.sin_NE[-rows:]
        return along_BHNE + across_BHNE


class Attention(nn.Module):
    """Grouped-query attention from slots to rows."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.q_proj = nn.Linear(config.width, config.num_heads * config.head_size, bias=False)
        self.k_proj = nn.Linear(config.width, config.num_kv_heads * config.head_size, bias=False)
        self.v_proj = nn.Linear(config.width, config.num_kv_heads * config.head_size, bias=False)
        self.o_proj = nn.Linear(config.num_heads * config.head_size, config.width, bias=False)
        self.q_norm = Norm(config.head_size)
        self.k_norm = Norm(config.head_size)

    def keys_values(self, rows_BND: Tensor) -> KeysValues:
        keys = self.k_norm(self._heads(self.k_proj(rows_BND)))
        values = self._heads(self.v_proj(rows_BND))
        return keys, values

    def attend(
        self,
        slots_BMD: Tensor,
        keys_values: KeysValues,
        rotation: Rotation | None = None,
        visible_B1MN: Tensor | None = None,
    ) -> Tensor:
        queries = self.q_norm(self._heads(self.q_proj(slots_BMD)))
        keys, values = (x.expand(len(queries), -1, -1, -1) for x in keys_values)
        if rotation is not None:
            queries = rotation(queries)
            keys = rotation(keys)
        mixed_BHME = functional.scaled_dot_product_attention(
            queries, keys, values, visible_B1MN, enable_gqa=True
        )
        output: Tensor = self.o_proj(mixed_BHME.transpose(1, 2).flatten(2))
        return output

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_size)).transpose(1, 2)


class SummaryAttention(Attention):
    """Gated attention from slots to the summary."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.query_norm = Norm(config.width)
        self.summary_norm = Norm(config.width)
        self.gate = nn.Parameter(torch.full((1,), 0.001))

    def read(self, summary_ND: Tensor) -> KeysValues:
        """Return the summary's keys and values, for `forward` to use on any number of blocks."""
        return self.keys_values(self.summary_norm(summary_ND)[None])

    def forward(self, slots_BMD: Tensor, summary: KeysValues) -> Tensor:
        return self.gate.tanh() * self.attend(self.query_norm(slots_BMD), summary)


class MLP(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down_proj = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class GroupedConvolution(nn.Module):
    """Mixes each slot with those before it in its run, once before a sublayer and once after."""

    def __init__(self, width: int, config: ConvolutionConfig) -> None:
        super().__init__()
        self.config = config
        self.base_kernel = nn.Parameter(torch.zeros(2, config.kernel_size, width))
        num_deltas = 2 * config.kernel_size * width // config.group_size
        self.kernel_projection = nn.Linear(width, num_deltas, bias=False)

    def forward(self, sublayer: Callable[[Tensor], Tensor], slots_BMD: Tensor) -> Tensor:
        # Both sides take their kernels from the input as it is before any mixing.
        deltas = self.kernel_projection(slots_BMD).unflatten(-1, (2, self.config.kernel_size, -1))
        output_BMD = sublayer(self._mix(slots_BMD, deltas, side=0))
        return self._mix(output_BMD, deltas, side=1)

    def _mix(self, x_BMD: Tensor, deltas: Tensor, side: int) -> Tensor:
        places_M1 = torch.arange(x_BMD.shape[1], device=x_BMD.device)[:, None]
        place_in_run_M1 = places_M1 % self.config.run_length
        mixed = torch.zeros_like(x_BMD)
        for tap in range(self.config.kernel_size):
            delta_BMG = deltas[:, :, side, tap]
            delta_BMD = delta_BMG.repeat_interleave(self.config.group_size, dim=-1)
            earlier_BMD = x_BMD.roll(tap, dims=1).masked_fill(place_in_run_M1 < tap, 0)
            mixed = mixed + (self.base_kernel[side, tap] + delta_BMD) * earlier_BMD
        return mixed


class Layer(nn.Module):
    """One layer's two sublayers. Each returns its change to the slots, which the network adds."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.width)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = Norm(config.width)
        self.mlp = MLP(config)
        self.attention_conv = _make_convolution(config)
        self.mlp_conv = _make_convolution(config)

    def attend(
        self,
        slots_BMD: Tensor,
        source_BND: Tensor | None,
        rotation: Rotation,
        visible_B1MN: Tensor | None,
    ) -> Tensor:
        """Attend to the source and the slots, or to the slots alone if there is no source."""

        def sublayer(x_BMD: Tensor) -> Tensor:
            rows = x_BMD if source_BND is None else torch.cat([source_BND, x_BMD], dim=1)
            keys_values = self.self_attn.keys_values(rows)
            return self.self_attn.attend(x_BMD, keys_values, rotation, visible_B1MN)

        return _run_sublayer(self.attention_conv, sublayer, self.input_layernorm(slots_BMD))

    def feed_forward(self, slots_BMD: Tensor) -> Tensor:
        return _run_sublayer(self.mlp_conv, self.mlp, self.post_attention_layernorm(slots_BMD))


def _make_convolution(config: NetworkConfig) -> GroupedConvolution | None:
    return GroupedConvolution(config.width, config.convolution) if config.convolution else None


def _run_sublayer(
    convolution: GroupedConvolution | None, sublayer: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """Run the sublayer, inside its convolution if it has one."""
    return sublayer(x) if convolution is None else convolution(sublayer, x)
