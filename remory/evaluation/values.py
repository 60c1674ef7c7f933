"""The probe of exact values: would the actor write a value that stands in the scored reply?

The actor reads the real reply up to the value. Its own greedy choices agree with the value up to
the first that differs, so one pass tells whether it would be right, and how it would go wrong.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from remory.context.render import Renderer, common_length
from remory.evaluation.needs import find_needs
from remory.history.messages import calls_of, text_of
from remory.history.shorten import largest_fitting
from remory.history.turns import calls_in_text
from remory.training.examples import Example

OUTCOMES = ("right", "near_miss", "plausible")
"""A near miss has the first half right. Other wrong values are plausible if they go wrong with a
digit for a digit, or a letter for a letter. The rest are plainly wrong."""


@dataclass(frozen=True)
class Value:
    """Where a value lies among the targets."""

    start: int
    stop: int
    labels: tuple[str, ...] = ()
    """The parts of the report that it counts in."""


@dataclass(frozen=True)
class ValueMark:
    labels: tuple[str, ...]
    outcomes: dict[str, str | None]
    """By condition: one of `OUTCOMES`, or None if the value came out plainly wrong."""

    def is_right(self, condition: str) -> bool:
        return self.outcomes[condition] == "right"


def needed_values(example: Example, renderer: Renderer) -> list[Value]:
    """Find the values that the reply's actions took from the folded history.

    A value's first token is given to the actor. Choosing the value is the agent's decision, and
    only spelling it is memory.
    """
    actions = calls_of(example.reply) or calls_in_text(text_of(example.reply))
    history = renderer.decode(example.history_ids)
    needs = find_needs(actions, renderer.decode(example.prefix_ids), history)
    reply = renderer.decode(example.target_ids)
    shown = renderer.decode(example.shown_ids)
    values = []
    for text in needs.values:
        at = reply.find(text)
        if at < 0:
            continue
        start, stop = token_span(example.target_ids, at, at + len(text), renderer)
        if stop - start > 1:
            label = "in the text" if text in shown else "not in the text"
            values.append(Value(start + 1, stop, (label,)))
    return values


def token_span(ids: Sequence[int], start: int, stop: int, renderer: Renderer) -> tuple[int, int]:
    """Return the range of the tokens that spell the characters from `start` up to `stop`."""

    def tokens_within(characters: int) -> int:
        count = largest_fitting(len(ids), lambda n: len(renderer.decode(ids[:n])) <= characters)
        return count or 0

    return tokens_within(start), min(len(ids), tokens_within(stop - 1) + 1)


def mark_value(
    value: Value,
    target_ids: Sequence[int],
    choices: Mapping[str, Sequence[int]],
    spell: Callable[[int], str],
) -> ValueMark:
    """Mark the actor's `choices`, which hold its likeliest token at each target, by condition."""
    right = target_ids[value.start : value.stop]
    outcomes = {
        name: _outcome(right, chosen[value.start : value.stop], spell)
        for name, chosen in choices.items()
    }
    return ValueMark(value.labels, outcomes)


def _outcome(
    right: Sequence[int], chosen: Sequence[int], spell: Callable[[int], str]
) -> str | None:
    num_right = common_length(right, chosen)
    if num_right == len(right):
        return "right"
    expected = spell(right[num_right])[:1]
    written = spell(chosen[num_right])[:1]
    both_digits = expected.isdigit() and written.isdigit()
    both_letters = expected.isalpha() and written.isalpha()
    if 2 * num_right >= len(right):
        return "near_miss"
    return "plausible" if both_digits or both_letters else None
