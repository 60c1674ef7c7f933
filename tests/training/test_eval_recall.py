import json

import pytest
from typer.testing import CliRunner

from remory.cli.main import app
from tests.support.corpus import write_corpus
from tests.support.embedders import write_embedder
from tests.support.runs import shell_run


@pytest.fixture(autouse=True)
def _tiny_embedder(tmp_path, monkeypatch):
    monkeypatch.setenv("REMORY_EMBEDDER", str(write_embedder(tmp_path / "embedder")))
    monkeypatch.setenv("REMORY_CACHE", str(tmp_path / "cache"))


def measured(measure, *options, code=0):
    words = ["eval", "--measure", measure, *map(str, options)]
    assert CliRunner().invoke(app, words).exit_code == code
    return json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)


@pytest.fixture
def haystack(tmp_path):
    documents = {"A gale closed the port.": ["gale"], "The port has cranes.": [], "Fog came in.": ["fog"]}
    content = {
        "documents": [{"document_text": text, "insights_included": held} for text, held in documents.items()],
        "subtopics": [{"query": "port weather", "insights": [{"insight_id": "gale"}, {"insight_id": "fog"}]}] * 2,
    }
    (tmp_path / "haystack.json").write_text(json.dumps(content))
    return tmp_path / "haystack.json"


def test_coverage_and_precision_follow_the_haystacks_labels(haystack):
    methods = measured("recall", "--summhay", haystack)["haystacks"]["budgets"]["2000"]

    shares = {name: (row["coverage"]["share"], row["precision"]["share"]) for name, row in methods.items()}
    assert shares == {"bm25": (0.5, 0.5), **dict.fromkeys(("recency", "dense", "rsm", "fusion"), (1, 2 / 3))}
    assert methods["bm25"]["coverage"]["lead"]["ci95"] == [0.5, 0.5]
    assert measured("tuning", "--summhay", haystack)["tuning"][-1]["method"] == "bm25"


def test_lines_are_drawn_from_old_output_and_one_that_cannot_fit_is_a_miss(tmp_path):
    outputs = [
        "ferry four left berth nine",
        "said twice in a row\nsaid twice in a row",
        "港a 港b 港c 港d " + "港" * 900,
    ]
    run = shell_run(*(("ls", 0, f"{each}\n") for each in outputs), *[("ls", 0, "new and so not drawn\n")], *["ls"] * 3)
    data = write_corpus(tmp_path / "runs.jsonl", [{"messages": run}])

    methods = measured("recall", "--data", data)["lines"]["methods"]

    assert methods["bm25"]["all_words"] == methods["fusion"]["all_words"] == {"share": 0.5, "ci95": None, "of": 2}
    assert measured("timings", "--data", data)["timings"]["indexing_without_embedder"][-1]["chunks"] >= len(run)


def test_a_note_gets_no_credit_from_the_diff_that_it_is_marked_against(tmp_path):
    diff = "".join(f"diff --git a/{name} b/{name}\n" for name in ("a.py", "b.py", "changed_before.py"))
    ran = "Ran 2 tests in 0.1s\n"
    run = shell_run(
        "sed -i 1d a.py", "reformat b.py", ("pytest", 0, ran), ("verify-all", 0, ran), ("git diff", 0, diff)
    )

    notes = measured("handover", "--data", write_corpus(tmp_path / "runs.jsonl", [{"messages": run}]))["handover"]

    names = ("edited_files_named", "diffed_files_named", "test_commands_named")
    assert [notes[name]["share"] for name in names] == [1 / 2, 1 / 3, 1 / 2]


def test_the_wrong_data_for_a_measure_is_refused(haystack, tmp_path):
    assert "takes --data alone" in measured("handover", "--summhay", haystack, code=2)["error"]
    assert "not a SummHay haystack" in measured("recall", "--summhay", write_corpus(tmp_path / "a"), code=2)["error"]
