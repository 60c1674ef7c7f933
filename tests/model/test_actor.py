from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from remory.context.render import Renderer
from remory.errors import ConfigError, InvalidInputError
from remory.model.actor import Actor
from remory.model.checkpoint import load_checkpoint
from remory.model.encoder import Encoder
from remory.model.loading import choose_device, load_model
from remory.model.resume import embed_prompt
from remory.model.tokens import Tokens, to_array
from remory.model.untrained import untrained_checkpoint
from tests.support.models import ARCHITECTURES, WIDTH, raw_config, write_actor, write_checkpoint
from tests.support.tokenizers import tiny_tokenizer

IDS = torch.randint(3, 1000, (150,), generator=torch.Generator().manual_seed(0)).tolist()
TAPS = (2, 0, 4)


def rms(rows):
    return float(rows.square().mean().sqrt())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def actor(request, tmp_path_factory):
    folder = write_actor(tmp_path_factory.mktemp(request.param), request.param)
    return Actor(load_model(folder, dtype=torch.float32, device_map="cpu"), chunk_tokens=37)


def is_glm(actor):
    return actor.model.config.model_type == "glm5_next"


def read_taps(actor, ids, state, taps=TAPS):
    return torch.cat(list(actor.read_taps(Tokens(ids), state, taps, "stream_mix" if is_glm(actor) else "layer_output")))


def stream_mix(actor, layer, streams):
    """The published formula, written out."""
    config, weights = actor.model.config.text_config, actor.layers[layer].attn_hc
    flat = streams.flatten(1)
    flat = flat / (flat.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()
    count = config.hc_mult
    shares = (weights.scale[0] * (flat @ weights.fn.T)[:, :count] + weights.base[:count]).sigmoid() + config.hc_eps
    return (shares[..., None] * streams).sum(1)


def test_chunked_taps_equal_one_plain_pass(actor):
    states = actor.model(input_ids=torch.tensor([IDS]), output_hidden_states=True, use_cache=False).hidden_states
    if is_glm(actor):
        expected = [stream_mix(actor, tap, states[tap][0]) for tap in TAPS]
    else:
        # Mamba alone leaves the embeddings out of its hidden states.
        expected = [states[tap + (actor.model.config.model_type != "mamba")][0] for tap in TAPS]

    assert_close(read_taps(actor, IDS, actor.start()), torch.cat(expected, dim=-1))


def test_a_fork_of_a_fully_read_prefix_goes_on_as_one_pass_would(actor):
    prefix = actor.start()
    list(actor.read_final(Tokens(IDS[:50]), prefix))
    whole = read_taps(actor, IDS, actor.start())

    for _ in range(2):
        assert_close(read_taps(actor, IDS[50:], prefix.fork()), whole[50:])


def test_nothing_past_the_deepest_tap_runs(actor):
    ran = []
    deeper = [actor.layers[3], actor.model.get_output_embeddings()]
    hooks = [module.register_forward_pre_hook(lambda module, _: ran.append(module)) for module in deeper]

    read_taps(actor, IDS, actor.start(), taps=(0, 2))
    assert ran == []
    actor.next_logits(Tokens(IDS[:5]), actor.start())
    assert ran == deeper
    for hook in hooks:
        hook.remove()


def test_the_engine_and_for_transformers_resume_alike(actor):
    rows = torch.randn(50, WIDTH, generator=torch.Generator().manual_seed(1)) * rms(actor.sample_embeddings())
    prompt, inputs = Tokens(IDS, ((20, rows),)), embed_prompt(actor.model, IDS, 20, to_array(rows))
    logits = actor.next_logits(prompt, actor.start())

    assert_close(logits, actor.model(**inputs).logits[0, -1])
    assert not torch.equal(logits, actor.next_logits(Tokens(IDS), actor.start()))
    if actor.model.config.model_type == "gemma4":
        # The limit that docs/architecture.md states. When this stops raising, remove both.
        with pytest.raises(ValueError, match="You passed `inputs_embeds`"):
            actor.model.generate(**inputs, max_new_tokens=1)
        return
    written = actor.model.generate(**inputs, max_new_tokens=5, do_sample=False, eos_token_id=[])[0].tolist()
    assert actor.generate(prompt, 5, stop_ids=()) == (written, False)
    assert actor.generate(prompt, 5, stop_ids=(written[0],)) == ([], True)


def test_two_compactions_do_not_depend_on_the_chunk_size(actor, tmp_path):
    checkpoint = load_checkpoint(str(write_checkpoint(tmp_path, raw_config("G" if is_glm(actor) else "Q2"))))
    layout = replace(checkpoint.config.layout, placeholder=2)
    checkpoint = replace(
        checkpoint, config=replace(checkpoint.config, block_tokens=32, memory_budget=16, layout=layout)
    )

    def twice(chunk_tokens):
        encoder = Encoder(Actor(actor.model, chunk_tokens=chunk_tokens), checkpoint)
        first = encoder.encode(IDS[:9], IDS * 2, IDS[:7]).memory
        assert max(first.node_depths) == 2
        return encoder.encode(IDS[:9], IDS[:40], IDS[3:9], previous=first).memory.rows

    assert_close(twice(37), twice(4096))


def test_an_untrained_network_fits_any_actor(actor):
    checkpoint = untrained_checkpoint(actor, "tiny", Renderer(tiny_tokenizer()).derive_layout(), torch.device("cpu"))

    rows = Encoder(actor, checkpoint).encode(IDS[:9], IDS, IDS[:7]).memory.rows

    assert rows.shape == (checkpoint.config.node_rows, WIDTH)
    assert rms(rows) == pytest.approx(rms(actor.sample_embeddings()), rel=0.02)


def test_an_actor_spread_by_a_device_map_gives_the_same_taps(tmp_path):
    folder = write_actor(tmp_path)
    # Without GPUs, the disk is the second device; it takes the same dispatch hooks.
    on_disk = {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(6)}
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu") | on_disk
    plain, spread = (Actor(load_model(folder, dtype=torch.float32, device_map=each)) for each in ("cpu", device_map))

    assert spread.layers[1].mlp.up_proj.weight.is_meta
    assert torch.equal(read_taps(spread, IDS, spread.start()), read_taps(plain, IDS, plain.start()))


def test_an_actor_with_missing_weights_is_refused(tmp_path):
    weights = write_actor(tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(weights).items() if name != "model.norm.weight"}, weights)

    with pytest.raises(ConfigError, match=r"lacks 1 of its tensors, such as model\.norm\.weight"):
        load_model(tmp_path, dtype=torch.float32, device_map="cpu")


def test_a_prompt_that_fills_the_context_is_refused(tmp_path):
    actor = Actor(ARCHITECTURES["qwen3"](), context_limit=150)

    with pytest.raises(InvalidInputError, match="1 to 149 tokens"):
        actor.generate(Tokens(IDS), 1, ())


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_named(name):
    with pytest.raises(ConfigError, match=name):
        choose_device(name)
