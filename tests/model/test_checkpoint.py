import json

import pytest
import torch

from remory.engine.checkpoint_names import checkpoint_location
from remory.engine.loading import choose_actor, load_encoder
from remory.errors import ConfigError, ModelMismatchError
from remory.model import loading
from remory.model.actor import Actor
from remory.model.checkpoint import load_checkpoint
from remory.model.config import parse_config
from remory.model.encoder import Encoder
from remory.model.network import MemoryNetwork
from remory.settings import ModelSettings
from tests.support.models import ARCHITECTURES, raw_config, write_actor, write_checkpoint

QWEN = {
    "hidden_size": 5120,
    "target_hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "target_layer_ids": [5, 19, 33, 47, 61],
    "compression_ratio": 16,
    "max_depth": 8,
    "dflash2": {"block_size": 8, "conv_kernel_size": 2, "conv_group_size": 16},
}
GLM = QWEN | {"hidden_size": 4096, "target_hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 6}


@pytest.mark.parametrize(
    ("variant", "sizes", "tensors", "values"),
    [("Q2", QWEN, 117, 2_005_757_189), ("Q1", QWEN, 97, 1_940_016_389), ("G", GLM, 71, 1_241_576_961)],
)
def test_released_configs_have_the_released_sizes(variant, sizes, tensors, values):
    config = parse_config(raw_config(variant, **sizes))
    with torch.device("meta"):
        state = MemoryNetwork(config.network).state_dict()

    assert (config.variant, len(state), sum(tensor.numel() for tensor in state.values())) == (variant, tensors, values)
    assert config.network.rounded_rope == (variant != "G")


def test_the_glm_schema_wins_over_the_architecture_name():
    config = parse_config(raw_config("G", architecture="DFlash2SummaryResidualCompressor"))

    assert (config.variant, config.tap_kind, config.network.convolution) == ("G", "stream_mix", None)
    assert (config.block_tokens, config.memory_budget, config.layout.placeholder) == (1024, 4096, 154820)


@pytest.mark.parametrize("stored", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_any_float_type_loads(tmp_path, stored):
    network = load_checkpoint(str(write_checkpoint(tmp_path, dtype=stored)), dtype=torch.bfloat16).network

    assert {tensor.dtype for tensor in network.state_dict().values()} == {torch.bfloat16}


def test_a_flipped_bit_in_the_weights_is_refused(tmp_path):
    weights = write_checkpoint(tmp_path) / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-1] ^= 1
    weights.write_bytes(data)

    with pytest.raises(ConfigError, match="safetensors_sha256"):
        load_checkpoint(str(tmp_path))


def test_a_config_may_be_reformatted_but_not_changed(tmp_path):
    config = raw_config() | {"note": "naïve"}
    digest = load_checkpoint(str(write_checkpoint(tmp_path, config))).digest

    (tmp_path / "config.json").write_text(json.dumps(dict(reversed(config.items())), ensure_ascii=False), "utf-8-sig")
    assert load_checkpoint(str(tmp_path)).digest == digest
    (tmp_path / "config.json").write_text(json.dumps(config | {"note": "edited"}))
    with pytest.raises(ConfigError, match="config_sha256"):
        load_checkpoint(str(tmp_path))


@pytest.mark.parametrize("name", ["config.json", "manifest.json", "model.safetensors"])
def test_a_missing_file_is_named(tmp_path, name):
    (write_checkpoint(tmp_path) / name).unlink()

    with pytest.raises(ConfigError, match=f"has no {name}"):
        load_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop("norm.weight"), "norm.weight"),
        (lambda tensors: tensors.update(surplus=torch.ones(1)), "surplus"),
        (lambda tensors: tensors.update({"fc.weight": torch.ones(2, 2)}), "fc.weight"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_named(tmp_path, edit, named):
    with pytest.raises(ConfigError, match=named):
        load_checkpoint(str(write_checkpoint(tmp_path, edit=edit)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head_dim": "16"}, "head_size must be a positive integer"),
        ({"compression_ratio": 7}, "divide block_tokens"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"dflash2": {}}, "lacks the key 'block_size'"),
        ({"target_layer_ids": [-1]}, "taps must be layer numbers"),
    ],
)
def test_an_invalid_config_names_its_fault(change, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_config(raw_config(**change))


def test_a_hub_name_is_fetched_at_its_revision(tmp_path, monkeypatch):
    asked = []
    folder = write_checkpoint(tmp_path)
    monkeypatch.setattr(
        loading, "snapshot_download", lambda name, revision, **_: asked.append((name, revision)) or folder
    )

    assert load_checkpoint("example/memory", "abc123").digest == load_checkpoint(str(folder)).digest
    assert asked == [("example/memory", "abc123")]


def test_a_mistyped_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match="absent' is not a folder"):
        load_checkpoint(str(tmp_path / "absent"))


def foreign_vocabulary():
    config = raw_config()
    config["summary_contract"]["student_memory_after_ids"] = [248046]
    return config


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (raw_config(hidden_size=64, target_hidden_size=64), "width is 64 and the actor's is 32"),
        (raw_config(target_layer_ids=[0, 5]), "tap 5 needs 7 layers and the actor has 6"),
        (raw_config("G"), "hyper-connection"),
        (foreign_vocabulary(), "token 248046"),
    ],
)
def test_a_checkpoint_that_does_not_fit_the_actor_is_refused(tmp_path, config, cause):
    with pytest.raises(ModelMismatchError, match=cause):
        Encoder(Actor(ARCHITECTURES["qwen3"]()), load_checkpoint(str(write_checkpoint(tmp_path, config))))


def test_a_checkpoint_brings_its_own_actor_and_refuses_another_by_name():
    config = parse_config(raw_config())

    assert choose_actor(ModelSettings(), config) == ("example/tiny-actor", "a" * 40)
    assert choose_actor(ModelSettings(actor="example/copy", allow_other_actor=True), config) == ("example/copy", None)
    with pytest.raises(ModelMismatchError, match="trained for example/tiny-actor, not example/other"):
        choose_actor(ModelSettings(actor="example/other"), config)


def test_the_fingerprint_follows_content_and_not_location(tmp_path):
    def fingerprint(name, dtype="float32", checkpoint=None, **actor):
        folder = write_actor(tmp_path / name, **actor)
        settings = ModelSettings(actor=str(folder), dtype=dtype, device="cpu", checkpoint=checkpoint)
        model = load_encoder(settings)[1].model
        assert model.trained == bool(checkpoint)
        return model.fingerprint

    first = fingerprint("first")
    others = [
        fingerprint("weights", seed=1),
        fingerprint("template", template="plain"),
        fingerprint("dtype", dtype="bfloat16"),
        fingerprint("network", checkpoint=str(write_checkpoint(tmp_path / "checkpoint"))),
    ]

    assert fingerprint("moved") == first
    assert len({first, *others}) == 5


def test_the_default_actor_stays_at_the_starters_commit_unless_another_is_asked_for():
    starter = load_checkpoint(checkpoint_location("starter")).config

    assert choose_actor(ModelSettings(), None) == (starter.target_model, starter.target_revision)
    assert choose_actor(ModelSettings(actor_revision="main"), None) == (starter.target_model, "main")
    assert choose_actor(ModelSettings(actor="example/other"), None) == ("example/other", None)
