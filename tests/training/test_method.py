"""The training maths, each against a plain computation."""

from itertools import chain
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from remory.engine.loading import load_encoder
from remory.model.actor import Actor
from remory.model.config import PickerConfig
from remory.model.picker import Picker
from remory.model.source import SoftMemory
from remory.model.tokens import Tokens
from remory.settings import ModelSettings
from remory.summary.extractive import summarise_extractively
from remory.training.conversations import read_conversations
from remory.training.example_builder import ExampleBuilder
from remory.training.losses import POSITIONS_AT_ONCE, position_weights, reverse_kl
from remory.training.stage import in_passes, learning_rate, plan_updates
from remory.training.student import PrefixCache, read_targets, read_together
from remory.training.teacher import read_as_teacher
from tests.support.corpus import LENGTHS
from tests.support.models import ARCHITECTURES, WIDTH


@pytest.fixture(scope="module")
def served(trained, corpus):
    encoder, _, renderer = load_encoder(ModelSettings(checkpoint=str(trained), device="cpu"))
    builder = ExampleBuilder(
        renderer=renderer, config=encoder.config, context_limit=4096, lengths=LENGTHS, summarise=summarise_extractively
    )
    examples = builder.compactions(read_conversations([corpus])[0], spacing=100)
    return encoder, examples, PrefixCache(encoder.actor).state_of(examples[0])


def test_the_teachers_shared_pass_equals_a_pass_for_each_example(served):
    encoder, examples, prefix = served
    # As with a template that writes a past turn otherwise than it opens a new one.
    forked = [*examples, SimpleNamespace(**vars(examples[0]) | {"teacher_ids": [*examples[0].teacher_ids, 5, 6]})]

    tensors = read_as_teacher(encoder.actor, prefix, forked, taps=[1])

    for number, each in enumerate(forked):
        ids = torch.tensor([each.prefix_ids + each.teacher_ids + each.target_ids])
        expected = encoder.actor.model(ids).logits[0, -len(each.target_ids) - 1 : -1]
        torch.testing.assert_close(encoder.actor.logits_of(tensors[f"final.{number}"]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("nodes", [8, 1], ids=["leaves", "merged"])
def test_training_makes_the_rows_that_the_service_does_and_resumes_alike(served, nodes):
    encoder, (*_, example), prefix = served
    room, summary_states = nodes * encoder.config.node_rows, encoder.summary_states(prefix.fork(), example.summary_ids)
    taps = read_as_teacher(encoder.actor, prefix, [example], encoder.config.network.taps)["taps.0"]

    features = encoder.features_of(Tokens(example.history_ids), taps)
    rows = encoder.encode_features(features, summary_states, prefix, room)

    memory = encoder.encode(example.prefix_ids, example.history_ids, example.summary_ids, max_soft_tokens=room).memory
    torch.testing.assert_close(rows, memory.rows, atol=1e-4, rtol=0)
    envelopes = SoftMemory(example.summary_ids, rows, ()).in_envelopes(encoder.config.layout)
    prompt = Tokens(example.prefix_ids) + envelopes + Tokens(example.continuation_ids)
    torch.testing.assert_close(
        encoder.actor.logits_of(read_together(encoder.actor, PrefixCache(encoder.actor), [envelopes], [example]))[0],
        encoder.actor.next_logits(prompt, encoder.actor.start()),
        atol=1e-4,
        rtol=0,
    )


def test_the_sliced_loss_and_its_gradient_are_the_whole_vocabularys_reverse_kl(served):
    actor, generator = served[0].actor, torch.Generator().manual_seed(0)
    student, teacher = torch.randn(2, 2 * POSITIONS_AT_ONCE + 5, WIDTH, generator=generator)
    student.requires_grad_()
    p, q = (torch.distributions.Categorical(logits=actor.model.lm_head(each)) for each in (student, teacher))
    expected, kept = torch.distributions.kl_divergence(p, q), []

    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape[-1:]) or each, lambda each: each):
        losses = reverse_kl(actor, student, teacher)

    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), student)[0] for each in (losses, expected)))
    assert (actor.vocabulary_size,) not in kept


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_after_a_cache_and_across_chunks_are_those_of_one_pass(architecture):
    torch.manual_seed(0)
    model, rows = ARCHITECTURES[architecture](), torch.randn(4, WIDTH, requires_grad=True)
    prefix, memory = Tokens(list(range(3, 12))), Tokens([2] * 4, ((0, rows),))
    context = memory + Tokens(list(range(20, 30)))
    chunked, whole = Actor(model, chunk_tokens=8), Actor(model)
    state = chunked.start()
    list(chunked.read_final(prefix, state))

    final = read_targets(chunked, state, context, [5, 6, 7])

    (expected,) = whole.read_final(prefix + context + Tokens([5, 6]), whole.start())
    gradients = (torch.autograd.grad(each[-3:, 0].sum(), rows)[0] for each in (final, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_batch_gives_the_states_and_gradients_of_its_examples_alone(architecture):
    torch.manual_seed(0)
    actor, rows = Actor(ARCHITECTURES[architecture]()), torch.randn(7, WIDTH, requires_grad=True)
    memories = [Tokens([9, 2, 2, 2], ((1, rows[:3]),)), Tokens([2] * 4, ((0, rows[3:]),))]
    examples = [
        SimpleNamespace(prefix_ids=[3] * n, shared_length=0, continuation_ids=[20, 21], target_ids=[5, 6, 7][:m])
        for n, m in ((4, 3), (11, 2))
    ]

    together = read_together(actor, PrefixCache(actor), memories, examples)

    pairs = zip(memories, examples, strict=True)
    alone = torch.cat([read_together(actor, PrefixCache(actor), [memory], [each]) for memory, each in pairs])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-3)
    gradients = (torch.autograd.grad(each[:, 0].sum(), rows)[0] for each in (together, alone))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_text_after_skipped_positions_still_sees_what_came_before():
    actor, rows = Actor(ARCHITECTURES["qwen3"]()), torch.randn(2, WIDTH, requires_grad=True)

    final = actor.read_batch([Tokens([2, 2, 5, 6], ((0, rows),))], torch.tensor([[0, 1, 300, 301]]))

    assert torch.autograd.grad(final[0, -1, 0], rows)[0].abs().sum() > 0
    assert not torch.allclose(final, actor.read_batch([Tokens([2, 2, 5, 6], ((0, rows),))]))


def test_logits_include_a_models_own_cap():
    config = ARCHITECTURES["gemma3"]().config
    config.final_logit_softcapping = 0.5
    actor, ids = Actor(hf.Gemma3ForCausalLM(config)), list(range(3, 20))

    (final,) = actor.read_final(Tokens(ids), actor.start())

    torch.testing.assert_close(actor.logits_of(final), actor.model(torch.tensor([ids])).logits[0])


def test_a_slot_that_adds_nothing_is_its_picked_token_and_spare_slots_come_first(served):
    network = served[0].network
    features = torch.randn(100, network.fc.in_features + WIDTH, generator=torch.Generator().manual_seed(0))
    long, short = network.project(features), network.project(features[:5])

    (_, picked), (_, padded) = network.picker(long, 32, 256), network.picker(short, 32, 256)

    places = torch.cdist(picked, features[:, -WIDTH:]).argmin(dim=1).tolist()
    assert (len(places), places) == (32, sorted(set(places)))
    assert torch.equal(picked, features[places, -WIDTH:])
    assert torch.equal(padded, torch.cat([network.picker.filler.expand(27, -1), features[:5, -WIDTH:]]))


def test_a_history_just_past_a_block_leaves_no_slot_to_filler(served, monkeypatch):
    encoder, lengths = served[0], []
    pick = encoder.network.picker.pick
    monkeypatch.setattr(
        encoder.network.picker, "pick", lambda rows, *more: lengths.append(len(rows)) or pick(rows, *more)
    )

    encoder.encode([3, 4], [5] * (encoder.config.block_tokens + 1), [6])

    assert lengths == [encoder.config.block_tokens, encoder.config.node_rows]


def picks_of(scores, count, allocated_rows=256, **options):
    picker = Picker(PickerConfig(**{"hidden_size": 4, "kernel_size": 1, "recent_rows": 0} | options), 4, 4)
    picker.scores = lambda *_: scores
    return picker.pick(torch.zeros(len(scores), 4), count, allocated_rows).tolist()


def test_picks_are_the_best_unbroken_spans():
    scores = torch.full((256,), -9.0)
    scores[40:56], scores[100:116], scores[200] = 9, 1, 20
    scores[45] = -9

    assert picks_of(scores, 32, span=16, whole_spans=True) == [*range(40, 56), *range(100, 116)]
    assert picks_of(scores, 20, span=16, whole_spans=True) == [*range(40, 56), *range(100, 104)]


@given(st.lists(st.floats(width=32), min_size=1, max_size=60), st.integers(1, 40), st.integers(1, 40))
def test_spans_fill_every_slot_with_a_row_of_its_own(scores, count, span):
    picks = picks_of(torch.tensor(scores), count, span=span, whole_spans=True)

    assert picks == sorted(set(picks))
    assert len(picks) == min(count, len(scores))


def test_without_whole_spans_rows_go_by_the_mean_around_them_and_a_short_block_keeps_its_end():
    scores = torch.full((256,), -9.0)
    scores[40:72], scores[200] = 9, 20

    assert picks_of(scores, 32, span=15, recent_rows=32) == list(range(40, 72))
    assert picks_of(scores, 32, 300, span=15, recent_rows=32) == list(range(224, 256))


def test_position_weights_are_the_papers():
    weights = position_weights(193)

    assert float(weights.mean()) == pytest.approx(1)
    assert float(weights[0] / weights[192]) == pytest.approx(2 / 1.5)


def lesson(length):
    ids = {"prefix_ids": [0] * length, "summary_ids": [], "continuation_ids": [], "target_ids": [0] * 10}
    return SimpleNamespace(example=SimpleNamespace(**ids, max_soft_tokens=0), length=length)


def test_each_epoch_has_every_lesson_once_in_updates_of_its_own():
    updates = plan_updates([lesson(n) for n in range(42)], min_examples=4, min_targets=50, epochs=2, seed=0)

    lengths = [[each.length for each in update] for update in updates]
    assert [len(each) for each in lengths] == ([5] * 7 + [7]) * 2
    assert sorted(chain(*lengths[:8])) == sorted(chain(*lengths[8:])) == list(range(42))
    assert sorted(lengths[:8]) != sorted(lengths[8:])


def test_a_pass_holds_lessons_of_like_length_within_its_tokens_or_one_alone():
    lessons = [lesson(n) for n in (500, 10, 40, 20, 35, 10)]

    passes = in_passes(lambda group: [each.length for each in group], lessons, pass_tokens=100)

    assert [each.losses() for each in passes] == [[10, 10, 20], [35, 40], [500]]


def test_the_rate_warms_up_and_ends_at_a_tenth():
    rates = [learning_rate(1, update, 10_000) for update in (0, 499, 9999)]

    assert rates == pytest.approx([1 / 500, 1, 0.1])
