"""The checkpoint that the engine is timed with."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch

from remory.engine.checkpoint_names import choose_revision
from remory.engine.loading import load_actor
from remory.model.checkpoint import save_checkpoint
from remory.model.config import parse_config
from remory.model.untrained import Shape, new_network, sized_config
from remory.settings import DEFAULT_ACTOR, ModelSettings


@cache
def reading_checkpoint() -> str:
    """Return the folder of a `picks` checkpoint for the default actor, with random weights.

    It runs the actor, as the released checkpoints do, and that pass is nearly all of their cost.
    With it the timings do not depend on the starter's architecture.
    """
    revision = choose_revision(DEFAULT_ACTOR, None)
    actor, renderer, _ = load_actor(
        DEFAULT_ACTOR, revision, ModelSettings(), torch.device("cpu"), torch.float32
    )
    shape = Shape(architecture="picks", ratio=8)
    raw_config = sized_config(actor, DEFAULT_ACTOR, revision, renderer.derive_layout(), shape)
    raw_config["summary_contract"]["source"] = "extractive"
    network = new_network(parse_config(raw_config), actor)
    folder = tempfile.mkdtemp(prefix="remory-benchmark-")
    atexit.register(shutil.rmtree, folder)
    save_checkpoint(Path(folder), raw_config, network.state_dict())
    return folder
