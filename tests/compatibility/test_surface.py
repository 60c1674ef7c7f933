"""A program that was written against a release keeps working."""

import json

import pytest
from typer.testing import CliRunner

from tests.compatibility import surface
from tests.compatibility.breaks import RELEASES, find_breaks, missing_json_keys
from tests.support.paths import ROOT, SAMPLE

# A default may change only to correct a wrong result.
CORRECTIONS = [
    # Scoring only the openings of replies overstated what soft tokens gain.
    "$ remory eval > --max-targets: default was 48, and is 256",
]


@pytest.fixture(scope="module")
def today():
    assert surface.ROOT == ROOT, "the installed code is not this checkout's"
    return surface.describe()


def run_with_json(*words):
    return json.loads(CliRunner().invoke(surface.command_line(), [*words, "--json"]).stdout)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_all_that_a_release_made_public_is_still_there(release, today):
    breaks = find_breaks(json.loads((release / "surface.json").read_text()), today)
    breaks = [each for each in breaks if each not in CORRECTIONS]

    assert not breaks, "\n".join([f"These would break programs written against {release.name}:", *breaks])


def test_inspect_prints_its_released_json_keys():
    printed = run_with_json("inspect", str(SAMPLE))

    assert printed["ledger"]
    assert missing_json_keys("inspect", printed) == []


@pytest.mark.parametrize("command", ["status", "down"])
def test_a_stopped_stack_is_shown_with_the_released_json_keys(command):
    assert missing_json_keys(command, run_with_json(command)) == []


def test_a_failed_command_prints_the_released_json_keys(tmp_path):
    printed = run_with_json("inspect", str(tmp_path / "missing.json"))

    assert missing_json_keys("(failure)", printed) == []
    assert printed["error_type"] == "InvalidInputError"
