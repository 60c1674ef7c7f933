"""Choosing and packing spans, with an untrained network."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from remory.engine.loading import load_encoder
from remory.errors import BudgetError, ConfigError, InvalidInputError, ModelMismatchError
from remory.model.actor import Actor
from remory.model.checkpoint import load_checkpoint
from remory.model.config import parse_config
from remory.model.packing.encoder import PackingEncoder
from remory.model.packing.kinds import Kind, in_values, kinds_table
from remory.model.packing.slots import NO_TOKEN, Slots, deal
from remory.model.packing.spans import choose_slots
from remory.settings import ModelSettings
from tests.support.models import write_actor, write_packing_checkpoint

NEWLINE, DIGIT, PIECE, CONTROL = range(4)
RARE = 9
TABLE = kinds_table(["\n", "7", "ab", "<|end|>", *[" word"] * 996], {CONTROL}, set(range(1000)) - {RARE}).bool().numpy()


def line(number):
    """Twelve tokens that no other line has."""
    return [*range(10 + 11 * number, 21 + 11 * number), NEWLINE]


def chosen(history, room, worth=None, shown=()):
    worth = np.ones(len(history)) if worth is None else np.array(worth)
    return choose_slots(np.array(history), np.array(shown, dtype=np.int64), worth, TABLE, 3, room)


def tokens_of(slots):
    return slots.ids[slots.ids != NO_TOKEN].tolist()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packing")
    actor = write_actor(folder / "actor")
    checkpoint = write_packing_checkpoint(folder / "checkpoint", actor)
    return load_encoder(ModelSettings(checkpoint=str(checkpoint), device="cpu"))[0]


def test_digits_and_codes_are_exact_and_a_word_of_many_pieces_is_a_value():
    spellings = ["Flight", " HAT", "0", "4", " leaves", " early", "\n", "src", "/", "app", ".", "py"]

    kinds = kinds_table(spellings, (), ()).bool().numpy()

    assert np.flatnonzero(kinds[:, Kind.EXACT]).tolist() == [1, 2, 3]
    assert np.flatnonzero(in_values(kinds)).tolist() == [1, 2, 3, 7, 8, 9, 10, 11]


@pytest.mark.parametrize("alone", [DIGIT, RARE])
def test_only_common_tokens_that_are_not_exact_share_a_slot(alone):
    slots = deal(np.array([10, 11, 12, 13, alone, alone, 14, 15]), TABLE, 3)

    assert slots.ids.tolist() == [[10, 11, 12], [13, -1, -1], [alone, -1, -1], [alone, -1, -1], [14, 15, -1]]


def test_a_token_with_a_slot_to_itself_is_its_own_embedding(encoder):
    slots = Slots(np.array([[10, -1, -1], [10, 11, -1]]), np.array([True, False]))

    alone, shared = encoder.network.write(encoder.actor, slots)

    embedding = encoder.actor.embeddings_of(torch.tensor(10))
    assert torch.equal(alone, embedding)
    assert not torch.allclose(shared, embedding)


def test_of_two_lines_of_equal_worth_the_one_that_needs_fewer_slots_is_packed():
    history = [*[RARE] * 11, NEWLINE, *line(1)]

    assert tokens_of(chosen(history, 12, np.ones(24))) == line(1)


def test_the_worthiest_lines_are_packed_whole_in_order_and_gaps_are_marked():
    worth = np.repeat([1, 9, 1, 1, 8, 7, 1], 12)

    slots = chosen([token for number in range(7) for token in line(number)], 12, worth)

    assert tokens_of(slots) == line(1) + line(4) + line(5)
    assert np.flatnonzero(slots.opens_span).tolist() == [0, 4]


def test_what_the_text_shows_gives_way_to_what_it_lacks():
    history, worth = line(0) + line(1), np.repeat([2, 1], 12)

    assert tokens_of(chosen(history, 4, worth)) == line(0)
    assert tokens_of(chosen(history, 4, worth, shown=line(0))) == line(1)


def test_a_repeated_line_is_packed_once():
    worth = np.repeat([2, 2, 2, 1], 12)

    assert tokens_of(chosen(line(0) * 3 + line(1), 8, worth)) == line(0) + line(1)


def test_text_without_spaces_is_packed_too():
    assert len(chosen([PIECE] * 5000, 64)) > 48


@given(
    st.lists(st.sampled_from([NEWLINE, DIGIT, PIECE, CONTROL, RARE, 10]), min_size=1, max_size=400), st.integers(0, 300)
)
def test_slots_fit_their_room_and_hold_unbroken_spans_of_the_history_in_order(history, room):
    slots = chosen(history, room)

    assert len(slots) <= room
    remaining = bytes(history)
    for span in np.split(slots.ids, np.flatnonzero(slots.opens_span))[1:]:
        _, found, remaining = remaining.partition(bytes(span[span != NO_TOKEN].tolist()))
        assert found
    if room >= len(history):
        assert tokens_of(slots) == history


def test_a_spans_rows_do_not_depend_on_the_other_spans(encoder):
    first, second = (deal(np.array(line(number)), encoder.network.table, 3) for number in (0, 1))

    together = encoder.network.write(encoder.actor, Slots.join([first, second]))

    apart = [encoder.network.write(encoder.actor, each) for each in (first, second)]
    torch.testing.assert_close(together, torch.cat(apart))


@pytest.mark.parametrize(("length", "room", "expected"), [(1, 100, 8), (900, 100, 96), (20_000, None, 512)])
def test_a_memory_is_whole_nodes_within_its_room_and_the_actor_never_runs(encoder, monkeypatch, length, room, expected):
    monkeypatch.delattr(Actor, "_forward")
    history = torch.randint(3, 1000, (length,), generator=torch.Generator().manual_seed(0)).tolist()

    memory = encoder.encode([3], history, [4], max_soft_tokens=room).memory

    assert (len(memory.rows), len(memory.node_depths)) == (expected, expected // 8)
    assert memory.rows.isfinite().all()


def test_memories_without_their_text_are_carried_as_they_are(encoder):
    earlier, branch = (encoder.encode([3], list(range(start, start + 300)), [4]).memory for start in (10, 400))

    memory = encoder.encode(
        [3], list(range(700, 999)), [4], previous=earlier, branches=[branch], max_soft_tokens=96
    ).memory

    assert len(memory.rows) <= 96
    assert torch.equal(memory.rows[:64], torch.cat([earlier.rows[-32:], branch.rows[-32:]]))
    assert len(memory.rows) > 64


def test_bad_input_is_refused_by_name(encoder):
    with pytest.raises(InvalidInputError, match="the history has a token id outside"):
        encoder.encode([3], [10**6], [4])
    with pytest.raises(InvalidInputError, match="the history is empty"):
        encoder.encode([3], [], [4])
    with pytest.raises(BudgetError, match="room for 8 soft tokens"):
        encoder.encode([3], [5], [4], max_soft_tokens=7)


def test_an_actor_with_another_vocabulary_or_an_impossible_share_is_refused(encoder, tmp_path, monkeypatch):
    checkpoint = load_checkpoint(
        str(write_packing_checkpoint(tmp_path / "checkpoint", write_actor(tmp_path / "actor")))
    )
    monkeypatch.setattr(encoder.actor, "vocabulary_size", 5000)

    with pytest.raises(ModelMismatchError, match="its vocabulary has"):
        PackingEncoder(encoder.actor, checkpoint)
    with pytest.raises(ConfigError, match="budget_share must be between 0 and 1"):
        parse_config(checkpoint.raw_config | {"budget_share": 50})
