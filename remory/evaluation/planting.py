"""Planting values in a real run, at known ages, and asking for some of them at its end.

The lists are longer than the room, so no text context can hold them. Training never sees them.
"""

import json
import random
import re
from dataclasses import replace
from itertools import accumulate, permutations

from remory.context.render import Renderer
from remory.evaluation.values import Value, token_span
from remory.history.messages import Message, text_of
from remory.history.turns import prefix_length
from remory.training.conversations import Conversation
from remory.training.example_builder import ExampleBuilder
from remory.training.examples import Example

_AGES = ("oldest", "old", "recent", "newest")
"""There is a list for each, at even steps through the run's turns."""
_ROOMS_OF_LISTS = 1.3
_ASKED_PER_LIST = 4
_FEWEST_TURNS = 4
_SPARE_TOKENS = 64
_WORDS = [
    "amber",
    "anchor",
    "apple",
    "arrow",
    "badge",
    "barrel",
    "basket",
    "beacon",
    "bridge",
    "cable",
    "candle",
    "canyon",
    "carpet",
    "castle",
    "cedar",
    "cherry",
    "circle",
    "copper",
    "cotton",
    "desert",
    "dragon",
    "eagle",
    "engine",
    "falcon",
    "forest",
    "garden",
    "ginger",
    "hammer",
    "harbor",
    "island",
    "jacket",
    "jungle",
    "kettle",
    "ladder",
    "lemon",
    "magnet",
    "marble",
    "meadow",
    "mirror",
    "needle",
    "ocean",
    "orange",
    "pencil",
    "pepper",
    "pillow",
    "planet",
    "rabbit",
    "ribbon",
    "river",
    "rocket",
    "saddle",
    "shadow",
    "silver",
    "spider",
    "summer",
    "tiger",
    "timber",
    "tunnel",
    "valley",
    "velvet",
    "wagon",
    "walnut",
    "window",
    "winter",
]
_FORMS = ("- {}/{}/{}", "The {} {} is {}")
"""A run has one of them. Both the notes and a network that packs favour what looks like a path."""
_LINE = re.compile(r"(?:(?P<path>- \w+/\w+/)|The \w+ \w+ is )(?P<value>\w+)")
_CALL_IDS = [f"planted0{number}" for number in range(len(_AGES))]


def plant_values(conversation: Conversation, builder: ExampleBuilder) -> Conversation | None:
    """Return the run's beginning with the lists in it, or None if it has no room for them."""
    draw = random.Random(conversation.task)
    lists = _draw_lists(draw, builder)
    reads = [_read_of(number, lines) for number, lines in enumerate(lists)]
    asked = [
        line for lines in lists for line in draw.sample(lines, min(_ASKED_PER_LIST, len(lines)))
    ]
    draw.shuffle(asked)
    question = {"role": "user", "content": "Quote some lines of the stock lists."}
    answer = {"role": "assistant", "content": "\n".join(asked)}

    messages = conversation.messages
    start = prefix_length(messages)
    added = [*(message for read in reads for message in read), question]
    reach = builder.lengths.max_history - sum(builder.sizes(added)) - _SPARE_TOKENS
    offsets = accumulate(builder.sizes(messages[start:]), initial=0)
    turns = [
        at
        for at, offset in zip(range(start, len(messages)), offsets, strict=False)
        if messages[at]["role"] == "assistant" and offset <= reach
    ]
    if len(turns) < _FEWEST_TURNS or conversation.summary:
        return None

    planted = messages[: turns[-1]]
    for number, read in reversed(list(enumerate(reads))):
        at = turns[(len(turns) - 1) * number // (len(reads) - 1)]
        planted[at:at] = read
    # All planted runs count as one source, so that any can lend another a wrong memory.
    return replace(conversation, messages=[*planted, question, answer], source="planted")


def planted_values(example: Example, renderer: Renderer) -> list[Value]:
    """Find the values that the last reply of a planted run quotes."""
    lists = [
        text_of(message)
        for message in example.conversation.messages
        if message.get("tool_call_id") in _CALL_IDS
    ]
    values = []
    for line in _LINE.finditer(renderer.decode(example.target_ids)):
        ages = [
            age for age, lines in zip(_AGES, lists, strict=True) if line[0] in lines.splitlines()
        ]
        kind = "numbers" if line["value"].isdigit() else "words"
        start, stop = token_span(example.target_ids, *line.span("value"), renderer)
        values.append(Value(start, stop, (*ages, kind, "paths" if line["path"] else "prose")))
    return values


def _draw_lists(draw: random.Random, builder: ExampleBuilder) -> list[list[str]]:
    """Each line has a key of its own. Half of the values are words, and half are numbers."""
    form = draw.choice(_FORMS)
    keys = list(permutations(_WORDS, 2))
    draw.shuffle(keys)
    lists: list[list[str]] = [[] for _ in _AGES]
    num_tokens = 0
    for number, (first, second) in enumerate(keys):
        if num_tokens > _ROOMS_OF_LISTS * builder.lengths.room and number >= len(lists):
            break
        value = draw.choice([draw.choice(_WORDS), str(draw.randrange(1000, 10_000))])
        line = form.format(first, second, value)
        lists[number % len(lists)].append(line)
        num_tokens += len(builder.renderer.encode(f"{line}\n"))
    return lists


def _read_of(number: int, lines: list[str]) -> list[Message]:
    arguments = json.dumps({"command": f"cat stock-{number}.txt"})
    function = {"name": "bash", "arguments": arguments}
    call = {"id": _CALL_IDS[number], "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "\n".join(lines)},
    ]
