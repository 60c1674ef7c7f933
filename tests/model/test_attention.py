import pytest
import torch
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


@pytest.mark.parametrize(("architecture", "layers"), [("qwen3", 6), ("qwen3_5", 1), ("gemma3", 3), ("bloom", 0)])
def test_only_plainly_causal_layers_skip_their_mask_and_the_result_is_that_of_the_stock_model(
    architecture, layers, monkeypatch
):
    model, calls, kernel = ARCHITECTURES[architecture]().eval(), [], attention._on_cpu
    monkeypatch.setattr(attention, "_on_cpu", lambda *inputs: calls.append(1) or kernel(*inputs))
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([IDS])).logits[0, -1]
        actor = Actor(model, chunk_tokens=200)
        actual = actor.next_logits(Tokens(IDS), actor.start())

    assert len(calls) == layers
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_writing_past_the_spare_room_equals_the_stock_model_and_spares_the_state_that_it_forked():
    model = ARCHITECTURES["qwen3"]().eval()
    expected = model.generate(torch.tensor([IDS[:30]]), max_new_tokens=270, do_sample=False, eos_token_id=[])[0, 30:]
    actor = Actor(model)
    prefix = actor.start()
    actor.read(Tokens(IDS[:20]), prefix)
    before = [each.clone() for each in prefix.tensors()]

    assert actor.generate(Tokens(IDS[20:30]), 270, (), prefix.fork())[0] == expected.tolist()
    assert all(map(torch.equal, prefix.tensors(), before))
