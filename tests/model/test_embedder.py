import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from transformers import BertModel
from tritonclient.grpc import service_pb2_grpc

from remory.engine.client import EngineError, TritonClient
from remory.engine.protocol import embed_through
from remory.engine.sentence_model import SentenceModel
from remory.errors import ConfigError
from remory.local.plain_engine import _Servicer
from remory.settings import EmbedderSettings, ServiceSettings
from tests.support.embedders import write_embedder
from tests.support.tokenizers import tiny_tokenizer

TEXTS = ["The statement export fails on every invoice of this month.", "ok"]


def load(folder, **files):
    return SentenceModel(EmbedderSettings(embedder=str(write_embedder(folder, **files))))


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_the_models_own_pooling_and_length_limit_are_used_whatever_else_is_in_the_batch(tmp_path, pooling, pool):
    vectors = load(tmp_path, pooling=pooling, max_tokens=6)(TEXTS, "document").vectors

    model = BertModel.from_pretrained(tmp_path)
    for text, vector in zip(TEXTS, vectors, strict=True):
        expected = pool(model(torch.tensor([tiny_tokenizer().encode(text)[:6]])).last_hidden_state[0]).detach()
        assert np.allclose(vector, expected / expected.norm(), atol=1e-5)


def test_a_query_gets_the_models_prompt_and_another_recipe_another_fingerprint(tmp_path):
    plain, prompted = load(tmp_path / "a"), load(tmp_path / "b", prompts={"query": "Find: "})

    assert np.allclose(prompted(["ok"], "query").vectors, plain(["Find: ok"], "document").vectors)
    assert plain.fingerprint != prompted.fingerprint


def test_a_model_that_would_be_run_wrongly_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="its pooling, weightedmean, is not supported"):
        load(tmp_path, pooling={"pooling_mode_weightedmean_tokens": True})
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "2_Dense", "type": "models.Dense"}]))
    with pytest.raises(ConfigError, match="its Dense module is not supported"):
        SentenceModel(EmbedderSettings(embedder=str(tmp_path)))


def test_the_plain_engine_serves_the_embedder_and_tries_a_failed_load_again(tmp_path, monkeypatch):
    monkeypatch.setenv("REMORY_EMBEDDER", str(tmp_path))
    server = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(_Servicer(None), server)
    embed = embed_through(
        TritonClient(ServiceSettings(triton_url=f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")).infer
    )
    server.start()
    try:
        with pytest.raises(EngineError, match="REMORY_EMBEDDER: the model in"):
            embed(TEXTS, "query")
        expected = load(tmp_path)(TEXTS, "query")
        monkeypatch.setattr("remory.engine.embedder._LOAD_AGAIN_AFTER_S", 0)

        served = embed(TEXTS, "query")
    finally:
        server.stop(0)

    assert (served.fingerprint, served.vectors.tolist()) == (expected.fingerprint, expected.vectors.tolist())
