"""The encoder that goes with a checkpoint's architecture."""

from remory.model.actor import Actor
from remory.model.checkpoint import Checkpoint
from remory.model.encoder import Encoder
from remory.model.packing.encoder import PackingEncoder

AnyEncoder = Encoder | PackingEncoder


def make_encoder(actor: Actor, checkpoint: Checkpoint, blocks_per_batch: int = 8) -> AnyEncoder:
    if checkpoint.config.variant == "packs":
        return PackingEncoder(actor, checkpoint)
    return Encoder(actor, checkpoint, blocks_per_batch=blocks_per_batch)
