from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from remory.engine import protocol
from remory.engine.client import EngineBusyError
from remory.engine.service import CallFailedError, Engine
from remory.errors import InvalidInputError, UnavailableError
from remory.local.programs import why_triton_cannot_run
from remory.model.arrays import to_array, to_tensor
from remory.model.source import SoftMemory
from remory.settings import ModelSettings
from remory.tensors import load_tensors, save_tensors

IDS = {"PREFIX_IDS": [5, 6, 7], "HISTORY_IDS": list(range(10, 400)), "SUMMARY_IDS": [8, 9]}


def encode(engine, ids=IDS, tensors=None, timeout_s=None, **call):
    call = protocol.Encode(**{"fingerprint": engine.describe().model.fingerprint} | call)
    _, result = engine.call(protocol.EngineRequest(call, ids, tensors or {}), protocol.Encoded, timeout_s)
    return result["soft_tokens"]


@pytest.mark.skipif(bool(why_triton_cannot_run()), reason=str(why_triton_cannot_run()))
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


def test_a_cancelled_call_stops_at_the_next_chunk_and_leaves_no_trace(tiny):
    engine = Engine(ModelSettings(**tiny, chunk_tokens=50))
    inputs = protocol.EngineRequest(protocol.Encode(fingerprint=engine.description.model.fingerprint), IDS).to_inputs()
    expected = engine.serve(inputs, lambda: False)["RESULT_TENSORS"]
    answers = iter([False, False, False, True])

    with pytest.raises(CallFailedError) as caught:
        engine.serve(inputs, lambda: next(answers))

    assert caught.value.code == "CANCELLED"
    assert np.array_equal(engine.serve(inputs, lambda: False)["RESULT_TENSORS"], expected)
