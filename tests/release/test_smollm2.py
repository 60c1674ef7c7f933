"""The default actor, end to end, with nothing configured."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.checkpoint import reading_checkpoint
from remory.context.budget import Budget
from remory.context.fold import Fold
from remory.context.render import Renderer
from remory.engine.checkpoint_names import starter_revision
from remory.engine.loading import load_encoder
from remory.settings import DEFAULT_ACTOR, ModelSettings
from tests.support.paths import ROOT, SAMPLE, shared_file
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def default_stack(tmp_path_factory):
    # In float32 on any CPU, since its soft tokens are compared closely.
    with Stack(
        tmp_path_factory.mktemp("default") / "home", device="cpu", dtype="float32"
    ).stopped_afterwards() as stack:
        yield stack


@pytest.fixture(scope="module")
def smol():
    return load_encoder(ModelSettings(device="cpu"))[0]


def test_a_growing_session_equals_the_engine_in_process(default_stack, smol, tmp_path):
    messages = json.loads(shared_file("transcripts/openai-chat/tau-airline.json").read_text())
    tools, budget, lengths = [], 4500, (36, 58)
    renderer = Renderer(AutoTokenizer.from_pretrained(DEFAULT_ACTOR, revision=starter_revision()))

    for version, length in enumerate(lengths, 1):
        (tmp_path / "log.json").write_text(json.dumps({"messages": messages[:length], "tools": tools}))
        done = default_stack.run("compact", tmp_path / "log.json", "--session", "s1", "--budget", budget, "--json")
        default_stack.run("fetch", "s1", "--out", tmp_path)

        output, manifest = json.loads(done.stdout), json.loads((tmp_path / "manifest.json").read_text())
        plan = Budget(budget, messages[:length], tools, renderer, smol.config.layout)
        fold = Fold.model_validate(manifest["fold"])
        expected = smol.encode(
            plan.prefix.ids,
            plan.prefix.ids_after(plan.masked[fold.start : fold.verbatim_from]),
            renderer.encode(output["summary"]),
            continuation_ids=plan.continuation_ids(fold),
            max_soft_tokens=output["num_soft_tokens"],
        ).memory
        stored = load_file(tmp_path / "memory.safetensors")["soft_tokens"]
        torch.testing.assert_close(stored, expected.rows, atol=1e-5, rtol=0)
        assert (output["version"], output["parent"]) == (version, version - 1 or None)
        assert output["context_tokens"] <= budget < output["history_tokens"]
        assert (output["trained"], output["summary_source"]) == (True, "extractive")
        assert manifest["model"]["checkpoint"] == "starter"


def test_the_readmes_agent_code_runs_outside_a_checkout(default_stack, monkeypatch, tmp_path):
    default_stack.run("up")
    monkeypatch.setenv("REMORY_HOME", str(default_stack.home))
    monkeypatch.chdir(tmp_path)
    code, names = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {}

    exec(code, names)

    assert len(names["context"].messages) < len(names["messages"])
    assert names["tokenizer"].decode(names["reply"][0]).strip()


def test_a_session_from_the_time_of_another_starter_is_resumed_and_goes_on(default_stack):
    older = Stack(default_stack.home, device="cpu", dtype="float32", checkpoint=reading_checkpoint())
    default_stack.run("down")
    first = older.json("compact", SAMPLE, "--session", "older", "--budget", 1600)
    before = older.json("ask", "older", "Well?", "--max-tokens", 8)
    older.run("down")
    default_stack.run("up")

    after = default_stack.json("ask", "older", "Well?", "--max-tokens", 8)
    second = default_stack.json("compact", SAMPLE, "--session", "older", "--budget", 1600)

    assert after == before
    assert after["num_soft_tokens"] == first["num_soft_tokens"] > 0
    assert (second["version"], second["parent"]) == (2, None)
