"""A checkpoint that packs, on the real stack."""

import numpy as np
import pytest

from remory.client.memory import stored_memory_of
from remory.context.budget import Budget
from remory.engine import protocol
from remory.engine.client import TritonClient
from remory.engine.loading import load_encoder
from remory.settings import ModelSettings
from tests.support.histories import call, calls, history, result
from tests.support.models import write_actor, write_packing_checkpoint
from tests.support.stack import Stack

BUDGET = 1000
SHARE = 0.15


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packing")
    checkpoint = write_packing_checkpoint(folder / "checkpoint", write_actor(folder / "actor"), SHARE)
    return {"checkpoint": str(checkpoint), "device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, model):
    with Stack(tmp_path_factory.mktemp("packing") / "home", **model).stopped_afterwards() as stack:
        stack.run("up")
        yield stack


def test_each_version_packs_what_its_own_text_lacks_of_the_whole_history_in_the_checkpoints_share(stack, model):
    encoder, _, renderer = load_encoder(ModelSettings(**model))

    for version, messages in enumerate([history(30), history(60)], 1):
        memory = stack.client().compact("growing", messages, budget=BUDGET).result(timeout=120)

        manifest = stored_memory_of(memory).manifest
        budget, fold = Budget(BUDGET, messages, [], renderer, encoder.config.layout), manifest.fold
        expected = encoder.encode(
            budget.prefix.ids,
            budget.prefix.ids_after(messages[fold.start : fold.verbatim_from]),
            renderer.encode(fold.summary),
            continuation_ids=budget.continuation_ids(fold),
            max_soft_tokens=len(memory.soft_tokens),
        )
        np.testing.assert_allclose(memory.soft_tokens, expected.memory.rows, atol=1e-5)
        assert (manifest.parent, manifest.soft_tokens.built_from) == (version - 1 or None, "history")
        assert 0.1 < len(memory.soft_tokens) / (BUDGET - len(budget.prefix.ids)) <= SHARE
        assert 0.9 * BUDGET < manifest.context_tokens <= BUDGET
        assert manifest.tally.encoder_tokens == 0


def test_a_parent_carries_its_subagents_latest_rows_beside_its_own_in_every_version(stack):
    client = stack.client()
    helper = client.compact("helper", history(30, "Find the tide tables."), budget=BUDGET).result(timeout=120)

    for messages, subagents in [(history(40), ["helper"]), (history(70), None)]:
        memory = client.compact("parent", messages, budget=2 * BUDGET, subagents=subagents).result(timeout=120)

        num_carried = min(len(helper.soft_tokens), len(memory.soft_tokens) // 2)
        assert num_carried > 0
        assert np.array_equal(memory.soft_tokens[:num_carried], helper.soft_tokens[-num_carried:])
        assert memory.context_tokens <= 2 * BUDGET


def test_credentials_are_not_packed(stack):
    def rows_with(word):
        # Every step shows it, so that some of those lines are packed, whichever are chosen.
        messages = history(0)
        for step in range(40):
            messages += [calls(call(f"key{step}", f"env {step}")), result(f"key{step}", f"step {step} token {word}")]
        # The tail is not masked, and sways the choice of lines, so it must be the same for every word.
        for step in range(6):
            messages += [calls(call(f"ls{step}", f"ls {step}")), result(f"ls{step}", "nothing is here")]
        return stack.client().compact(word, messages, budget=BUDGET).result(timeout=120).soft_tokens

    rows = rows_with("ghp_" + "a1B2" * 9)

    assert len(rows)
    assert np.array_equal(rows, rows_with("ghp_" + "Z9y8" * 9))
    assert not np.array_equal(rows_with("a1B2"), rows_with("Z9y8"))


def test_an_older_workers_request_for_a_summary_is_answered_as_a_plain_prompt(stack):
    engine = TritonClient(stack.services)
    options = {"fingerprint": engine.describe().model.fingerprint, "max_new_tokens": 5}
    ids = {"PREFIX_IDS": [3, 4], "HISTORY_IDS": [5, 6], "PROMPT_IDS": [7]}

    summary, _ = engine.call(protocol.EngineRequest(protocol.Summarise(**options), ids), protocol.Generated)

    plain = protocol.EngineRequest(protocol.Generate(**options), {"PROMPT_IDS": [3, 4, 5, 6, 7]})
    assert summary == engine.call(plain, protocol.Generated)[0]
