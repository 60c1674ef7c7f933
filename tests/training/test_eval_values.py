"""The probe of exact values."""

import re
from dataclasses import replace

import pytest

from remory.context.render import Renderer
from remory.evaluation.conditions import CONDITIONS, Score
from remory.evaluation.planting import plant_values, planted_values
from remory.evaluation.statistics import summarise, summarise_values
from remory.evaluation.values import Value, ValueMark, mark_value, needed_values
from remory.history.checks import check_messages
from remory.model.config import parse_config
from remory.summary.extractive import summarise_extractively
from remory.training.conversations import read_conversations
from remory.training.example_builder import ExampleBuilder
from remory.training.examples import Example
from remory.training.options import Lengths
from tests.support.corpus import conversation, write_corpus
from tests.support.histories import assistant, call, calls
from tests.support.models import raw_config
from tests.support.tokenizers import tiny_tokenizer

RENDERER = Renderer(tiny_tokenizer("tools"))
BUILDER = ExampleBuilder(
    renderer=RENDERER,
    config=parse_config(raw_config()),
    context_limit=4096,
    lengths=Lengths(room=400, max_history=2400, max_targets=999),
    summarise=summarise_extractively,
)


def spelled(example, value):
    return RENDERER.decode(example.target_ids[value.start : value.stop])


def score_of(task, kl=None, opening_kl=None, values=()):
    sums = {name: {"kl": (kl or {}).get(name, 1), "forward_kl": 0, "nll": 0, "top1": 0} for name in CONDITIONS}
    return Score(
        task=task,
        file="",
        is_later=False,
        num_targets=192,
        sums=sums,
        opening_kl=dict.fromkeys(CONDITIONS, 0) | (opening_kl or {}),
        positions=dict.fromkeys(CONDITIONS, 1),
        values=list(values),
    )


@pytest.mark.parametrize(
    ("written", "outcome"),
    [("=4831", "right"), ("=4837", "near_miss"), ("=9831", "plausible"), ("=x831", None), ("?4831", "right")],
)
def test_a_value_is_marked_by_where_and_how_it_first_goes_wrong(written, outcome):
    mark = mark_value(Value(1, 5), list(b"=4831"), {"memory": list(written.encode())}, chr)

    assert mark.outcomes == {"memory": outcome}


@pytest.mark.parametrize(
    "reply",
    [
        calls(call("c", "cat QX_7781.py ZW_5512.py YY_9090.py")),
        assistant("```bash\ncat QX_7781.py ZW_5512.py YY_9090.py\n```"),
    ],
    ids=["a call", "a command in the text"],
)
def test_a_needed_value_is_one_that_the_action_took_from_the_folded_history(reply):
    example = Example(
        conversation=None,
        prefix_ids=RENDERER.encode("open the file ZW_5512.py"),
        history_ids=RENDERER.encode("the file QX_7781.py and the file ZW_5512.py"),
        continuation_ids=[],
        teacher_ids=[],
        target_ids=RENDERER.encode("cat QX_7781.py ZW_5512.py YY_9090.py"),
        reply=reply,
    )

    (value,) = needed_values(example, RENDERER)

    assert spelled(example, replace(value, start=value.start - 1)).strip() == "QX_7781.py"
    assert value.labels == ("not in the text",)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("task", range(4))
def test_planted_values_outnumber_the_room_and_are_asked_for_at_every_age(tmp_path, count, task):
    (run,) = read_conversations([write_corpus(tmp_path / "run.jsonl", [conversation(task, steps=60)])])

    planted = plant_values(run, BUILDER)
    examples = BUILDER.compactions(planted, None, count)

    check_messages(planted.messages)
    lists = [each["content"] for each in planted.messages if "planted" in each.get("tool_call_id", "")]
    assert len(RENDERER.encode("\n".join(lists))) > BUILDER.lengths.room
    assert len(examples) == count
    values = planted_values(examples[-1], RENDERER)
    asked = planted.messages[-1]["content"].splitlines()
    assert [spelled(examples[-1], each).strip() for each in values] == [re.split("[/ ]", line)[-1] for line in asked]
    for value, line in zip(values, asked, strict=True):
        assert line in lists[["oldest", "old", "recent", "newest"].index(value.labels[0])]


def test_a_run_that_is_too_short_is_not_planted_in(tmp_path):
    (run,) = read_conversations([write_corpus(tmp_path / "run.jsonl", [conversation(1, steps=2)])])

    assert plant_values(run, BUILDER) is None


def test_values_are_counted_by_condition_and_by_part():
    def mark(label, **outcomes):
        return ValueMark((label,), dict.fromkeys(CONDITIONS) | outcomes)

    marks = [mark("old", memory="right"), mark("new", memory="near_miss", summary="right"), mark("new", memory="right")]

    probe = summarise_values([score_of("a", values=marks), score_of("b", values=marks[:1])])

    assert (probe["right"]["memory"], probe["near_miss"]["memory"], probe["right"]["summary"]) == (0.75, 0.25, 0.25)
    assert probe["advantage"]["summary"]["mean"] == 0.5
    assert (probe["parts"]["old"]["right"]["memory"], probe["parts"]["new"]["right"]["memory"]) == (1, 0.5)
    assert summarise_values([score_of("a")]) is None


def test_the_gain_in_the_first_48_tokens_is_told_apart():
    scores = [score_of(task, {"summary": 100, "memory": 60}, {"summary": 50, "memory": 20}) for task in "ab"]

    results = summarise(scores)

    assert results["gap_closed"] == pytest.approx(0.4)
    assert results["first_48"] == pytest.approx(
        {"share_of_targets": 0.25, "share_of_gain": 0.75, "gap_closed": 0.6, "gap_closed_later": 0.2}
    )
