import json
import math

import pytest
import torch
from typer.testing import CliRunner

from remory.cli.main import app
from remory.errors import InvalidInputError
from remory.evaluation.conditions import CONDITIONS, CONTROLS, Case, wrong_rows
from remory.evaluation.haystacks import read_haystack
from remory.evaluation.intervals import clustered_interval
from remory.evaluation.summhay import read_questions
from remory.training.conversations import Conversation
from remory.training.examples import Example
from tests.support.corpus import FLAGS, conversation, write_corpus
from tests.support.paths import shared_file
from tests.support.processes import run_in_two_processes


@pytest.fixture
def evaluate(trained, tmp_path):
    def run(*words, code=0):
        words = ("eval", "--checkpoint", trained, "--plot", tmp_path / "plot.png", *FLAGS, *words)
        done = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert done.exit_code == code, done.output
        return json.loads(done.stdout) if "--json" in words else done.stdout

    return run


def test_every_condition_is_scored_in_the_same_room_on_unseen_tasks(evaluate, corpus, trained, tmp_path):
    more = write_corpus(tmp_path / "more.jsonl", [conversation(task) for task in range(20, 23)])

    results = evaluate("--data", corpus, more, "--limit", 9, "--json")

    tasks = json.loads((trained / "training.json").read_text())["tasks"]
    assert results["skipped"]["the checkpoint was trained or tuned on the task"] == 12 - tasks["test"]
    assert (results["examples"], set(results["by_compaction"])) == (9, {"first", "later"})
    assert set(results["by_file"]) == {corpus.name, more.name}
    kl, positions = results["kl"], results["positions"]
    assert (kl["full"], results["forward_kl"]["full"], results["top1"]["full"]) == (0, 0, 1)
    assert len(set(kl.values())) == len(CONDITIONS)
    assert positions["summary"] < positions["summary_plus_text"] == positions["wrong_memory"] == positions["memory"]
    assert positions["memory"] == positions["untrained"] < positions["full"]
    assert positions["text_only"] > positions["summary"]
    for control in CONTROLS:
        low, high = results["advantage"][control]["ci95"]
        assert low <= kl[control] - kl["memory"] <= high
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_trained_run_is_skipped_under_any_name_and_so_is_a_stated_split(evaluate, trained, tmp_path):
    renamed = [conversation(task) | {"task": f"other-{task}"} for task in range(12)]
    data = write_corpus(tmp_path / "renamed.jsonl", [*renamed, conversation(40) | {"split": "train"}])

    skipped = evaluate("--data", data, "--limit", 2, "--json")["skipped"]

    tasks = json.loads((trained / "training.json").read_text())["tasks"]
    assert skipped["the checkpoint was trained or tuned on the task"] == 13 - tasks["test"]


def test_two_processes_give_the_figures_of_one(evaluate, corpus, trained, tmp_path):
    words = ("--data", corpus, "--limit", 9, "--json")

    shared = run_in_two_processes(
        ["eval", "--checkpoint", trained, "--plot", tmp_path / "p.svg", *FLAGS, *words], tmp_path
    )

    assert shared["kl"] == pytest.approx(evaluate(*words)["kl"], rel=1e-4)


def test_the_smallest_limit_still_gives_two_tasks_and_a_table(evaluate, corpus):
    table = evaluate("--data", corpus, "--limit", 2)

    assert "2 examples from 2 tasks" in table
    assert all(name in table for name in (*CONDITIONS, "Reverse KL", "Forward KL", "NLL", "Top-1", "Positions"))


def test_one_task_alone_has_no_wrong_memory_to_compare_with(evaluate, tmp_path):
    lone = write_corpus(tmp_path / "lone.jsonl", [conversation(50), conversation(50, run=1)])

    assert "no other task of its source" in evaluate("--data", lone, "--json", code=2)["error"]


def test_a_wrong_memory_is_another_tasks_of_the_same_source_at_the_same_length(tmp_path):
    def case(task, source, value, length):
        ids = {name: [value] for name in ("prefix_ids", "history_ids", "continuation_ids", "teacher_ids", "target_ids")}
        example = Example(conversation=Conversation(task=task, source=source, file=tmp_path), **ids)
        return Case(example=example, rows=torch.full((length, 1), value), untrained_rows=None, is_later=False)

    cases = [case("a", "s", 0, 4), case("a", "s", 1, 4), case("b", "other", 2, 4), case("c", "s", 3, 2)]

    assert wrong_rows(cases[0], cases).flatten().tolist() == [3] * 4


def test_repeating_a_tasks_examples_does_not_narrow_the_interval():
    tasks, sums = [str(task) for task in range(40)], [task % 2 for task in range(40)]

    once, repeated = (clustered_interval(tasks * n, sums * n, [1] * 40 * n) for n in (1, 25))

    assert once == repeated == pytest.approx([0.5 + z * 0.5 / math.sqrt(40) for z in (-1.96, 1.96)], abs=0.02)


def test_the_probe_asks_for_the_one_document_that_holds_an_insight(evaluate, tmp_path):
    haystack = {
        "documents": [{"document_text": f"invoice {n} ok\n" * 40, "insights_included": [str(n)]} for n in range(4)],
        "subtopics": [{"insights": [{"insight_id": str(n), "insight": f"invoice {n}"} for n in range(4)]}],
    }
    (file := tmp_path / "topic.json").write_text(json.dumps(haystack))

    probe = evaluate("--summhay", file, "--json")["summhay"]

    for question in read_questions([file]):
        *messages, asked, _ = (message["content"] for message in question.conversation.messages)
        (holder,) = (text for text in messages if asked.partition("? ")[2] in text)
        assert f"document [{question.answer + 1}]" in holder
    assert (probe["questions"], set(probe["nll"])) == (4, set(CONDITIONS))
    assert "not the published SummHay score" in probe["note"]
    assert "is not a SummHay haystack" in evaluate("--summhay", write_corpus(file), "--json", code=2)["error"]


@pytest.mark.parametrize(
    ("read", "missing"),
    [(read_haystack, "subtopics.0.query"), (lambda file: read_questions([file]), "subtopics.0.insights.0.insight")],
    ids=["search", "the probe"],
)
def test_each_measure_names_the_field_that_it_needs_of_a_haystack(tmp_path, read, missing):
    file = tmp_path / "topic.json"
    file.write_text(json.dumps({"documents": [], "subtopics": [{"insights": [{"insight_id": "1"}]}]}))

    with pytest.raises(InvalidInputError, match=f"is not a SummHay haystack: at {missing}, Field required"):
        read(file)


def test_a_real_haystack_gives_a_question_for_each_insight():
    file = shared_file("summhay/topic_news1.json")

    insights = sum(len(each["insights"]) for each in json.loads(file.read_text())["subtopics"])

    assert len(read_questions([file])) == insights


def test_the_right_next_call_is_scored_with_soft_tokens_and_with_text(evaluate):
    flags = ("--measure", "next-call", "--limit", 3, "--room", 500)

    results = evaluate(*flags, "--json")

    nll = results["nll"]
    assert results["tasks"] == 3
    assert len({nll["memory"], nll["text"], nll["full"]}) == 3
    assert results["advantage"]["text"]["mean"] == pytest.approx(nll["text"] - nll["memory"])
    assert f"{nll['memory']:.2f}" in evaluate(*flags)
