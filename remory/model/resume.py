"""Handing a prompt with soft tokens to the caller's own Transformers model."""

from typing import Any

import torch
from numpy.typing import NDArray

from remory.model.tokens import to_tensor


def embed_prompt(
    model: Any, ids: list[int], soft_start: int, soft_tokens: NDArray[Any]
) -> dict[str, torch.Tensor]:
    """Return the prompt as keyword arguments for `model(...)` and `model.generate(...)`."""
    embedding = model.get_input_embeddings()
    batch = torch.tensor([ids], device=embedding.weight.device)
    with torch.no_grad():
        # Call the module, and do not index its weight: some models scale inside it.
        embeddings = embedding(batch)
        soft_end = soft_start + len(soft_tokens)
        embeddings[0, soft_start:soft_end] = to_tensor(soft_tokens).to(embeddings)
        inputs = {"inputs_embeds": embeddings, "attention_mask": torch.ones_like(batch)}
        decoder = model.get_decoder()
        if getattr(decoder, "hidden_size_per_layer_input", 0):
            # Gemma 4 would look for the token behind each row, and a soft token has none.
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(batch)
    return inputs
