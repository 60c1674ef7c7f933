"""Cutting a long run into parts that the teacher can read, so that all of its turns are used."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

from remory.history.turns import prefix_length
from remory.training.conversations import Conversation
from remory.training.example_builder import ExampleBuilder, opens_reply


def episodes(conversation: Conversation, builder: ExampleBuilder) -> list[Conversation]:
    """Cut a conversation that is too long for the teacher into ones that it can read.

    Each has the prefix, and overlaps the one before by the history that a first example needs.
    So every later turn can be scored in one of them.
    """
    messages = conversation.messages
    if not messages or conversation.summary:
        return [conversation]
    start = prefix_length(messages)
    opening = builder.with_task_shortened(messages[:start])
    prefix_tokens = sum(builder.sizes(opening)) + len(
        builder.renderer.encode(str(conversation.tools))
    )
    reach = min(builder.lengths.max_history, builder.context_limit - prefix_tokens)
    if reach <= 0:
        return [conversation]
    offsets = list(accumulate(builder.sizes(messages[start:]), initial=0))
    turns = [at for at in range(start, len(messages)) if opens_reply(messages, at)]
    turn_offsets = [offsets[at - start] for at in turns]

    parts = []
    first = start
    while True:
        out_of_reach = bisect_right(turn_offsets, offsets[first - start] + reach)
        end = turns[out_of_reach] if out_of_reach < len(turns) else len(messages)
        parts.append(replace(conversation, messages=messages[:start] + messages[first:end]))
        if out_of_reach == len(turns):
            return parts
        latest_offset = turn_offsets[out_of_reach] - 2 * builder.lengths.room
        with_enough_history = bisect_right(turn_offsets, latest_offset) - 1
        first = turns[max(with_enough_history, bisect_right(turns, first))]
