"""Agreement with the authors' reference outputs. Every shape and case comes from the files. Uses a GPU if any."""

import json
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import Glm5NextTextConfig
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextHyperConnection

from remory.errors import BudgetError
from remory.model.actor import Actor
from remory.model.checkpoint import load_checkpoint
from remory.model.encoder import Encoder
from remory.model.hierarchy import plan_hierarchy
from remory.model.loading import choose_device, load_model
from remory.model.taps import watch_tap
from remory.model.tokens import Tokens

# Read while tests are collected, so a missing folder is an error and never a skip.
GOLDEN = Path(os.environ.get("REMORY_GOLDEN", Path(__file__).parents[1] / "data" / "golden"))
CASES = json.loads((GOLDEN / "network.json").read_text())["cases"]
STEPS = {step["name"]: step for step in json.loads((GOLDEN / "compaction.json").read_text())["steps"]}
PLANS = json.loads((GOLDEN / "plans.json").read_text())["plans"]
NETWORK = load_file(GOLDEN / "network.safetensors")
COMPACTION = load_file(GOLDEN / "compaction.safetensors")
assert CASES and STEPS and PLANS, f"{GOLDEN} lacks cases"  # noqa: PT018

DEVICE = choose_device("auto")
# Chunk and batch sizes: one pass, and sizes that divide nothing.
SCHEDULES = [(4096, 8), (37, 3)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)


def checkpoint_for(case, **network_changes):
    checkpoint = load_checkpoint(str(GOLDEN / case["checkpoint"]), device=DEVICE)
    rounded = {"float32": False, "bfloat16": True}[case["rope_frequencies"]]
    checkpoint.network.config = replace(checkpoint.config.network, rounded_rope=rounded, **network_changes)
    return checkpoint


@cache
def encoder_for(name, schedule):
    step = STEPS[name]
    checkpoint = checkpoint_for(step, ratio=step["ratio"])
    config = replace(
        checkpoint.config,
        network=checkpoint.network.config,
        block_tokens=step["block_tokens"],
        memory_budget=step["memory_budget"],
        # The G steps run on the same small Qwen, which has neither GLM's streams nor its placeholder id.
        tap_kind="layer_output",
        layout=replace(checkpoint.config.layout, placeholder=0),
    )
    model = load_model(GOLDEN / "actor", dtype=torch.float32, device_map=str(DEVICE))
    return Encoder(
        Actor(model, chunk_tokens=schedule[0]), replace(checkpoint, config=config), blocks_per_batch=schedule[1]
    )


def encode(name, schedule):
    step = STEPS[name]
    return encoder_for(name, schedule).encode(
        step["prefix_ids"],
        COMPACTION[f"{name}.history_ids"].tolist(),
        step["summary_ids"],
        previous=encoded(step["previous"], schedule).memory if step["previous"] else None,
        branches=[encoded(branch, schedule).memory for branch in step["branches"]],
    )


encoded = cache(encode)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_golden_network_call(case):
    network = checkpoint_for(case, local_window=case["local_window"]).network
    summary = network.read_summary(NETWORK["summary"][: case["s"]]) if case["s"] else []

    output = network([network.project(NETWORK["source"][: case["n"]])], case["N"], summary, [case["z"] or 0])

    assert_close(output[0], NETWORK[case["name"]])


def test_golden_glm_tap():
    streams = NETWORK["glm_tap.streams"]
    config = Glm5NextTextConfig(hidden_size=streams.shape[2], hc_mult=streams.shape[1], rms_norm_eps=1e-5, hc_eps=1e-3)
    layer = torch.nn.ModuleDict({"attn_hc": Glm5NextTextHyperConnection(config)})
    layer.attn_hc.load_state_dict({key: NETWORK[f"glm_tap.hc_attn_{key}"] for key in ("fn", "base", "scale")})
    taps = []

    with watch_tap(layer, "stream_mix", taps.append), torch.no_grad():
        layer.attn_hc(streams[None])

    assert_close(taps[0][0], NETWORK["glm_tap.output"])


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_golden_compaction(name, schedule):
    step, expected = STEPS[name], STEPS[name]["expected"]
    encoder, encoding = encoder_for(name, schedule), encoded(name, schedule)
    envelopes = encoding.memory.in_envelopes(encoder.config.layout)
    resumed = Tokens(step["prefix_ids"]) + envelopes + Tokens(step["continuation_ids"])

    assert_close(encoding.memory.rows, COMPACTION[f"{name}.memory"])
    assert len(encoding.memory.rows) == expected["soft_tokens"]
    assert list(encoding.memory.node_depths) == expected["node_depths"]
    if expected["block_input_depths"] is not None:
        assert list(encoding.block_input_depths) == expected["block_input_depths"]
    assert (resumed.soft[0][0], len(resumed)) == (expected["memory_start"], expected["resume_length"])
    assert_close(encoder.actor.next_logits(resumed, encoder.actor.start()), COMPACTION[f"{name}.next_logits"])


@pytest.mark.parametrize("name", [name for name in STEPS if f"{name}.summary_features" in COMPACTION])
def test_golden_features(name, monkeypatch):
    network = encoder_for(name, SCHEDULES[0]).network
    read_summary, project = network.read_summary, network.project
    summaries, features = [], []
    monkeypatch.setattr(network, "read_summary", lambda rows: summaries.append(rows) or read_summary(rows))
    monkeypatch.setattr(network, "project", lambda rows: features.append(rows) or project(rows))

    encoding = encode(name, SCHEDULES[0])

    # One chunk holds the whole source, and one more each parent.
    blocks = [*features[0].split(STEPS[name]["block_tokens"]), *features[1:]]
    assert len(blocks) >= len(encoding.block_input_depths)
    assert_close(summaries[0], COMPACTION[f"{name}.summary_features"])
    for block, key in [(blocks[0], "first_call_features"), (blocks[-1], "last_call_features")]:
        expected = COMPACTION[f"{name}.{key}"]
        assert_close(block[: len(expected)], expected)


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan['source_tokens']}-{plan['memory_budget']}")
def test_golden_plan(plan):
    node_rows = plan["block_tokens"] // plan["ratio"]
    input_depths = plan["block_input_depths"] or [0] * -(-plan["source_tokens"] // plan["block_tokens"])

    try:
        hierarchy = plan_hierarchy(
            [depth + 1 for depth in input_depths], ratio=plan["ratio"], max_nodes=plan["memory_budget"] // node_rows
        )
    except BudgetError:
        outcome = "error"
    else:
        outcome = {
            "soft_tokens": len(hierarchy.frontier) * node_rows,
            "frontier": list(hierarchy.frontier),
            "node_depths": list(hierarchy.frontier_depths),
            "parents": [list(children) for children in hierarchy.parents],
        }

    assert outcome == plan["expected"]
