from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.nn import functional

from remory.model import attention
from remory.model.actor import Actor
from remory.model.loading import choose_device
from remory.model.tokens import Tokens
from tests.support.models import ARCHITECTURES

IDS = torch.randint(3, 1000, (400,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize(("queries", "keys"), [(2, 3), (37, 600), (600, 601)])
@pytest.mark.parametrize("kernel", [attention._on_cpu, attention._on_gpu])
def test_each_kernel_equals_attention_with_an_explicit_mask(kernel, queries, keys, dtype, tolerance):
    generator, device = (
        torch.Generator().manual_seed(0),
        choose_device("cpu" if kernel is attention._on_cpu else "auto"),
    )
    shapes = [(1, 6, queries, 16), (1, 2, keys, 16), (1, 2, keys, 16)]
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)

    actual = kernel(*(each.to(device) for each in inputs), 0.3)

    expected = functional.scaled_dot_product_attention(
        *(x.float() for x in inputs), visible, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 1, 1), (3, 200, 200), (1, 401, 600)])
def test_unfused_attention_and_its_gradients_equal_the_fused_ones(batch, queries, keys):
    generator = torch.Generator().manual_seed(0)
    shapes = [(batch, 6, queries, 16), (batch, 2, keys, 16), (batch, 2, keys, 16)]
    inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)

    actual = attention._unfused(*inputs, 0.3)

    expected = functional.scaled_dot_product_attention(*inputs, visible, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(each.square().sum(), inputs) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "layers"), [("qwen3", 6), ("gemma3", 3)])
def test_training_in_bfloat16_is_unfused_only_in_layers_that_see_the_whole_past(architecture, layers, monkeypatch):
    calls = []
    kernel = attention._unfused
    monkeypatch.setattr(attention, "_unfused", lambda *inputs: calls.append(1) or kernel(*inputs))
    monkeypatch.setattr(attention, "_has_bfloat16_without_amx", lambda: False)
    actor = Actor(ARCHITECTURES[architecture]().eval().bfloat16(), chunk_tokens=200)
    tokens = Tokens(IDS, ((3, torch.zeros(2, actor.width, requires_grad=True)),))

    with torch.no_grad():
        expected = actor.read_batch([tokens])
    assert not calls
    actual = actor.read_batch([tokens], torch.arange(len(IDS))[None])

    assert len(calls) == layers
    assert functional.cosine_similarity(actual.float(), expected.float(), dim=-1).min() > 0.98


@pytest.mark.parametrize(("most_scores", "unfused_layers"), [(2**26, 12), (1000, 0)])
def test_without_amx_reading_in_bfloat16_is_unfused_while_its_scores_are_few(most_scores, unfused_layers, monkeypatch):
    actor = Actor(ARCHITECTURES["qwen3"]().eval().bfloat16(), chunk_tokens=200)
    monkeypatch.setattr(attention, "_has_bfloat16_without_amx", lambda: False)
    expected, _ = read_in_two_chunks(actor, monkeypatch)
    calls = []
    kernel = attention._unfused
    monkeypatch.setattr(attention, "_unfused", lambda *inputs: calls.append(1) or kernel(*inputs))
    monkeypatch.setattr(attention, "_has_bfloat16_without_amx", lambda: True)
    monkeypatch.setattr(attention, "_MOST_SCORES_KEPT", most_scores)

    actual, _ = read_in_two_chunks(actor, monkeypatch)

    assert len(calls) == unfused_layers
    assert functional.cosine_similarity(actual.float(), expected.float(), dim=0) > 0.99


@pytest.mark.parametrize(("architecture", "layers"), [("qwen3", 6), ("qwen3_5", 1), ("gemma3", 3), ("bloom", 0)])
def test_only_plainly_causal_layers_skip_their_mask_and_the_result_is_that_of_the_stock_model(
    architecture, layers, monkeypatch
):
    model = ARCHITECTURES[architecture]().eval()
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([IDS])).logits[0, -1]

    actual, num_fused = read_in_two_chunks(Actor(model, chunk_tokens=200), monkeypatch)

    assert num_fused == layers
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def read_in_two_chunks(actor, monkeypatch):
    """The logits that follow, and how many layers read the second chunk without a mask."""
    calls = []
    kernel = attention._on_cpu
    monkeypatch.setattr(attention, "_on_cpu", lambda *inputs: calls.append(1) or kernel(*inputs))
    with torch.inference_mode():
        logits = actor.next_logits(Tokens(IDS), actor.start())
    return logits, len(calls)


@pytest.mark.parametrize(("architecture", "layers"), [("qwen3", 6), ("qwen3_5", 1), ("gemma3", 3)])
def test_layers_on_another_device_skip_their_mask_too(architecture, layers, monkeypatch):
    actor = Actor(ARCHITECTURES[architecture]().eval(), chunk_tokens=200)
    expected, _ = read_in_two_chunks(actor, monkeypatch)
    # Moving to "cpu:0" copies a tensor, as moving to a second GPU does. A device map installs this hook.
    for layer in actor.layers[1:]:
        add_hook_to_module(layer, AlignDevicesHook(execution_device="cpu:0"))

    actual, num_fused = read_in_two_chunks(actor, monkeypatch)

    assert num_fused == layers
    assert torch.equal(actual, expected)


def test_a_mask_that_the_model_changes_is_obeyed(monkeypatch):
    def hide_even_keys(_layer, inputs, options):
        mask = options["attention_mask"]
        if mask is not None:
            options["attention_mask"] = mask & (torch.arange(mask.shape[-1]) % 2 == 1)
        return inputs, options

    actor = Actor(ARCHITECTURES["qwen3"]().eval(), chunk_tokens=200)
    actor.layers[2].register_forward_pre_hook(hide_even_keys, with_kwargs=True)

    _, num_fused = read_in_two_chunks(actor, monkeypatch)

    assert num_fused == actor.num_layers - 1


def test_no_calls_thread_may_choose_cudnn_attention():
    torch.backends.cuda.enable_cudnn_sdp(True)

    # The engine loads in one thread, and answers each call in another.
    with ThreadPoolExecutor(1) as loader:
        loader.submit(Actor, ARCHITECTURES["bloom"]()).result()

    with ThreadPoolExecutor(1) as caller:
        assert not caller.submit(torch.backends.cuda.cudnn_sdp_enabled).result()
        assert caller.submit(torch.backends.cuda.flash_sdp_enabled).result()


def test_writing_past_the_spare_room_equals_the_stock_model_and_spares_the_state_that_it_forked():
    model = ARCHITECTURES["qwen3"]().eval()
    expected = model.generate(torch.tensor([IDS[:30]]), max_new_tokens=270, do_sample=False, eos_token_id=[])[0, 30:]
    actor = Actor(model)
    prefix = actor.start()
    actor.read(Tokens(IDS[:20]), prefix)
    before = [each.clone() for each in prefix.tensors()]

    assert actor.generate(Tokens(IDS[20:30]), 270, (), prefix.fork())[0] == expected.tolist()
    assert all(map(torch.equal, prefix.tensors(), before))
