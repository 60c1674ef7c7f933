"""A file's text in the notes is current, or its heading says that it may not be."""

import random

import pytest

from remory.context.notes.working_set import steps_in
from remory.ledger.entries import build_ledger
from tests.support.files import edit, read, run, text_about, write
from tests.support.histories import history, user
from tests.support.notes import chatter, context_of, tool

CART = text_about("cart")
UPDATED = "The file has been updated."
PASSAGES = [{"old_string": "pass", "new_string": f"{name}_limit = 1\n{CART}"} for name in ("cart", "till")]


def steps_of(*turns):
    return steps_in([*history(0), *(message for turn in turns for message in turn)], len(history(0)))


@pytest.mark.parametrize(
    "command",
    [
        "git rm src/cart.py",
        "git mv src/cart.py src/basket.py",
        "git clean -fd",
        "python -m black .",
        "truncate -s 0 src/cart.py",
        "rm -rf src",
        "rm src/*",
        "rm /app/src/c*.py",
        "cd /app && mv src lib",
        "cp /backup/cart.py src/",
        "sed -i s/a/b/ src/*.py",
        "grep -rl a . | xargs sed -i s/a/b/",
        "find . -name '*.py' -exec sed -i s/a/b/ {} +",
        "for f in src/*.py; do sed -i s/a/b/ $f; done",
        "git checkout release/2.x",
        "git checkout -b fix origin/main",
        "git restore --staged --worktree src/cart.py",
        "ruff format --config pyproject.toml src",
        "ruff format src --config pyproject.toml",
        "cd ~/app && black src/cart.py",
        "cd $REPO && black src/cart.py",
        "cd $REPO && echo x >> src/cart.py",
        'cd "$(git rev-parse --show-toplevel)" && black src/cart.py',
        "(cd web && npm test); black src/cart.py",
        "rm $PWD/src/cart.py",
        "cd /tmp && git -C /app/src checkout cart.py",
        "git restore --staged -W src/cart.py",
        "rm src/{cart,till}.py",
        "gofmt -l -w .",
        "npx prettier -w src",
        "autopep8 -i src/cart.py",
        "sed -Ei s/a+/b/ src/cart.py",
        "sed -ri s/a+/b/ src/cart.py",
        "perl -i -pe s/a/b/ src/cart.py",
        "perl -pi.bak -e s/a/b/ src/cart.py",
        "pre-commit run --all-files",
        "find . -name 'cart.*' -delete",
    ],
)
def test_a_command_that_may_change_a_file_casts_doubt_on_it(command):
    view, change = steps_of(read("src/cart", CART), run(command))

    assert view.doubted_at == change.position


@pytest.mark.parametrize(
    "command",
    [
        "git rm --cached src/cart.py",
        "git clean -n",
        "git checkout -b fix",
        "git switch -c fix",
        "git restore --staged src/cart.py",
        "python -m pytest src",
        "rm -rf build/* $TMP",
        "rm -f test_*.py",
        "rm /other/src/cart.py",
        "cp src/cart.py /tmp/",
        "cp notes.txt src/",
        "sed -i s/a/b/ docs/*.md",
        "find . -name '*.py' -exec grep -l format {} +",
        "cd tests && black cart.py",
        'sed -i s/a/b/ "$HOME/.bashrc" ${OUT}/log.txt',
        "git checkout -b fix HEAD",
        "git clean -fdn",
        "cp -r src /tmp/backup",
        "cp -r src/ /tmp/backup",
        "gofmt -l .",
        "perl -Ilib -ne print src/cart.py",
        "pre-commit install",
        "find . -name '*.pyc' -delete",
    ],
)
def test_other_commands_cast_no_doubt(command):
    view, _ = steps_of(read("src/cart", CART), run(command))

    assert view.doubted_at is None


def test_a_change_before_the_read_casts_no_doubt():
    _, view = steps_of(run("git pull"), read("cart", CART))

    assert view.doubted_at is None


def test_a_glob_still_counts_after_many_others():
    others = [run(f"rm *.tmp{number}") for number in range(50)]

    view, *_ = steps_of(read("cart", CART), run("rm c*.py"), *others)

    assert view.doubted_at


def test_one_glob_used_often_casts_no_doubt_on_other_files():
    view, *_ = steps_of(read("cart", CART), *(run(f"rm -f /tmp/*.log # {number}") for number in range(50)))

    assert view.doubted_at is None


def test_a_command_casts_doubt_on_a_file_with_a_windows_path():
    view, change = steps_of(tool("r", "Read", CART, file_path=r"C:\app\src\cart.py"), run("black src/cart.py"))

    assert view.doubted_at == change.position


def test_a_tool_that_copies_a_file_casts_doubt_on_the_destination_alone():
    copied = tool("c", "copy_file", "Successfully copied.", source="/app/cart.py", destination="/app/till.py")

    cart, till, change = steps_of(read("cart", CART), read("till", CART), copied)

    assert (cart.doubted_at, till.doubted_at) == (None, change.position)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("read_text_file", {"head": 5}),
        ("read_file", {"startLine": 3}),
        ("read_file", {"max_lines": 5}),
        ("tail_file", {}),
        ("get_file_info", {}),
        ("get_diagnostics", {}),
    ],
)
@pytest.mark.parametrize("output", ["size: 412", text_about("other", 6)])
def test_a_call_that_does_not_ask_for_the_whole_text_leaves_a_view_alone(name, options, output):
    view, _ = steps_of(read("cart", CART), tool("p", name, output, path="/app/cart.py", **options))

    assert (view.is_replaced, view.doubted_at) == (False, None)


@pytest.mark.parametrize(
    ("name", "options"),
    [("read_file", {"limit": None}), ("str_replace_editor", {"command": "view"}), ("mcp__fs__read_text_file", {})],
)
def test_a_viewer_with_just_a_path_replaces_a_view(name, options):
    view, _ = steps_of(read("cart", CART), tool("p", name, text_about("other"), path="/app/cart.py", **options))

    assert view.is_replaced


def test_a_read_that_stops_early_without_a_word_contradicts_nothing():
    view, _ = steps_of(read("cart", CART), run("cat /app/cart.py", text_about("cart", 2)))

    assert not view.is_outdated


def test_another_text_under_a_bare_name_casts_doubt_but_drops_nothing():
    view, later = steps_of(read("cart", CART), run("cat cart.py", text_about("other")))

    assert (view.doubted_at, view.is_outdated, view.is_replaced) == (later.position, False, False)


@pytest.mark.parametrize(
    ("later", "caveat"),
    [
        (edit("cart", "with xxx!", "with a fix!"), " (the file may have changed at #5)"),
        (run("black /app/cart.py"), " (the file may have changed at #5)"),
        (edit("till", "a", "b"), ""),
    ],
)
def test_a_here_document_says_when_its_file_has_changed(later, caveat):
    text = context_of([*run(f"cat > /app/cart.py <<'EOF'\n{CART}EOF"), *later, *chatter(20)])

    assert f"#2 you ran{caveat}\n" in text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("str_replace_editor", {"command": "create", "old_str": "", "insert_line": 0, "view_range": []}),
        ("edit_file", {"mode": "overwrite"}),
        ("create_or_replace_file", {}),
    ],
)
def test_a_call_that_says_it_creates_a_file_writes_all_of_it(name, options):
    view, _ = steps_of(read("cart", CART), tool("w", name, UPDATED, path="/app/cart.py", content="x = 1\n", **options))

    assert view.is_replaced


def test_a_tool_that_moves_a_file_casts_doubt_on_it():
    moved = tool("m", "move_file", "Successfully moved.", source="/app/cart.py", destination="/app/basket.py")

    view, change = steps_of(read("cart", CART), moved)

    assert view.doubted_at == change.position


@pytest.mark.parametrize(("edited", "is_doubted"), [("p0/__init__", True), ("p11/__init__", False)])
def test_a_view_that_is_no_longer_followed_is_doubted_if_its_file_changes(edited, is_doubted):
    reads = [read(f"p{number}/__init__", CART) for number in range(12)]

    oldest, *_ = steps_of(*reads, edit(edited, "with xxx!", "with a fix!"))

    assert bool(oldest.doubted_at) == is_doubted


def test_a_shorter_read_of_the_whole_file_outweighs_what_was_written():
    shorter = run("cat /app/cart.py", text_about("second", 8))
    failure = run("make check", "/app/cart.py:3: AssertionError", exit_code=1)

    text = context_of([*write("cart", text_about("first", 30)), *shorter, *chatter(12), *failure], 1500)

    assert text.count("the second module") == 8
    assert "you wrote the file /app/cart.py\n" not in text


@pytest.mark.parametrize("output", ["File unchanged since last read.", "the cart module\n[output truncated]"])
def test_a_read_that_shows_only_a_part_contradicts_nothing(output):
    written, _ = steps_of(write("cart", CART), read("cart", output))

    assert not written.written.is_outdated
    assert not written.written.is_replaced


@pytest.mark.parametrize(("second_line", "is_outdated"), [("b = 5", False), ("b = 6", True)])
def test_an_edited_file_is_compared_with_later_reads(second_line, is_outdated):
    lines = ["if a:", f"  {second_line}", "  c = 3", "  d = 4", "  e = 5"]
    part = run("nl -ba /app/cart.py | head -5", "\n".join(f"{n:6}\t{line}" for n, line in enumerate(lines, 1)))

    first, *_ = steps_of(write("cart", "if a:\n  b = 2\n  c = 3\n"), edit("cart", "b = 2", "b = 5"), part)

    assert first.written.is_outdated == is_outdated


@pytest.mark.parametrize(
    ("options", "is_whole"),
    [
        ({"append": True}, False),
        ({"mode": "a"}, False),
        ({"mode": "appending"}, False),
        ({"command": "insert"}, False),
        ({"start_line": 3, "end_line": 4}, False),
        ({"line": 0}, False),
        ({"append": False}, True),
        ({"mode": "w", "line_count": 1}, True),
    ],
)
def test_a_write_to_a_part_is_not_taken_for_the_whole_file(options, is_whole):
    added = tool("w", "write_file", UPDATED, path="/app/cart.py", content="x = 1\n", **options)

    view, _ = steps_of(read("cart", CART), added)

    assert view.is_replaced == is_whole
    assert view.is_outdated != is_whole


def test_a_relative_path_that_fits_two_files_changes_neither():
    edited = tool("e", "Edit", UPDATED, file_path="utils.py", old_string="with xxx!", new_string="with a fix!")

    *views, change = steps_of(read("utils", CART), read("tests/utils", CART), edited)

    assert [(view.edits, view.doubted_at) for view in views] == [([], change.position)] * 2


def test_a_relative_path_that_fits_one_file_and_its_text_is_followed():
    edited = tool("e", "Edit", UPDATED, file_path="utils.py", old_string="with xxx!", new_string="with a fix!")

    view, _ = steps_of(read("utils", CART), edited)

    assert "with a fix!" in view.output


@pytest.mark.parametrize(("path", "is_replaced"), [("utils.py", False), ("tests/utils.py", True)])
def test_a_write_to_a_bare_name_does_not_drop_a_file_in_some_folder(path, is_replaced):
    view, _ = steps_of(read("tests/utils", CART), tool("w", "Write", UPDATED, file_path=path, content="x = 1\n"))

    assert view.is_replaced == is_replaced


@pytest.mark.parametrize("shown", [read, write])
def test_an_edit_reaches_the_last_line(shown):
    edited = tool("e", "Edit", UPDATED, file_path="/app/cart.py", old_string="1\n", new_string="2\n", replace_all=True)

    step, _ = steps_of(shown("cart", "a = 1\nb = 1\n"), edited)

    assert (step.written or step).output == "a = 2\nb = 2"


def test_a_short_file_is_shown_as_later_edits_have_left_it():
    text = context_of([*write("cart", "LIMIT = old_limit\n"), *edit("cart", "old_", "new_"), *chatter(20)])

    assert "LIMIT = new_limit" in text
    assert "old_limit" not in text


@pytest.mark.parametrize(
    "first",
    [
        tool("w", "Write", "Hm.", file_path="/app/cart.py", content=CART),
        tool("w", "MultiEdit", UPDATED, file_path="/app/cart.py", edits=PASSAGES),
    ],
    ids=["unconfirmed", "several passages"],
)
def test_a_call_that_is_quoted_as_it_was_says_that_its_file_changed(first):
    text = context_of([*first, *edit("cart", "with xxx!", "with a fix!"), *chatter(20)])

    assert " on /app/cart.py (the file may have changed at #5)" in text


def test_a_dry_run_changes_nothing():
    edits = [{"oldText": "with xxx!", "newText": "with a fix!"}]
    tried = tool("e", "edit_file", UPDATED, path="/app/cart.py", edits=edits, dryRun=True)

    view, step = steps_of(read("cart", CART), tried)

    assert (view.output, view.is_outdated, step.written) == (CART.strip(), False, None)
    assert not build_ledger([*history(0), *tried])


@pytest.mark.parametrize(
    "remark", ["The user modified your proposed changes.", "User modified the `new_string` content to be: other."]
)
def test_an_edit_that_the_user_altered_is_not_applied(remark):
    view, change = steps_of(read("cart", CART), edit("cart", "with xxx!", "with a fix!", f"{UPDATED} {remark}"))

    assert "with a fix!" not in view.output
    assert view.changed_at == change.written.changed_at == change.position


def test_a_linters_notice_casts_doubt_on_its_file_alone():
    notice = "Note: /app/cart.py was modified, either by the user or by a linter."

    cart, till = steps_of(
        read("cart", CART), read("till", CART), [user(f"<system-reminder>{notice}</system-reminder>")]
    )

    assert (cart.doubted_at, till.doubted_at) == (6, None)


def test_edits_cannot_double_a_view_again_and_again():
    arguments = {"file_path": "/app/cart.py", "old_string": "x", "new_string": "xx", "replace_all": True}

    view, *_ = steps_of(read("cart", "x"), *(tool(f"e{n}", "Edit", UPDATED, **arguments) for n in range(22)))

    assert len(view.output) < 10_000
    assert view.changed_at


def random_work(seed):
    """Return an agent's turns on files of one name, and what the files hold in the end."""
    chance = random.Random(seed)
    files = {f"p{number}/__init__": CART for number in range(chance.choice([2, 14]))}
    turns = []
    for turn in range(60):
        name = chance.choice(list(files))
        old = chance.choice(files[name].splitlines(keepends=True))
        new = f"line_{turn} = True\n"
        kind = chance.choice(["read", "read", "write", "edit", "edit", "sed"])
        if kind == "write":
            files[name] = text_about(f"turn {turn}")
            turns.append(write(name, files[name]))
        elif kind == "read":
            turns.append(read(name, files[name]))
        else:
            files[name] = files[name].replace(old, new)
            by_sed = run(f"cd /app && sed -i s/a/b/ {name.partition('/')[0]}/*.py")
            turns.append(edit(name, old, new) if kind == "edit" else by_sed)
    return turns, {f"/app/{name}.py": text for name, text in files.items()}


@pytest.mark.parametrize("seed", range(20))
def test_a_text_with_no_caveat_is_what_its_file_holds(seed):
    turns, files = random_work(seed)

    views = [step.written or step for step in steps_of(*turns)]

    trusted = [view for view in views if view.files and not (view.is_replaced or view.changed_at or view.doubted_at)]
    assert all(view.output in files[view.files[0]] for view in trusted)
