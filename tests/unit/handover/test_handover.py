import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.handover.anchors import anchors_in
from remory.handover.note import merge, targets_in, write_note
from tests.support.histories import user
from tests.support.paths import DATA
from tests.support.runs import shell_run, tool_step

EDIT = "path = 'src/a.py'\ntext = open(path).read()\nwith open(path, 'w') as file:\n    file.write(text)"


def found(kind, *steps):
    return [(each.target, each.detail) for each in anchors_in(shell_run(*steps)) if each.kind == kind]


def test_the_note_names_files_checks_and_locations_with_the_steps_that_they_came_from():
    run = shell_run(
        "nl -ba src/a.py | sed -n '10,40p'",
        ("pytest tests/test_a.py", 1),
        'grep -n "def berth" src/b.py',
        "sed -i 's/a/b/' src/a.py",
        ("ruff check .", 1),
        "pytest tests/test_a.py",
    )

    note = write_note(anchors_in(run), repository="acme/ferry", commit="1a2b")

    assert note.text.splitlines() == [
        *("Repository: acme/ferry", "Commit: 1a2b", "Outcome: not stated; last check: exit 0"),
        *("Files changed:", "- src/a.py"),
        *("Checks:", "- pytest tests/test_a.py -> exit 0", "- ruff check . -> exit 1"),
        *("Read, newest first:", "- src/b.py (berth)", "- src/a.py (10-40)"),
    ]
    assert [(each.position, each.exit_code) for each in note.anchors[:3]] == [(7, None), (11, 0), (9, 1)]
    assert targets_in(note.text) == ({"src/a.py", "src/b.py"}, {"pytest tests/test_a.py", "ruff check ."})


@pytest.mark.parametrize(
    "steps",
    [
        ["cd src && sed -i -e 's/a.b/c/' -e '1d' ./a.py"],
        ["perl -pi -e 's/a/b/' src/a.py"],
        ["cat <<'EOF' > src/a.py\nrm -rf src\nEOF"],
        [f"python3 - <<EOF\n{EDIT}\nEOF"],
        [f"cat > edit.py <<EOF\n{EDIT}\nEOF\npython edit.py && rm edit.py"],
        ["cat > fix.diff <<EOF\n--- a/src/a.py\n+++ b/src/a.py\nEOF", "git apply fix.diff", "rm *.diff"],
        ["echo x > new.py", "mv new.py src/a.py"],
        [("git diff HEAD -- src/", 0, "diff --git a/src/a.py b/src/a.py\n")],
        [("sed -i 1d src/a.py && pytest", 1)],
        ["sed -i 1d src/a.py", "git commit -am fix", "git checkout ."],
        ["sed -i 1d src/a.py", "git commit -am fix", "sed -i 1d src/b.py", "git reset --hard"],
        ["sed -i 1d /work/src/a.py", "cp src/a.py src/a.py.bak", "sed -i 2d src/a.py", "echo x > /tmp/log.txt"],
    ],
)
def test_a_changed_file_is_found_however_it_was_changed(steps):
    assert found("changed", *steps) == [("src/a.py", "")]


@pytest.mark.parametrize(
    "steps",
    [
        [("sed -i 's/a' src/a.py", 1)],
        ["sed -i 1d src/a.py", "git checkout -- src/a.py"],
        ["sed -i 1d src/a.py", "git reset --hard HEAD"],
        ["mkdir demo && echo x > demo/a.py", "rm -rf demo"],
        [f"cat > /tmp/edit.py <<EOF\n{EDIT}\nEOF"],
        [("git diff HEAD~3", 0, "diff --git a/src/a.py b/src/a.py\n")],
        ["echo 'sed -i 1d src/a.py' # > src/b.py"],
    ],
)
def test_what_failed_was_undone_or_never_ran_is_no_change(steps):
    assert found("changed", *steps) == []


def test_a_file_that_was_there_and_is_removed_is_named_as_deleted():
    assert found("changed", "cat old.py", "git rm old.py") == [("old.py", "deleted")]
    assert found("changed", "cat old.py", "echo x > old.py", "rm old.py") == [("old.py", "deleted")]
    assert found("changed", "touch new.py", "cat new.py", "rm new.py") == []
    assert found("read", "cat old.py", "git rm old.py", ("cat missing.py", 1)) == []


@pytest.mark.parametrize(
    "command",
    [
        "python -W error -m pytest -k 'a; b'",
        "cd tests && PYTHONPATH=.. ./runtests.py admin",
        "uv run mypy .",
        "npm run test:unit 2>&1 | tail -5",
        "cargo clippy",
        "bin/test sympy/core",
        "python manage.py test",
        "python reproduce.py",
    ],
)
def test_a_check_is_kept_as_it_can_be_run_again(command):
    assert found("check", (f"cat > a.txt <<EOF\npytest inside\nEOF\n{command}", 2)) == [(command, "exit 2")]


@pytest.mark.parametrize("command", ["pip install pytest", "grep pytest tox.ini", "pytest --version", "cat test_a.py"])
def test_naming_a_tool_is_not_running_a_check(command):
    assert found("check", command) == []


@pytest.mark.parametrize(
    ("step", "detail"),
    [
        ("pytest && echo done", "exit 0"),
        ("pytest; echo done", "ran"),
        ("pytest; cd ..", "ran"),
        (("pytest && false", 1), "the command around it failed"),
        (("pytest | tail", 0, "=== 1 failed in 0.1s ===\n"), "exit 0, but its output shows a failure"),
    ],
)
def test_a_check_is_never_given_another_commands_exit_code(step, detail):
    assert [each for _, each in found("check", step)] == [detail]


def test_a_check_that_may_never_have_run_is_not_said_to_have_failed():
    assert dict(found("check", ("ruff check . && pytest", 1)))["pytest"] == "the command around it failed"
    assert dict(found("check", "ruff check . && pytest")) == {"ruff check .": "exit 0", "pytest": "exit 0"}
    assert dict(found("check", ("ruff check .; pytest", 1)))["pytest"] == "exit 1"


def test_a_check_whose_script_is_gone_says_so_and_a_secret_is_not_handed_on():
    checks = found("check", "API_TOKEN=hunter2 pytest", "echo x > repro.py; python repro.py", "rm repro.py")

    assert checks == [("API_TOKEN=$API_TOKEN pytest", "exit 0"), ("python repro.py", "exit 0; its file is gone")]


def test_no_part_of_a_note_holds_a_credential():
    run = shell_run(
        "export API_KEY=made-up-7f3a9c21d4 && pytest",
        "pytest --db postgres://app:made-up-8812@db/stock",
        "pytest --login made-up-7f3a9c21d4",
    )

    note = write_note(anchors_in(run), repository="https://ann:made-up-5521@a.test/ferry")

    assert len(note.anchors) == 3
    assert "made-up" not in note.text + repr(note.anchors)


@pytest.mark.parametrize(
    "reply",
    ["Blocked by policy: this path is protected.", "The user denied this tool call.", "Aufruf abgelehnt"],
)
def test_a_call_that_was_turned_down_changed_and_checked_nothing(reply):
    run = [
        user("Fix it."),
        *tool_step("Bash", reply, command="echo x > src/a.py && pytest"),
        *tool_step("Write", reply, file_path="src/b.py", content="x"),
    ]

    assert anchors_in(run) == []


def test_native_tools_are_read_too():
    run = [
        user("Fix it."),
        *tool_step("Read", file_path="/work/a.py", offset=10, limit=5),
        *tool_step("Edit", file_path="/work/a.py", old_string="a", new_string="b"),
        *tool_step("Edit", "<tool_use_error>No match</tool_use_error>", file_path="/work/b.py"),
        *tool_step("Bash", "Exit code 1\nFAILED", command="mix test"),
    ]

    assert [(each.target, each.detail) for each in anchors_in(run)] == [
        ("/work/a.py", ""),
        ("mix test", "exit 1"),
        ("/work/a.py", "10-14"),
    ]


def test_an_edit_that_names_no_file_is_of_the_open_one():
    assert found("changed", "open src/a.py 40", "edit 40:41\nx = 1\nend_of_edit") == [("src/a.py", "")]


def test_a_long_folder_is_named_once_where_anchors_would_be_dropped():
    files = [f"/home/someone/projects/ferry/src/part{at}.py" for at in range(40)]
    few = write_note(anchors_in(shell_run("touch " + " ".join(files[:3]))))
    many = write_note(anchors_in(shell_run("touch " + " ".join(files))))

    assert files[0] in few.text
    assert "R=/home/someone/projects/ferry/src\nFiles changed:\n- $R/part39.py" in many.text
    assert targets_in(many.text)[0] == set(files)


def test_the_newest_session_wins_in_a_merge():
    older = anchors_in(shell_run("cat src/old.py", "touch src/old.py src/kept.py", ("pytest", 1)))
    newer = anchors_in(shell_run("rm src/old.py", "pytest"))

    merged = [(each.target, each.detail) for each in merge([newer, older])]

    assert merged == [("src/old.py", "deleted"), ("src/kept.py", ""), ("pytest", "exit 0")]


@given(st.integers(0, 80), st.integers(0, 40), st.integers(1, 400), st.text(max_size=300))
def test_a_note_never_exceeds_its_cap_or_cuts_an_anchor(num_files, num_checks, length, stated):
    steps = [f"cat s/{'r' * length}{at}.py && touch s/{'f' * length}{at}.py" for at in range(num_files)]
    anchors = anchors_in(shell_run(*steps, *(f"pytest t{at}.py" for at in range(num_checks))))

    note = write_note(anchors, repository=stated, commit=stated, outcome=stated)

    assert len(note.text) <= 1200
    assert set().union(*targets_in(note.text)) == {each.target for each in note.anchors}
    assert len(note.anchors) + note.omitted == 2 * num_files + num_checks
    assert not num_checks or f"pytest t{num_checks - 1}.py" in note.text


@given(st.lists(st.sampled_from([*"'\"\\\n;&|<># ", "<<", "EOF", "cd ", "rm ", "mv ", "pytest", "a.py", "\ud83d"])))
def test_no_command_is_too_broken_to_read(words):
    write_note(anchors_in([user("Go."), *tool_step("bash", command="".join(words))])).text.encode()


@pytest.mark.parametrize("name", json.loads((DATA / "awkward" / "expected.json").read_text()))
def test_an_awkward_history_has_a_note(name):
    messages = json.loads((DATA / "awkward" / name).read_text())["messages"]

    assert write_note(anchors_in(messages)).text.startswith("Outcome: ")
