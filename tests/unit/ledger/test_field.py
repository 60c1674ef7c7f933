"""The ledger's faults that were reported from the field, or found in real runs."""

import gzip
import json

import pytest

from remory.ledger.entries import build_ledger
from tests.support.paths import DATA, shared_file

FIELD = DATA / "field"
EXPECTED = json.loads((FIELD / "expected.json").read_text())
# The cases that may be refused are logs in other formats, which the readers' tests cover.
CASES = [
    (name, key, part)
    for name, case in EXPECTED.items()
    if not case.get("or_refused")
    for key in ("ledger_open", "ledger_not_done")
    for part in case.get(key, ())
]


def field_ledger(name):
    return build_ledger(json.loads((FIELD / name).read_text())["messages"])


def real_run(file, run_id):
    records = gzip.decompress(shared_file(f"corpus/{file}.jsonl.gz").read_bytes()).splitlines()
    return next(run["messages"] for run in map(json.loads, records) if run["id"] == run_id)


def entry_at(messages, position):
    [entry] = [each for each in build_ledger(messages[: position + 1]) if each.position == position]
    return entry


@pytest.fixture(scope="module")
def claude_code():
    return real_run("claude-code-long", "claude-code/8463c716")


@pytest.fixture(scope="module")
def pi():
    return real_run("pi-long", "pi/before-compaction")


@pytest.mark.parametrize(("name", "key", "part"), CASES)
def test_a_field_cases_call_is_not_done(name, key, part):
    [entry] = [each for each in field_ledger(name) if part in each.target]

    assert entry.status == "failed" if key == "ledger_open" else entry.status != "done"


def test_calls_that_were_never_allowed_to_run_are_open():
    assert [entry.is_open for entry in field_ledger("blocked-call.json")] == [True, True, True]


def test_a_background_test_run_is_done_once_its_output_reports_exit_0(claude_code):
    started = entry_at(claude_code, 55)
    later = [each.status for each in build_ledger(claude_code[:88]) if each.target == started.target]

    assert (started.status, started.reason) == ("running", "in the background, ID be613ab")
    assert later == ["done"]


def test_a_failed_skill_is_a_failure(claude_code):
    entry = entry_at(claude_code, 70)

    assert (entry.tool, entry.status) == ("Skill", "failed")
    assert entry.reason.startswith("fatal: ambiguous argument")


def test_a_builds_reason_is_its_error_and_not_the_count_of_errors(claude_code):
    assert 'Could not resolve "js/app.js"' in entry_at(claude_code, 168).reason


def test_a_parsers_reason_is_its_error_and_not_the_source_that_it_quotes(pi):
    assert "expected a semicolon" in entry_at(pi, 130).reason


def test_the_checks_that_a_long_run_has_mended_are_not_open(pi):
    checks = [each for each in build_ledger(pi[:898]) if "npm run check" in each.target]

    assert any(each.is_mended for each in checks)
    assert [each.position for each in checks if each.is_open] == []


@pytest.mark.parametrize("file", ["claude-code-long", "pi-long", "tau-airline", "tau-retail"])
def test_the_ordinary_successes_of_real_runs_are_not_left_unconfirmed(file):
    records = gzip.decompress(shared_file(f"corpus/{file}.jsonl.gz").read_bytes()).splitlines()
    entries = [entry for record in records for entry in build_ledger(json.loads(record)["messages"])]

    assert sum(entry.status == "done" for entry in entries) > 90
    assert [str(entry) for entry in entries if entry.status == "unconfirmed"] == []
