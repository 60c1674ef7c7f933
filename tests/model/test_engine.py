"""What the engine spares itself, and what it survives. Work is counted in positions, never in time."""

import gc
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from remory.engine import metrics, protocol
from remory.engine.loading import load_encoder
from remory.engine.service import CallFailedError, Engine
from remory.model.source import SoftMemory
from remory.model.tokens import Tokens, to_tensor
from remory.settings import ModelSettings
from remory.tensors import load_tensors
from tests.support.models import write_actor, write_checkpoint, write_packing_checkpoint

IDS = torch.randint(3, 1000, (2000,), generator=torch.Generator().manual_seed(0)).tolist()
SYSTEM, TASK, HISTORY, SUMMARY, REQUEST = IDS[:200], IDS[200:230], IDS[230:730], IDS[730:740], IDS[740:760]
EARLIER = protocol.EarlierMemory(tensor="rows", summary_ids=[7, 8], node_depths=[1])
ROWS = np.random.default_rng(0).normal(0, 0.1, (16, 32)).astype(np.float32)


class Counted:
    def __init__(self, folders, **settings):
        self.counts = Counter()
        usual = {"device": "cpu", "dtype": "float32", "chunk_tokens": 96}
        self.engine = Engine(ModelSettings(**folders | usual | settings), self._count)
        self.actor, self.layout = self.engine.encoder.actor, self.engine.encoder.config.layout
        self.chunks = []
        self.on_chunk = lambda size: None
        self.actor.model.get_input_embeddings().register_forward_pre_hook(self._see)

    def _see(self, _, ids):
        self.on_chunk(ids[0].numel())
        self.chunks.append(ids[0].numel())

    def _count(self, name, amount, **labels):
        self.counts[labels.get("kind", name)] += amount

    def call(self, kind, ids, tensors=None, is_cancelled=lambda: False, **fields):
        ids = {"PREFIX_IDS": SYSTEM + TASK, "HISTORY_IDS": HISTORY} | ids
        call = kind(fingerprint=self.engine.description.model.fingerprint, shared_length=len(SYSTEM), **fields)
        self.chunks.clear()
        return self.engine.serve(protocol.EngineRequest(call, ids, tensors or {}).to_inputs(), is_cancelled)

    def encode(self, ids=None, **fields):
        outputs = self.call(protocol.Encode, {"SUMMARY_IDS": SUMMARY} | (ids or {}), **fields)
        return load_tensors(outputs["RESULT_TENSORS"].tobytes())["soft_tokens"]

    def summarise(self, **fields):
        outputs = self.call(protocol.Summarise, {"PROMPT_IDS": REQUEST}, max_new_tokens=5, **fields)
        return protocol.Generated.model_validate_json(outputs["RESULT"].item()).token_ids

    def describe(self):
        return self.engine.serve(protocol.EngineRequest(protocol.Describe()).to_inputs(), lambda: False)

    @property
    def summary_pass(self):
        return len(self.layout.summary_before) + len(SUMMARY)


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5"])
def folders(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {"actor": str(write_actor(folder / "a", request.param)), "checkpoint": str(write_checkpoint(folder / "c"))}


def test_a_tenants_prefix_is_read_once_and_a_hit_gives_the_same_bits(folders):
    served, cold = Counted(folders), Counted(folders, engine_cache_bytes=0)
    other_task = {"PREFIX_IDS": SYSTEM + IDS[-10:]}

    for ids, tenant, prefix_read in [({}, "a", 230), ({}, "a", 0), (other_task, "a", 10), ({}, "b", 230)]:
        assert served.encode(ids, tenant=tenant).tobytes() == cold.encode(ids).tobytes()
        assert sum(served.chunks) == prefix_read + served.summary_pass + len(HISTORY)
    assert served.counts["cached"] == 230 + 200


def test_the_cache_stays_within_its_bound_and_drops_what_was_used_longest_ago(folders):
    probe = Counted(folders)
    probe.encode()
    served = Counted(folders, engine_cache_bytes=2 * probe.engine.cache.num_bytes)

    for tenant, is_hit in [("a", False), ("b", False), ("a", True), ("c", False), ("a", True), ("b", False)]:
        served.encode(tenant=tenant)
        assert (sum(served.chunks) == served.summary_pass + len(HISTORY)) == is_hit
        assert served.engine.cache.num_bytes <= 2 * probe.engine.cache.num_bytes


@pytest.mark.parametrize("later", [{}, {"previous": EARLIER, "tensors": {"rows": ROWS}}], ids=["first", "later"])
def test_one_pass_gives_the_summary_and_the_memory_that_two_would(folders, later):
    served = Counted(folders)
    earlier = SoftMemory([7, 8], to_tensor(ROWS), [1]).in_envelopes(served.layout) if later else Tokens([])
    expected, _ = served.actor.generate(Tokens(SYSTEM + TASK) + earlier + Tokens(HISTORY + REQUEST), 5, [2])
    alone = served.encode(**later)

    assert served.summarise(**later) == expected
    assert served.encode(**later).tobytes() == alone.tobytes()
    assert served.chunks == [served.summary_pass]


@pytest.mark.parametrize(
    "change",
    [
        {"tenant": "other"},
        {"ids": {"HISTORY_IDS": [*HISTORY[:-1], 5]}},
        {"ids": {"PREFIX_IDS": SYSTEM}},
        {"tensors": {"rows": ROWS * 2}},
        {"previous": EARLIER.model_copy(update={"summary_ids": [7, 9]})},
        {"branches": [EARLIER]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_kept_features_serve_no_other_source_or_tenant(folders, change):
    served, later = Counted(folders), {"previous": EARLIER, "tensors": {"rows": ROWS}}
    expected = served.encode(**later | change)
    served.summarise(**later)

    assert served.encode(**later | change).tobytes() == expected.tobytes()
    assert sum(served.chunks) > len(HISTORY)


def test_calls_that_take_turns_give_the_bits_that_each_gives_alone(folders):
    served = Counted(folders)
    histories = [{"HISTORY_IDS": IDS[:length]} for length in (2000, 900, 400, 150, 30)]
    expected = [served.encode(each).tobytes() for each in histories]

    with ThreadPoolExecutor(5) as pool:
        assert [rows.tobytes() for rows in pool.map(served.encode, histories)] == expected


def test_a_cancelled_call_stops_at_the_next_chunk_and_leaves_no_trace(folders):
    served = Counted(folders)

    with pytest.raises(CallFailedError) as caught:
        served.encode(is_cancelled=lambda: len(served.chunks) == 2)

    assert (caught.value.code, len(served.chunks)) == ("CANCELLED", 2)
    assert served.encode().tobytes() == Counted(folders).encode().tobytes()


def allocate_too_much():
    torch.empty(2**50)


def raise_as_a_gpu_does():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.fixture
def frozen_heap():
    """The engine collects garbage when it runs out of memory. This spares it a walk over every imported module."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("frozen_heap")
@pytest.mark.parametrize("run_out", [allocate_too_much, raise_as_a_gpu_does])
def test_running_out_of_memory_shrinks_one_call_or_fails_it_alone(folders, run_out):
    served = Counted(folders)
    expected = served.encode()

    served.on_chunk = lambda size: size > 12 and run_out()
    np.testing.assert_allclose(served.encode(), expected, atol=1e-4, rtol=0)
    served.on_chunk = lambda size: run_out()
    with pytest.raises(CallFailedError, match="ran out of memory; lower REMORY_CONTEXT_LIMIT") as caught:
        served.encode()
    served.on_chunk = lambda size: None

    assert (caught.value.code, served.counts[metrics.OUT_OF_MEMORY]) == ("INTERNAL", 3)
    assert served.encode().tobytes() == expected.tobytes()
    assert max(served.chunks) == 96


def test_the_probe_answers_during_a_chunk_until_that_has_stalled(folders):
    served, inside, release = Counted(folders, stall_timeout_s=3600), threading.Event(), threading.Event()
    served.on_chunk = lambda size: inside.set() or release.wait()

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(served.encode)
        try:
            assert inside.wait(60)
            assert served.describe()
            served.engine._stall_timeout_s = 0.01
            time.sleep(0.02)
            with pytest.raises(CallFailedError, match="REMORY_STALL_TIMEOUT_S"):
                served.describe()
        finally:
            release.set()

    assert len(call.result()) == 64
    assert served.describe()


def test_a_broken_device_fails_the_probe_so_that_the_server_is_restarted(folders):
    served = Counted(folders)

    def break_device(size):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    served.on_chunk = break_device
    for call in (served.encode, served.describe):
        with pytest.raises(CallFailedError, match="must be restarted") as caught:
            call()
        assert caught.value.code == "UNAVAILABLE"


@pytest.mark.parametrize("packs", [False, True])
def test_a_cpu_with_bfloat16_computes_in_it_and_stores_what_any_other_cpu_does(folders, monkeypatch, tmp_path, packs):
    if packs:
        folders = {"checkpoint": str(write_packing_checkpoint(tmp_path / "c", folders["actor"], 0.3))}

    def on_a_cpu(has_it, dtype="auto"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_it})
        return Counted(folders, dtype=dtype)

    fast, plain = on_a_cpu(True), on_a_cpu(False)
    later = {} if packs else {"previous": EARLIER, "tensors": {"rows": ROWS}}
    rows, expected = (each.encode(max_soft_tokens=64, **later) for each in (fast, plain))

    assert [each.actor.dtype for each in (fast, plain)] == [torch.bfloat16, torch.float32]
    assert on_a_cpu(True, "float32").actor.dtype == torch.float32
    assert fast.engine.description == plain.engine.description
    assert (rows.dtype, rows.shape) == (np.float32, expected.shape)
    assert np.median(np.abs(rows - expected)) < 0.05 * expected.std()


def test_the_thread_that_loads_the_models_has_ended_and_its_openmp_team_with_it(folders, monkeypatch):
    loaders = []

    def load(settings, **options):
        loaders.append(threading.current_thread())
        return load_encoder(settings, **options)

    monkeypatch.setattr("remory.engine.service.load_encoder", load)
    Counted(folders)

    assert [thread.is_alive() for thread in loaders] == [False]


@pytest.mark.parametrize(("settings", "largest"), [({}, 2), ({"blocks_per_batch": 3}, 3)])
def test_a_cpu_batches_two_blocks_unless_told_otherwise(folders, settings, largest):
    counted, batches = Counted(folders, **settings), []
    counted.engine.encoder.network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))

    counted.encode()

    assert max(batches) == largest
