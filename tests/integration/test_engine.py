import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import ml_dtypes
import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException

from remory.cancellation import CallStoppedError, stopped_by
from remory.engine import metrics, protocol
from remory.engine.client import EngineBusyError, EngineError, TritonClient
from remory.errors import InvalidInputError, UnavailableError
from remory.local.programs import why_triton_cannot_run
from remory.model.source import SoftMemory
from remory.model.tokens import to_array, to_tensor
from remory.settings import ServiceSettings
from remory.tensors import load_tensors, save_tensors
from tests.support.metrics import engine_metrics
from tests.support.stack import Stack, wait_until

IDS = {"PREFIX_IDS": [5, 6, 7], "HISTORY_IDS": list(range(10, 400)), "SUMMARY_IDS": [8, 9]}
needs_triton = pytest.mark.skipif(bool(why_triton_cannot_run()), reason=str(why_triton_cannot_run()))


def encode(engine, ids=IDS, tensors=None, timeout_s=None, **call):
    call = protocol.Encode(**{"fingerprint": engine.describe().model.fingerprint} | call)
    _, result = engine.call(protocol.EngineRequest(call, ids, tensors or {}), protocol.Encoded, timeout_s)
    return result["soft_tokens"]


@needs_triton
def test_the_real_triton_serves_and_counts_the_calls(stack, engine):
    server = triton.InferenceServerClient(stack.connection["triton_url"])

    def count():
        return server.get_inference_statistics(protocol.MODEL_NAME).model_stats[0].inference_count

    before = count()
    engine.describe()
    assert (server.get_server_metadata().name, count()) == ("triton", before + 1)


def test_every_bfloat16_value_survives_the_format():
    bits = np.arange(2**16, dtype=np.uint16).reshape(256, 256)

    loaded = load_tensors(save_tensors({"x": to_array(to_tensor(bits.view(ml_dtypes.bfloat16)))}))["x"]

    assert loaded.dtype == ml_dtypes.bfloat16
    assert np.array_equal(loaded.view(np.uint16), bits)


def test_bfloat16_crosses_triton_bit_for_bit_both_ways(engine, encoder):
    generator = torch.Generator().manual_seed(0)
    memories = [SoftMemory([20 + n], torch.randn(32, 32, generator=generator).bfloat16(), [2, 1]) for n in range(3)]
    earlier = [
        protocol.EarlierMemory(tensor=str(n), summary_ids=each.summary_ids, node_depths=each.node_depths)
        for n, each in enumerate(memories)
    ]
    tensors = {str(n): to_array(each.rows) for n, each in enumerate(memories)}

    rows = encode(engine, tensors=tensors, previous=earlier[0], branches=earlier[1:])

    expected = encoder.encode(*IDS.values(), previous=memories[0], branches=memories[1:]).memory.rows
    assert rows.dtype == ml_dtypes.bfloat16
    assert rows.tobytes() == to_array(expected).tobytes()


def test_bad_requests_fail_alone(engine):
    expected = encode(engine).tobytes()
    absent = protocol.EarlierMemory(tensor="absent", summary_ids=[5], node_depths=[1])
    bad = [
        ({"ids": IDS | {"HISTORY_IDS": [10**6]}}, InvalidInputError, "token id outside"),
        ({"ids": IDS | {"SUMMARY_IDS": []}}, InvalidInputError, "summary is empty"),
        ({"previous": absent}, InvalidInputError, "lacks 'absent'"),
        ({"fingerprint": "stale"}, UnavailableError, "fingerprint of another model"),
    ]

    with ThreadPoolExecutor(8) as pool:
        pairs = [(pool.submit(encode, engine), pool.submit(encode, engine, **change)) for change, _, _ in bad]

    for (good, failed), (_, error, cause) in zip(pairs, bad, strict=True):
        assert good.result().tobytes() == expected
        with pytest.raises(error, match=cause):
            failed.result()


@pytest.mark.parametrize("call", [b"not json", b'{"operation": "dance"}', b'{"operation": "encode"}', b"\xff"])
def test_a_malformed_call_is_an_invalid_argument(stack, call):
    tensor = triton.InferInput("CALL", [1], "BYTES").set_data_from_numpy(np.array([call], dtype=object))

    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*CALL is invalid"):
        triton.InferenceServerClient(stack.connection["triton_url"]).infer(protocol.MODEL_NAME, [tensor])


def test_a_call_past_its_deadline_is_a_passing_fault_and_the_server_goes_on(engine):
    with pytest.raises(EngineBusyError):
        encode(engine, IDS | {"HISTORY_IDS": [10] * 200_000}, timeout_s=0.01)

    assert len(encode(engine)) == 64


def test_a_long_call_holds_up_neither_a_short_one_nor_the_probe(engine):
    stop = threading.Event()

    def long_call():
        with stopped_by(stop):
            encode(engine, IDS | {"HISTORY_IDS": [10] * 3_000_000})

    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(long_call)
        time.sleep(1)
        try:
            assert len(encode(engine)) == 64
            assert engine.describe().model.width == 32
            assert not long.done()
        finally:
            stop.set()
        with pytest.raises(CallStoppedError):
            long.result()


@needs_triton
def test_triton_exports_the_engines_metrics_and_a_given_up_call_leaves_the_device(stack, engine):
    before = engine_metrics(stack)

    with pytest.raises(EngineBusyError):
        encode(engine, IDS | {"HISTORY_IDS": [10] * 3_000_000}, timeout_s=1)

    wait_until(lambda: engine_metrics(stack)[metrics.IN_FLIGHT] == 0)
    after = engine_metrics(stack)
    assert after.keys() == metrics.SERIES.keys()
    assert after[metrics.CALLS] == before[metrics.CALLS] + 1
    assert after[metrics.BUSY_SECONDS] > before[metrics.BUSY_SECONDS]
    assert before[metrics.TOKENS] < after[metrics.TOKENS] < before[metrics.TOKENS] + 3_000_000


@needs_triton
def test_triton_finishes_its_calls_when_it_is_told_to_stop(tmp_path, tiny):
    stack = Stack(tmp_path / "home", **tiny)
    with stack.stopped_afterwards(), ThreadPoolExecutor(1) as pool:
        server = psutil.Process(stack.json("up")["services"]["triton"]["pid"])
        call = pool.submit(encode, TritonClient(stack.services), IDS | {"HISTORY_IDS": [10] * 6000})
        wait_until(lambda: engine_metrics(stack)[metrics.CALLS])

        server.terminate()

        assert len(call.result()) == 192


def test_jobs_spread_over_the_replicas_behind_one_name_and_each_stays_on_its_own():
    class Replica(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelInfer(self, request, context):
            context.abort(grpc.StatusCode.INTERNAL, f"replica {id(self)}")

    def answered_by(client):
        with pytest.raises(EngineError) as caught:
            client.describe()
        return str(caught.value)

    servers = [grpc.server(ThreadPoolExecutor(1)) for _ in range(2)]
    addresses = ",".join(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" for server in servers)
    for server in servers:
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Replica(), server)
        server.start()
    engine, jobs = TritonClient(ServiceSettings(triton_url=f"ipv4:{addresses}")), []
    for _ in range(40):
        with engine.one_replica() as replica:
            jobs.append({answered_by(replica) for _ in range(3)})
    for server in servers:
        server.stop(0)

    assert {len(each) for each in jobs} == {1}
    assert len(set().union(*jobs)) == 2


def test_the_server_outlives_a_crowd_of_calls_of_which_some_are_given_up(stack, engine):
    ids, call = IDS | {"HISTORY_IDS": [10]}, protocol.Encode(fingerprint=engine.describe().model.fingerprint)
    expected = encode(engine, ids).tobytes()

    def one_call(number):
        with engine.one_replica() as replica, suppress(EngineBusyError):
            request = protocol.EngineRequest(call, ids)
            return replica.call(request, protocol.Encoded, 0.02 if number % 3 == 0 else None)[1][
                "soft_tokens"
            ].tobytes()

    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(one_call, range(400))) - {None} == {expected}
