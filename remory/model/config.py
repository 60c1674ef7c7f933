"""A checkpoint's `config.json`, in any of the three released variants or in ours.

Q1 and Q2 were released for Qwen, and Q2 adds convolutions over the slots. G was released for GLM.
"packs" is our own architecture, in the same layout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from remory.envelopes import PromptLayout
from remory.errors import ConfigError

Variant = Literal["Q1", "Q2", "G", "packs"]
TapKind = Literal["layer_output", "stream_mix"]

Q2_ARCHITECTURE = "DFlash2SummaryResidualCompressor"
PACKS_ARCHITECTURE = "RemoryPacker"

_VARIANTS: dict[str, Variant] = {Q2_ARCHITECTURE: "Q2", PACKS_ARCHITECTURE: "packs"}
_G_SCHEMA = "remory_glm53_local_evaluation_v1"
# The GLM release keeps these in code, not in its config.
_G_RESIDUAL = {"block_tokens": 1024, "memory_budget": 4096}
_G_STOP_IDS = (154820, 154827, 154829)


@dataclass(frozen=True, kw_only=True)
class ConvolutionConfig:
    run_length: int
    """Slots are mixed only inside runs of this many."""
    kernel_size: int
    group_size: int
    """Channels that share one dynamic kernel."""

    def __post_init__(self) -> None:
        _require_positive(**vars(self))


@dataclass(frozen=True, kw_only=True)
class PickerConfig:
    hidden_size: int
    kernel_size: int
    """Neighbouring rows that a row's score depends on."""
    span: int
    """Scores are averaged over this many rows, so picks come in runs that the actor can copy."""
    recent_rows: int
    """A short block ends what was folded, so this many of its last rows are always picked."""
    whole_spans: bool = False
    """Pick unbroken spans, best first, and not single rows by the mean around them."""

    def __post_init__(self) -> None:
        _require_positive(
            hidden_size=self.hidden_size, kernel_size=self.kernel_size, span=self.span
        )
        if type(self.recent_rows) is not int or self.recent_rows < 0:
            raise ValueError(f"recent_rows must be a whole number, got {self.recent_rows!r}")
        if type(self.whole_spans) is not bool or (self.whole_spans and self.recent_rows):
            raise ValueError(
                "whole_spans must be true or false, and if true, recent_rows must be 0"
            )
        span_is_off_centre = self.span % 2 == 0 and not self.whole_spans
        if self.kernel_size % 2 == 0 or span_is_off_centre:
            raise ValueError(
                "the picker's kernel_size must be odd, and so must its span without whole_spans"
            )


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The sizes of a memory network."""

    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    taps: tuple[int, ...]
    """The actor's layers whose states make the features, in feature order."""
    ratio: int
    """Source rows for each soft token."""
    local_window: int
    max_depth: int | None
    """Rows of the depth embedding. None leaves it out, and summary attention too, as G does."""
    convolution: ConvolutionConfig | None
    rounded_rope: bool
    """Round RoPE's frequencies to bfloat16, as the training of the released Qwen weights did."""
    picker: PickerConfig | None = None
    """Not in the paper: each slot starts from a picked source token, and learns a change to it."""

    def __post_init__(self) -> None:
        not_sizes = ("taps", "convolution", "rounded_rope", "picker")
        for name, value in vars(self).items():
            if name not in not_sizes and value is not None:
                _require_positive(**{name: value})
        if not self.taps or any(type(tap) is not int or tap < 0 for tap in self.taps):
            raise ValueError(f"taps must be layer numbers, got {self.taps}")
        if self.num_heads % self.num_kv_heads or self.head_size % 2:
            raise ValueError(
                "heads must be a multiple of key-value heads, and their size must be even"
            )
        if self.convolution and self.width % self.convolution.group_size:
            raise ValueError(
                f"width {self.width} is not a multiple of the convolution's group size"
            )

    @property
    def reads_summary(self) -> bool:
        return self.max_depth is not None


@dataclass(frozen=True, kw_only=True)
class PackerConfig:
    """The sizes of a network that packs."""

    width: int
    vocabulary_size: int
    ratio: int
    """The most tokens in one soft token."""
    hidden_size: int
    mlp_width: int
    num_layers: int
    scorer_size: int
    value_worth: float
    recent_worth: float
    """What a token gains by being part of a value, and by being the newest. Both are on the scale
    of the scorer's chance that a token is soon repeated."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_worth"):
                _require_share(name, value)
            else:
                _require_positive(**{name: value})


@dataclass(frozen=True, kw_only=True)
class SummaryContract:
    """How the summaries that the network was trained on were asked for."""

    prompt: str | None = None
    output_schema: dict[str, Any] | None = None
    suffix_ids: tuple[int, ...] | None = None
    extractive: bool = False
    """Whether they were cut from the history, and not written by a model."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """All that a checkpoint says about its network, its actor and its prompt."""

    variant: Variant
    target_model: str
    target_revision: str | None
    network: NetworkConfig | PackerConfig
    tap_kind: TapKind
    block_tokens: int
    memory_budget: int
    layout: PromptLayout
    stop_ids: tuple[int, ...]
    summary: SummaryContract
    seen_tasks: frozenset[str] = frozenset()
    """Hashes of the tasks that trained or tuned it, which an evaluation leaves out."""
    budget_share: float | None = None
    """The share of the room at which its soft tokens did best, if that was measured."""
    seed: int = 0
    """What its weights were drawn with before training."""

    def __post_init__(self) -> None:
        if self.budget_share is not None:
            _require_share("budget_share", self.budget_share)
        _require_positive(block_tokens=self.block_tokens, memory_budget=self.memory_budget)
        if self.network.ratio < 2 or self.block_tokens % self.network.ratio:
            raise ValueError(
                f"the compression ratio must be at least 2 and divide block_tokens, "
                f"got {self.network.ratio} and {self.block_tokens}"
            )

    @property
    def node_rows(self) -> int:
        """The number of soft tokens that one block becomes."""
        return self.block_tokens // self.network.ratio

    @property
    def keeps_frontier(self) -> bool:
        """Whether a compaction appends to the old memory, as G does, or compresses it again."""
        return self.variant == "G"


def parse_config(raw: Mapping[str, Any]) -> CheckpointConfig:
    """Check and parse the contents of a `config.json`. Unknown keys are ignored."""
    try:
        return _parse(raw)
    except KeyError as error:
        raise ConfigError(f"the checkpoint's config.json lacks the key {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"the checkpoint's config.json is invalid: {error}") from error


def _parse(raw: Mapping[str, Any]) -> CheckpointConfig:
    compressor = raw["compressor"]
    variant: Variant
    if raw.get("schema") == _G_SCHEMA:
        variant = "G"
        residual = _G_RESIDUAL
        contract = raw["token_contract"]
        stop_ids: tuple[int, ...] = _G_STOP_IDS
    else:
        variant = _VARIANTS.get(compressor.get("architecture"), "Q1")
        residual = raw["residual"]
        contract = raw["summary_contract"]
        stop_ids = (contract["end_token_id"],)
    ratio = compressor["compression_ratio"]
    if residual.get("compression_ratio", ratio) != ratio:
        raise ValueError("compressor.compression_ratio and residual.compression_ratio differ")
    network = (
        _parse_packer(compressor) if variant == "packs" else _parse_network(compressor, variant)
    )
    return CheckpointConfig(
        variant=variant,
        target_model=raw["target_model"],
        target_revision=raw.get("target_revision"),
        network=network,
        tap_kind="stream_mix" if variant == "G" else "layer_output",
        block_tokens=residual["block_tokens"],
        memory_budget=residual["memory_budget"],
        layout=PromptLayout(
            summary_before=tuple(contract["student_summary_before_ids"]),
            summary_after=tuple(contract["student_summary_after_ids"]),
            memory_before=tuple(contract["student_memory_before_ids"]),
            memory_after=tuple(contract["student_memory_after_ids"]),
            placeholder=stop_ids[0],
        ),
        stop_ids=stop_ids,
        summary=SummaryContract(
            prompt=contract.get("prompt"),
            output_schema=contract.get("output_schema"),
            suffix_ids=tuple(contract.get("generation_suffix_ids") or ()) or None,
            extractive=contract.get("source") == "extractive",
        ),
        seen_tasks=frozenset(raw.get("seen_tasks", ())),
        budget_share=raw.get("budget_share"),
        seed=int(raw.get("seed", 0)),
    )


def _parse_packer(compressor: Mapping[str, Any]) -> PackerConfig:
    return PackerConfig(
        width=compressor["target_hidden_size"],
        vocabulary_size=compressor["vocab_size"],
        ratio=compressor["compression_ratio"],
        hidden_size=compressor["hidden_size"],
        mlp_width=compressor["intermediate_size"],
        num_layers=compressor["num_hidden_layers"],
        scorer_size=compressor["scorer_size"],
        value_worth=compressor["value_worth"],
        recent_worth=compressor["recent_worth"],
    )


def _parse_network(compressor: Mapping[str, Any], variant: Variant) -> NetworkConfig:
    num_layers = compressor["num_hidden_layers"]
    layer_types = ["sliding_attention"] * (num_layers - 1) + ["full_attention"]
    if compressor.get("layer_types", layer_types) != layer_types:
        raise ValueError(
            "compressor.layer_types must be sliding_attention, then one full_attention"
        )
    if compressor["hidden_size"] != compressor["target_hidden_size"]:
        raise ValueError("compressor.hidden_size and compressor.target_hidden_size differ")
    convolution = None
    if variant == "Q2":
        convolution = ConvolutionConfig(
            run_length=compressor["dflash2"]["block_size"],
            kernel_size=compressor["dflash2"]["conv_kernel_size"],
            group_size=compressor["dflash2"]["conv_group_size"],
        )
    return NetworkConfig(
        width=compressor["hidden_size"],
        mlp_width=compressor["intermediate_size"],
        num_layers=num_layers,
        num_heads=compressor["num_attention_heads"],
        num_kv_heads=compressor["num_key_value_heads"],
        head_size=compressor["head_dim"],
        taps=tuple(compressor["target_layer_ids"]),
        ratio=compressor["compression_ratio"],
        local_window=compressor["local_window"],
        max_depth=None if variant == "G" else compressor["max_depth"],
        convolution=convolution,
        rounded_rope=variant != "G",
        picker=PickerConfig(**compressor["picker"]) if "picker" in compressor else None,
    )


def _require_positive(**sizes: object) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def _require_share(name: str, share: object) -> None:
    if not isinstance(share, int | float) or not 0 < share < 1:
        raise ValueError(f"{name} must be between 0 and 1, got {share!r}")
