"""The tokens whose input embeddings soft tokens are most like. They are a hint, not a decoding."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from remory.model.actor import Actor

_TOKENS_AT_ONCE = 8192


@torch.inference_mode()
def nearest_tokens(actor: Actor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's `count` greatest cosines, and their tokens' ids."""
    directions = normalize(rows.float(), dim=-1)
    cosines = []
    ids = []
    for part in torch.arange(actor.vocabulary_size).split(_TOKENS_AT_ONCE):
        actor.before_step(len(rows), 0)
        embeddings = normalize(actor.embeddings_of(part).float(), dim=-1)
        best = (directions.to(embeddings.device) @ embeddings.T).topk(min(count, len(part)))
        cosines.append(best.values.cpu())
        ids.append(part[best.indices.cpu()])
    overall = torch.cat(cosines, dim=1).topk(count)
    return overall.values, torch.cat(ids, dim=1).gather(1, overall.indices)
