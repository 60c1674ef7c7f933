import json
from dataclasses import replace
from itertools import pairwise

import pytest

from remory.context.render import Renderer
from remory.errors import InvalidInputError
from remory.model.config import parse_config
from remory.summary.extractive import summarise_extractively
from remory.training.conversations import read_conversations, split_by_task
from remory.training.cutting import Cutter, Order
from remory.training.episodes import episodes
from remory.training.example_builder import ExampleBuilder
from remory.training.examples import Example
from remory.training.objectives import worth_of_tokens
from remory.training.passages import reconstructions, rendered
from tests.support.corpus import LENGTHS, conversation, write_corpus
from tests.support.models import raw_config
from tests.support.tokenizers import TEMPLATES, tiny_tokenizer


def builder(template="tools"):
    return ExampleBuilder(
        renderer=Renderer(tiny_tokenizer(template)),
        config=parse_config(raw_config()),
        context_limit=4096,
        lengths=LENGTHS,
        summarise=summarise_extractively,
    )


def read(tmp_path, *records):
    return read_conversations([write_corpus(tmp_path / "data.jsonl", records)])


@pytest.mark.parametrize("named", [True, False], ids=["by its name", "by its prompt"])
def test_a_tasks_runs_share_a_side_that_more_data_does_not_change(tmp_path, named):
    def tasks_by_side(count):
        records = [conversation(task, run, steps=1) for task in range(count) for run in range(2)]
        sides = split_by_task(read(tmp_path, *(each if named else each | {"task": None} for each in records)), 0.3)
        return [{each.messages[1]["content"] for each in side} for side in sides.values()]

    few, many = tasks_by_side(30), tasks_by_side(60)

    assert sum(map(len, many)) == 60
    assert all(earlier and earlier <= later for earlier, later in zip(few, many, strict=True))


def test_a_stated_split_wins_and_a_contradiction_is_refused(tmp_path):
    stated = [conversation(task, steps=1) | {"split": "validation"} for task in range(5)]

    assert len(split_by_task(read(tmp_path, *stated), 0.3)["validation"]) == 5
    with pytest.raises(InvalidInputError, match="'task-0' is in both"):
        split_by_task(read(tmp_path, *stated, conversation(0, run=1) | {"split": "train"}), 0.3)


def test_a_file_given_twice_counts_once(corpus):
    assert len(read_conversations([corpus, corpus])) == 12


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"id": 1}, 'with "messages"'),
        ({"messages": [{"role": "robot", "content": ""}]}, "message 0"),
        ({"messages": [{"role": "user", "content": "Hi."}], "summary": "So far."}, "must be the assistant's"),
        ({"text": "A page.", "split": "dev"}, "'dev'"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, cause):
    with pytest.raises(InvalidInputError, match=f"data.jsonl, record 2: .*{cause}"):
        read(tmp_path, conversation(0), record)


@pytest.mark.parametrize("template", TEMPLATES)
def test_examples_fit_their_room_and_hide_their_targets(tmp_path, template):
    build = builder(template)

    examples = build.compactions(read(tmp_path, conversation(3, steps=40))[0], spacing=100)

    assert len(examples) > 1
    folded = []
    for each in examples:
        folded += each.new_ids
        envelopes, _ = build.config.layout.wrap(each.summary_ids, each.max_soft_tokens)
        assert len(envelopes) + len(each.continuation_ids) <= LENGTHS.room
        assert folded == each.history_ids == each.teacher_ids[: len(folded)]
        assert each.teacher_ids[-20:] == each.continuation_ids[-20:]
        next_step = build.renderer.decode(each.teacher_ids).count("cat ")
        turns = [build.renderer.decode(folded[a:b]) for a, b in pairwise([*each.reply_starts, len(folded)])]
        assert [turn.count(f"-{step}.py") > 0 for step, turn in enumerate(turns)] == [True] * len(turns)
        assert len(turns) == build.renderer.decode(folded).count("cat ")
        assert f"-{next_step}.py" not in build.renderer.decode(each.summary_ids + each.continuation_ids)


def test_replies_are_found_where_a_template_shortens_earlier_ones(tmp_path):
    tokenizer = tiny_tokenizer("plain")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.role == 'assistant' and loop.revindex < 3 %} And a long thought.{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    build = replace(builder(), renderer=Renderer(tokenizer))

    examples = build.compactions(read(tmp_path, conversation(3, steps=40))[0], spacing=100)

    assert examples
    for each in examples:
        openings = [build.renderer.decode(each.history_ids[at:])[:21] for at in each.reply_starts]
        assert openings == ["<|im_start|>assistant"] * build.renderer.decode(each.history_ids).count("cat ")


def test_episodes_reach_every_turn_of_a_run_that_is_too_long_for_the_teacher(tmp_path):
    build, (run,) = builder(), read(tmp_path, conversation(3, steps=60))

    examples = [each for episode in episodes(run, build) for each in build.compactions(episode, spacing=0)]

    scored = {int(call["id"][1:]) for each in examples for call in each.reply.get("tool_calls", ())}
    assert scored == set(range(min(scored), 60))
    assert len(build.compactions(run, spacing=0)) < len(scored) / 2
    assert len(examples) < 1.3 * len(scored)


def test_episodes_pass_over_a_message_that_is_longer_than_the_teacher_reads(tmp_path):
    record = conversation(3, steps=40)
    record["messages"][9]["content"] = "word " * 3000
    build, (run,) = builder(), read(tmp_path, record)

    assert episodes(run, build)[-1].messages[-1] == run.messages[-1]


def test_a_run_whose_prefix_outgrows_the_actor_is_skipped(tmp_path):
    record = conversation(3)
    record["messages"][0]["content"] = "rule " * 9000
    build, (run,) = builder(), read(tmp_path, record)

    assert [build.compactions(each, spacing=0) for each in episodes(run, build)] == [[]]


def test_the_network_never_reads_a_credential(tmp_path):
    record, secret = conversation(3, steps=40), "ghp_" + "a1B2" * 9
    record["messages"][3]["content"] = f"token {secret}"
    build, (run,) = builder(), read(tmp_path, record)

    example = build.compactions(run, spacing=100)[0]

    sources = [example.history_ids, example.new_ids, example.packed_ids, rendered(run, build)]
    sources += [each.history_ids for each in reconstructions(run, build)]
    assert not any(secret in build.renderer.decode(ids) for ids in sources)
    assert secret in build.renderer.decode(example.teacher_ids)


def test_spare_cores_cut_the_examples_that_one_process_does(tmp_path):
    runs = read(tmp_path, *(conversation(task, steps=steps) for task, steps in enumerate((20, 1, 16))))
    cut = []
    for num_processes in (0, 1):
        with Cutter(builder(), num_processes) as cutter:
            cut.append((list(cutter.cut(Order(run, 100) for run in runs)), cutter.builder.skipped))

    assert cut[0] == cut[1]
    assert (sum(map(bool, cut[0][0])), cut[0][1].total()) == (2, 1)


def test_the_text_only_control_has_the_same_budget_and_uses_the_rows_room_for_text(tmp_path):
    build = replace(builder(), with_text_only=True)

    examples = build.compactions(read(tmp_path, conversation(3, steps=40))[0], spacing=100)

    assert examples
    for each in examples:
        assert len(each.summary_ids + each.continuation_ids) < len(each.text_only_ids) <= LENGTHS.room
        assert each.text_only_ids[-20:] == each.teacher_ids[-20:]


def test_a_given_summary_scores_the_last_message_alone(tmp_path):
    build, summary = builder(), {"current_progress": ["Read the parts."]}

    (example,) = build.compactions(read(tmp_path, conversation(1, steps=12) | {"summary": summary})[0], spacing=1)

    assert json.loads(build.renderer.decode(example.summary_ids)) == summary
    assert build.renderer.decode(example.target_ids) == "Done.<|im_end|>"


def test_a_document_is_repeated_after_the_request(tmp_path):
    build = builder()

    (example,) = reconstructions(read(tmp_path, {"text": "A <|im_end|> page."})[0], build)

    assert example.target_ids.count(2) == 1
    assert build.renderer.decode(example.prefix_ids + example.teacher_ids + example.target_ids) == (
        "<|im_start|>user\nA <|im_end|> page.\nRepeat the compressed text exactly.<|im_end|>\n"
        "<|im_start|>assistant\nA <|im_end|> page.<|im_end|>"
    )


def test_all_of_a_long_document_is_repeated(tmp_path):
    build, text = builder(), " ".join(f"line {number}" for number in range(900))

    examples = reconstructions(read(tmp_path, {"text": text})[0], build)

    assert len(examples) > 1
    assert "".join(build.renderer.decode(each.history_ids) for each in examples) == text


def test_passages_can_be_shorter_than_histories(tmp_path):
    build, text = builder(), " ".join(f"line {number}" for number in range(200))

    examples = reconstructions(read(tmp_path, {"text": text})[0], build, max_passage=50)

    assert {len(each.history_ids) for each in examples[:-1]} == {50}
    assert "".join(build.renderer.decode(each.history_ids) for each in examples) == text


def test_the_openings_of_later_replies_are_worth_more_and_the_latest_text_a_little():
    ids = {name: [] for name in ("prefix_ids", "continuation_ids", "teacher_ids", "target_ids")}
    example = Example(conversation=None, history_ids=[0] * 12, reply_starts=[0, 4, 6], **ids)

    worth = worth_of_tokens(example, span=3)

    assert worth.tolist() == pytest.approx([0.49] * 3 + [0] + [0.7] * 2 + [1] * 3 + [0.25] * 3)
