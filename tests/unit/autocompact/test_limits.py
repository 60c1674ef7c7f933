import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.autocompact.model_server import is_overflow, read_listing, stated_limit
from remory.autocompact.sizes import Limits

TOKENS = st.integers(100, 1_000_000)


@given(room=TOKENS, fixed=st.integers(0, 1_000_000), threshold=st.none() | TOKENS, budget=st.none() | TOKENS)
def test_a_compacted_context_is_below_the_threshold_and_that_is_within_the_room(room, fixed, threshold, budget):
    threshold, budget = Limits(threshold=threshold, budget=budget).threshold_and_budget(room, fixed)

    assert 0 < budget < threshold <= room


def test_a_generous_max_tokens_leaves_the_prompt_half_the_context():
    assert [Limits().room(8000, reply_tokens) for reply_tokens in (0, 1000, 7900, 9000)] == [8000, 7000, 4000, 4000]


def test_a_long_system_prompt_leaves_the_rest_its_usual_shares():
    assert Limits().threshold_and_budget(8000, 0) == (6000, 4000)
    assert Limits().threshold_and_budget(8000, 4000) == (7000, 6000)


@pytest.mark.parametrize(
    ("complaint", "limit"),
    [
        ("This model's maximum context length is 2048 tokens. However, your prompt contains 2100 input tokens", 2048),
        ("The decoder prompt (length 2100) is longer than the maximum model length of 2048.", 2048),
        ("The input (2100 tokens) is longer than the model's context length (2048 tokens).", 2048),
        ('{"message": "the request exceeds the available context size", "n_ctx": 2048}', 2048),
        ("prompt is too long: 2100 tokens > 2048 maximum", 2048),
        ('{"code": "context_length_exceeded"}', None),
    ],
)
def test_servers_refusals_of_a_long_prompt_are_recognised(complaint, limit):
    assert (is_overflow(complaint), stated_limit(complaint)) == (True, limit)


def test_other_errors_are_not_taken_for_an_overflow():
    assert not is_overflow("max_tokens=9000 cannot be greater than max_model_len=2048")
    assert not is_overflow("temperature must be non-negative")


def test_an_adapter_has_its_bases_length_but_is_not_its_base():
    cards = [
        {"id": "base", "root": "acme/tiny", "max_model_len": 99},
        {"id": "lora", "root": "/tiny", "parent": "base"},
    ]

    assert read_listing(cards, "base") == (("base", "acme/tiny"), 99)
    assert read_listing(cards, "lora") == (("lora",), 99)
    assert read_listing("not a list", "base") == (("base",), None)
