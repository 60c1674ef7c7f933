"""Time the encoder on one device, with random weights.

For example: `python -m benchmarks.device --geometry released`.
It needs only torch and Transformers, and downloads nothing.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from remory.envelopes import PromptLayout
from remory.model.actor import Actor
from remory.model.checkpoint import Checkpoint, build_network
from remory.model.config import parse_config
from remory.model.encoder import Encoder
from remory.model.loading import choose_device, choose_dtype
from remory.model.untrained import Shape, sized_config

PREFIX_TOKENS = 256
SUMMARY_TOKENS = 256
_LAYOUT = PromptLayout(
    summary_before=(1,), summary_after=(2,), memory_before=(1,), memory_after=(2,), placeholder=2
)


@dataclass(frozen=True)
class Geometry:
    """The sizes of an actor and of its memory network."""

    model_type: str
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    network: dict[str, Any]
    """Changes to the network that `remory train` would size for it."""


GEOMETRIES = {
    "tiny": Geometry("llama", 64, 128, 6, 4, 2, 16, 1024, {}),
    "135m": Geometry("llama", 576, 1536, 30, 9, 3, 64, 49152, {}),
    "8b": Geometry("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, {}),
    # The network, width and depth are the release's. The actor's other sizes are assumed to be
    # Qwen3.5-27B's.
    "released": Geometry(
        model_type="qwen3_5_text",
        width=5120,
        mlp_width=17408,
        layers=64,
        heads=24,
        kv_heads=4,
        head_size=256,
        vocabulary=248320,
        network={
            "intermediate_size": 17408,
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "target_layer_ids": [5, 19, 33, 47, 61],
        },
    ),
}


def build_encoder(
    geometry: Geometry, device: torch.device, dtype: torch.dtype, chunk_tokens: int
) -> Encoder:
    """Return an encoder of the given sizes, with random weights."""
    linear_attention = {}
    if geometry.model_type == "qwen3_5_text":
        linear_attention["linear_num_value_heads"] = 48
    config = AutoConfig.for_model(
        geometry.model_type,
        hidden_size=geometry.width,
        intermediate_size=geometry.mlp_width,
        num_hidden_layers=geometry.layers,
        num_attention_heads=geometry.heads,
        num_key_value_heads=geometry.kv_heads,
        head_dim=geometry.head_size,
        vocab_size=geometry.vocabulary,
        max_position_embeddings=262_144,
        **linear_attention,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        actor = Actor(model, chunk_tokens=chunk_tokens)
        raw_config = sized_config(actor, "random", None, _LAYOUT, Shape(architecture="q2"))
        raw_config["compressor"] |= geometry.network
        checkpoint_config = parse_config(raw_config)
        network = build_network(checkpoint_config.network).to(dtype).eval()
    return Encoder(actor, Checkpoint(config=checkpoint_config, network=network, digest=""))


def count_flops(encoder: Encoder, tokens: int) -> float:
    """Return the operations that the actor needs to read a history of this many tokens.

    They are those of its matrices and its full attention, up to the deepest layer that the network
    reads. Everything else counts as overhead.
    """
    deepest_tap = max(encoder.network.config.taps)
    layers = encoder.actor.layers[: deepest_tap + 1]
    num_weights = sum(each.numel() for each in layers.parameters() if each.ndim == 2)

    config = encoder.actor.model.config
    num_attention_layers = sum(hasattr(layer, "self_attn") for layer in layers)
    attention_width = config.num_attention_heads * config.head_dim * num_attention_layers
    mean_context = PREFIX_TOKENS + tokens / 2
    return float(tokens * (2 * num_weights + 4 * attention_width * mean_context))


def median_seconds(work: Callable[[], object], device: torch.device, rounds: int) -> float:
    """Return the median time of the work, after one more round that warms up."""
    times = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def matrix_flops_per_s(device: torch.device, dtype: torch.dtype) -> float:
    """Estimate the device's peak speed by timing a large matrix product."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / median_seconds(lambda: matrix @ matrix, device, rounds=5)


def main() -> None:
    options = _parse_options()
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    if options.peak_tflops:
        peak_flops_per_s = options.peak_tflops * 1e12
    else:
        peak_flops_per_s = matrix_flops_per_s(device, dtype)

    geometry = GEOMETRIES[options.geometry]
    encoder = build_encoder(geometry, device, dtype, options.chunk_tokens)
    prefix = _random_ids(geometry, PREFIX_TOKENS)
    history = _random_ids(geometry, options.tokens)
    summary = _random_ids(geometry, SUMMARY_TOKENS)
    seconds = median_seconds(
        lambda: encoder.encode(prefix, history, summary), device, options.rounds
    )

    flops_per_s = count_flops(encoder, options.tokens) / seconds
    report = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "geometry": options.geometry,
        "tokens": options.tokens,
        "tokens_per_s": round(options.tokens / seconds),
        "peak_tflops": round(peak_flops_per_s / 1e12, 3),
        "share_of_peak": round(flops_per_s / peak_flops_per_s, 3),
        "peak_memory_gb": round(_peak_memory_bytes(device) / 1e9, 2),
    }
    print(json.dumps(report))


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--geometry", choices=GEOMETRIES, default="135m")
    parser.add_argument("--tokens", type=int, default=8192, help="of history")
    parser.add_argument("--chunk-tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"]
    )
    parser.add_argument(
        "--peak-tflops", type=float, help="the maker's figure; by default a large product is timed"
    )
    return parser.parse_args()


def _random_ids(geometry: Geometry, count: int) -> list[int]:
    return torch.randint(geometry.vocabulary, (count,)).tolist()


def _peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main()
