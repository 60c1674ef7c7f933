import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from remory.cli.main import app
from remory.context.render import Renderer
from remory.errors import BudgetError
from remory.evaluation.contexts import installed_conditions, measure_contexts
from remory.evaluation.cuts import Run, find_cuts
from remory.evaluation.logs import read_runs
from remory.evaluation.needs import readable_text
from remory.training.conversations import Conversation
from remory.training.reporting import Reporter
from tests.support.corpus import write_corpus
from tests.support.histories import user
from tests.support.runs import shell_run, tool_step
from tests.support.tokenizers import TEMPLATES, tiny_tokenizer

ROOM = 600
PEERS = ("newest", "masked", "langchain")
FILLER = "nothing to see here\n" * 6
LINE = "total = sum(price for price in prices)"


def steps(num_steps):
    """The first step shows a ticket and a line, and every step from then on uses both."""
    return [("ls", f"ticket TCK-4471\n\n{LINE}"), *[(f"close TCK-4471\n{LINE}", FILLER)] * num_steps]


def native_run(steps):
    return [user("Fix it."), *(each for command, output in steps for each in tool_step("run", output, command=command))]


def text_run(steps):
    return shell_run(*((command, 0, output) for command, output in steps))


def conversation(messages, task="a"):
    return Conversation(task=task, source="", file=Path(), messages=messages)


def as_run(messages, template="plain"):
    return Run(conversation(messages), Renderer(tiny_tokenizer(template)))


def measure(conditions, **options):
    runs = [conversation(native_run(steps(20)), task) for task in "ab"]
    return measure_contexts(runs, Renderer(tiny_tokenizer()), conditions, room=ROOM, reporter=Reporter(), **options)


def saying(text):
    return lambda run, positions, room: [*run.opening, user(text)]


def refusing(run, positions, room):
    raise BudgetError("too small")


def test_contexts_whose_scores_are_known_get_them():
    table = measure(
        {
            "whole": lambda run, positions, room: run.messages[: positions[-1]],
            "empty": saying("All is well."),
            "bare": saying("TCK-4471"),
            "value": saying("ticket TCK-4471"),
            "line": saying(LINE),
            "refusing": refusing,
        }
    )["first"]

    shares = {name: (row["values"]["share"], row["lines"]["share"]) for name, row in table.items()}
    assert shares == {
        "whole": (1, 1),
        "empty": (0, 0),
        "bare": (0, 0),
        "value": (1, 0),
        "line": (0, 1),
        "refusing": (0, 0),
    }
    assert table["value"]["values"]["ci95"] == [1, 1]
    assert table["whole"]["over_budget"] == table["refusing"]["refused"] == table["whole"]["contexts"]
    assert table["whole"]["room_used"]["least"] > 1.9
    assert table["empty"]["over_budget"] == 0


def test_a_fifth_compaction_follows_four_earlier_ones_and_other_rooms_use_the_same_cuts():
    asked = []

    def record(run, positions, room):
        asked.append((room, positions))
        return run.opening

    measure({"record": record}, limit=1, other_rooms=[300])

    firsts = [positions for room, positions in asked if room == ROOM and len(positions) == 1]
    fifths = [positions for _, positions in asked if len(positions) > 1]
    assert firsts == [positions for room, positions in asked if room == 300]
    assert fifths
    assert all(len(set(each)) == 5 and each == sorted(each) and each[-1:] in firsts for each in fifths)


@pytest.mark.parametrize("write", [native_run, text_run])
def test_cuts_come_before_a_reply_at_two_to_twelve_rooms(write):
    run = as_run(write(steps(120)))

    positions = [cut.position for cut in find_cuts(run, ROOM)]

    assert {run.messages[at]["role"] for at in positions} == {"assistant"}
    assert [run.room_used(run.messages[:at]) // ROOM for at in positions] == list(range(2, 12))


def test_only_the_next_five_actions_count():
    run = as_run(native_run([("ls", "ticket TCK-4471"), *[("ls", "ok")] * 5, ("close TCK-4471", "ok")]))

    assert not run.needs_at(3)
    assert list(run.needs_at(5).values) == ["TCK-4471"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_fills_the_room_and_never_exceeds_it(peer, template):
    run = as_run(native_run(steps(20)), template)

    for positions in ([41], [15, 21, 27, 33, 41]):
        assert 0.75 * ROOM < run.room_used(installed_conditions()[peer](run, positions, ROOM)) <= ROOM


@pytest.mark.parametrize("write", [native_run, text_run])
@pytest.mark.parametrize("peer", ["masked", "langchain"])
def test_masking_takes_the_oldest_results_and_no_more_than_it_must(peer, write):
    run = as_run(write([(f"show{step}", f"output{step}\n" + FILLER * 4) for step in range(8)]))
    room = run.room_used(run.messages) - 20

    text = readable_text(installed_conditions()[peer](run, [len(run.messages)], room))

    assert all(f"show{step}" in text for step in range(8))
    assert [f"output{step}" in text for step in range(8)] == [False] + [True] * 7


@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_keeps_what_fits_of_a_last_result_that_is_too_long(peer):
    run = as_run(native_run([("ls", FILLER * 100 + "the very end")]))

    context = installed_conditions()[peer](run, [3], ROOM)

    assert "the very end" in readable_text(context)
    assert run.room_used(context) <= ROOM


def test_logs_and_data_sets_are_read_alike(tmp_path):
    blocks = [
        {"role": "user", "content": "List it."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "ls", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "a.py"}]},
    ]
    log = write_corpus(tmp_path / "log.json", [{"messages": blocks}])
    records = [{"task": "same", "messages": native_run(steps(length))} for length in (1, 2)]
    data = write_corpus(tmp_path / "runs.jsonl.gz", records)

    runs = read_runs([data, log, log], warn=pytest.fail)

    assert [run.task == "same" for run in runs] == [True, False, True]
    assert runs[1].messages[-1]["role"] == "tool"


@pytest.fixture
def words(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "actor")
    data = write_corpus(tmp_path / "log.json", [{"messages": native_run(steps(16))}])
    files = ["--data", data, "--actor", tmp_path / "actor", "--plot", tmp_path / "plot.png"]
    return ["eval", "--measure", "context", *map(str, files)]


def test_the_command_reports_every_condition_and_plots_three_rooms(words):
    results = json.loads(CliRunner().invoke(app, [*words, "--room", ROOM, "--json"]).stdout)

    for compaction in ("first", "fifth"):
        assert list(results[compaction]) == ["ours", *PEERS]
        assert {(row["over_budget"], row["refused"]) for row in results[compaction].values()} == {(0, 0)}
    assert results["first"]["newest"]["lines"]["share"] == 1
    assert list(results["by_room"]) == ["300", "600", "1200"]
    assert Path(results["plot"]).read_bytes().startswith(b"\x89PNG")


def test_runs_that_are_too_short_are_refused_with_a_room_that_works(words):
    refused = CliRunner().invoke(app, [*words, "--room", "50000", "--json"])
    room = json.loads(refused.stdout)["error"].split("--room ")[1].split()[0]

    assert refused.exit_code == 2
    assert "First compactions" in CliRunner().invoke(app, [*words, "--room", room, "--quick"]).stdout


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--summhay", "folder"], "takes --data alone"),
        (["--data", "missing.json"], "missing.json cannot be read"),
        (["--plot", "plot.txt"], "--plot must name"),
        (["--measure", "recall", "--quick"], "--quick goes with --measure context"),
    ],
)
def test_bad_input_is_refused_with_its_cause(words, options, error):
    refused = CliRunner().invoke(app, [*words, *options, "--json"])

    assert refused.exit_code == 2
    assert error in json.loads(refused.stdout)["error"]


def test_the_command_needs_no_torch_and_says_what_it_skips(words):
    absent = "import sys; sys.modules.update(torch=None, langchain=None, matplotlib=None)"
    code = f"{absent}; from remory.cli.main import main; main()"

    printed = subprocess.check_output([sys.executable, "-c", code, *words, "--room", str(ROOM)], text=True)

    assert "Fifth compactions" in printed
    assert "Skipped langchain" in printed
    assert "Skipped plot" in printed


def test_the_mean_over_cuts_counts_a_run_with_many_needs_no_more_than_any_other():
    many = " ".join(f"parcel PCL-{number}" for number in range(100, 109))
    runs = [
        conversation(native_run([("ls", shown), *[(f"close {shown}", FILLER)] * 40]), task)
        for task, shown in (("a", "ticket TCK-4471"), ("b", many))
    ]
    conditions = {"one": saying("ticket TCK-4471")}

    row = measure_contexts(runs, Renderer(tiny_tokenizer()), conditions, room=ROOM, reporter=Reporter())["first"]["one"]

    kept, lost = (len(find_cuts(Run(run, Renderer(tiny_tokenizer())), ROOM)) for run in runs)
    assert row["values"]["share"] == pytest.approx(kept / (kept + 9 * lost))
    assert row["values_per_cut"]["share"] == pytest.approx(kept / (kept + lost))
    assert row["lines_per_cut"]["share"] == 0
