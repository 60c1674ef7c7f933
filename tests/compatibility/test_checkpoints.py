"""A checkpoint of the `picks` architecture, which the first starter has, still loads and gives the same soft tokens."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from remory.model.actor import Actor
from remory.model.checkpoint import load_checkpoint
from remory.model.encoder import Encoder
from remory.model.loading import load_model
from tests.support.paths import DATA

STARTER = DATA / "releases" / "30f2c72" / "starter"
PICKS = DATA / "releases" / "30f2c72" / "picks"
REFERENCE = json.loads((PICKS / "reference.json").read_text())


def test_a_checkpoint_in_the_released_starters_format_loads(tmp_path):
    """Zeros stand in for its weights, so the manifest's hash of the weights is all that differs."""
    tensors = json.loads((STARTER / "tensors.json").read_text())
    weights = {name: torch.zeros(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in tensors.items()}
    save_file(weights, tmp_path / "model.safetensors")
    manifest = json.loads((STARTER / "manifest.json").read_text())
    manifest["safetensors_sha256"] = hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    shutil.copy(STARTER / "config.json", tmp_path)

    checkpoint = load_checkpoint(str(tmp_path))

    config = checkpoint.config
    assert (config.target_model, checkpoint.trained) == ("HuggingFaceTB/SmolLM2-135M-Instruct", True)
    assert (config.block_tokens, config.node_rows, config.memory_budget) == (1024, 128, 4096)
    assert (config.network.taps, config.network.picker.span) == ((0, 6, 12, 19), 64)
    assert config.summary.extractive
    assert config.seen_tasks == set(json.loads((STARTER / "config.json").read_text())["seen_tasks"])


def test_a_released_checkpoint_keeps_its_digest():
    """Stored memories are built on, and resumed from, only while it stays the same."""
    assert load_checkpoint(str(PICKS)).digest == REFERENCE["digest"]


@pytest.mark.parametrize(("chunk_tokens", "blocks_per_batch"), [(4096, 8), (37, 3)])
def test_a_released_picks_checkpoint_gives_the_same_soft_tokens(chunk_tokens, blocks_per_batch):
    model = load_model(DATA / "golden" / "actor", dtype=torch.float32, device_map="cpu")
    actor = Actor(model, chunk_tokens=chunk_tokens)
    encoder = Encoder(actor, load_checkpoint(str(PICKS)), blocks_per_batch=blocks_per_batch)
    expected_rows = load_file(PICKS / "reference.safetensors")

    # Each compaction builds on the one before.
    memory = None
    for step in REFERENCE["steps"]:
        memory = encoder.encode(step["prefix_ids"], step["history_ids"], step["summary_ids"], previous=memory).memory

        torch.testing.assert_close(memory.rows, expected_rows[step["name"]], atol=1e-4, rtol=0)
        assert list(memory.node_depths) == step["node_depths"]
