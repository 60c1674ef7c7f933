from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from remory.errors import BudgetError, InvalidInputError
from remory.model.actor import Actor
from remory.model.checkpoint import load_checkpoint
from remory.model.encoder import Encoder
from remory.model.hierarchy import plan_hierarchy
from tests.support.models import ARCHITECTURES, write_checkpoint

BLOCK, NODE = 128, 16
IDS = torch.randint(3, 1000, (1200,), generator=torch.Generator().manual_seed(0)).tolist()
PREFIX, SUMMARY = IDS[:20], IDS[20:30]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    checkpoint = load_checkpoint(str(write_checkpoint(tmp_path_factory.mktemp("checkpoint"))))
    model = ARCHITECTURES["qwen3"]()
    return lambda **options: Encoder(Actor(model, **options), checkpoint, blocks_per_batch=4)


def test_the_actor_reads_each_token_once_and_blocks_are_batched(make):
    encoder, chunks, batches = make(chunk_tokens=200), [], []
    with (
        encoder.actor.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: chunks.append(ids[0].numel())
        ),
        encoder.network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0]))),
    ):
        encoder.encode(PREFIX, IDS, SUMMARY)

    assert sum(chunks) == len(PREFIX) + len(encoder.config.layout.summary_before) + len(SUMMARY) + len(IDS)
    assert max(chunks) == 200
    assert batches == [4, 4, 2]


def test_a_history_past_the_context_is_read_in_windows_after_the_prefix(make):
    encoding = make(context_limit=len(PREFIX) + 3 * BLOCK + 50).encode(PREFIX, IDS, SUMMARY)

    windows = [make().encode(PREFIX, IDS[at : at + 3 * BLOCK], SUMMARY) for at in range(0, len(IDS), 3 * BLOCK)]
    assert (encoding.num_windows, encoding.prefix_tokens_skipped) == (4, 0)
    torch.testing.assert_close(
        encoding.memory.rows, torch.cat([each.memory.rows for each in windows]), atol=1e-4, rtol=0
    )


def test_a_history_that_just_fits_is_one_window(make):
    encoding = make(context_limit=len(PREFIX) + len(IDS)).encode(PREFIX, IDS, SUMMARY)

    assert encoding.num_windows == 1
    assert torch.equal(encoding.memory.rows, make().encode(PREFIX, IDS, SUMMARY).memory.rows)


def test_a_prefix_that_leaves_no_room_for_a_block_loses_its_middle(make):
    encoding = make(context_limit=BLOCK + 40).encode(IDS[:300], IDS[:BLOCK], SUMMARY)

    assert encoding.prefix_tokens_skipped == 260
    assert torch.equal(encoding.memory.rows, make().encode(IDS[:20] + IDS[280:300], IDS[:BLOCK], SUMMARY).memory.rows)


@pytest.mark.parametrize(("room", "depths", "short"), [(3 * NODE, (2, 1, 1), False), (2 * NODE + 5, (2, 2), True)])
def test_a_small_budget_is_met_and_short_runs_are_reported(make, room, depths, short):
    encoding = make().encode(PREFIX, IDS, SUMMARY, max_soft_tokens=room)

    assert (encoding.memory.node_depths, encoding.merged_short_runs) == (depths, short)
    assert len(encoding.memory.rows) == NODE * len(depths)


def test_a_budget_below_one_node_is_refused(make):
    with pytest.raises(BudgetError):
        make().encode(PREFIX, IDS, SUMMARY, max_soft_tokens=NODE - 1)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=60), st.integers(2, 8), st.integers(1, 12))
def test_short_runs_always_reach_the_budget_and_keep_every_leaf_in_order(depths, ratio, max_nodes):
    hierarchy = plan_hierarchy(depths, ratio=ratio, max_nodes=max_nodes, allow_short_runs=True)

    def leaves(node):
        return [node] if node < len(depths) else [n for c in hierarchy.parents[node - len(depths)] for n in leaves(c)]

    assert len(hierarchy.frontier) <= max_nodes
    assert [leaf for node in hierarchy.frontier for leaf in leaves(node)] == list(range(len(depths)))
    assert all(2 <= len(children) <= ratio for children in hierarchy.parents)
    if not hierarchy.merged_short_runs:
        assert hierarchy == plan_hierarchy(depths, ratio=ratio, max_nodes=max_nodes)


def test_bad_input_names_its_cause(make):
    encoder = make()
    memory = encoder.encode(PREFIX, IDS[:10], SUMMARY).memory
    distinct = [replace(memory, summary_ids=[token]) for token in range(17)]
    cases = {
        "the prefix is empty": {"prefix_ids": []},
        "the summary is empty": {"summary_ids": []},
        "the history is empty": {"history_ids": []},
        "the history has a token id outside": {"history_ids": [1024]},
        "the prefix has a token id outside": {"prefix_ids": [-1]},
        "must be read at once": {"summary_ids": [5] * 5000},
        "must have the shape": {"previous": replace(memory, rows=memory.rows[:, :8])},
        "NaN": {"previous": replace(memory, rows=memory.rows * torch.nan)},
        "one positive depth": {"previous": replace(memory, node_depths=(1, 1))},
        "given twice": {"branches": [memory, memory]},
        "at most 16": {"branches": distinct},
    }

    for cause, change in cases.items():
        with pytest.raises(InvalidInputError, match=cause):
            encoder.encode(**{"prefix_ids": PREFIX, "history_ids": IDS[:10], "summary_ids": SUMMARY} | change)
    assert encoder.encode(PREFIX, [], SUMMARY, branches=distinct[:16]).memory.node_depths[0] == 2
