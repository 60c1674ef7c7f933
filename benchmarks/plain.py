"""The baselines: compaction with no optimisation, on a stock Transformers model."""

from typing import Any

import torch
from torch import Tensor

from remory.model.encoder import Encoder


@torch.inference_mode()
def compact_plainly(
    model: Any,
    encoder: Encoder,
    prefix: list[int],
    history: list[int],
    request: list[int],
    summary_tokens: int,
) -> tuple[list[int], Tensor]:
    """Return a summary and its soft tokens, with a separate pass of the model for each step.

    Only the network and its configuration come from `encoder`. The passes that read hidden states
    do not compute logits.
    """
    network = encoder.network
    config = encoder.config

    prompt = torch.tensor([prefix + history + request], device=model.device)
    written = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=summary_tokens,
        do_sample=False,
    )
    summary = written[0, prompt.shape[1] :].tolist()

    states = _read(model, prefix + history).hidden_states
    # The first hidden state is the embeddings, which only the picker reads.
    layers = [tap + 1 for tap in network.config.taps]
    if network.picker:
        layers.append(0)
    features = torch.cat([states[layer][0, len(prefix) :] for layer in layers], dim=-1)

    opening = [*prefix, *config.layout.summary_before]
    final = _read(model, [*opening, *summary, *config.layout.summary_after]).last_hidden_state
    summary_states = final[0, len(opening) : len(opening) + len(summary)]

    nodes = []
    for block in features.split(config.block_tokens):
        projected = network.project(block)
        encoded_summary = network.read_summary(summary_states)
        nodes.append(network([projected], config.block_tokens, encoded_summary, [0])[0])
    return summary, torch.cat(nodes)


@torch.inference_mode()
def read_to_layer(model: Any, ids: list[int], last_layer: int) -> None:
    """Run the model once as far as `last_layer`, with no cache, no chunks and nothing kept."""
    decoder = model.model
    layers = decoder.layers
    decoder.layers = layers[: last_layer + 1]
    try:
        decoder(torch.tensor([ids], device=model.device), use_cache=False)
    finally:
        decoder.layers = layers


def _read(model: Any, ids: list[int]) -> Any:
    batch = torch.tensor([ids], device=model.device)
    return model.model(batch, output_hidden_states=True, use_cache=False)
