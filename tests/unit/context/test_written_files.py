"""What the notes show of the files that the agent has written, and of those that it works on."""

import pytest

from remory.context.notes.usage import Usage
from remory.context.notes.working_set import steps_in
from tests.support.files import edit, read, run, text_about, write
from tests.support.histories import history, user
from tests.support.notes import chatter, context_of


def usage_after(turns):
    messages = [*history(0), *turns]
    start = len(history(0))
    steps = steps_in(messages, start)
    return Usage(messages, start, steps), steps


def test_a_written_file_is_shown_as_later_edits_have_left_it():
    turns = [*write("cart", text_about("cart")), *edit("cart", "with xxx!", "with a fix!")]

    text = context_of([*turns, *chatter(20)])

    assert "you wrote the file /app/cart.py (with your edits up to #5)" in text
    assert text_about("cart").replace("with xxx!", "with a fix!").strip() in text


def test_an_edit_that_failed_leaves_a_written_file_as_it_was():
    refused = edit("cart", "with xxx!", "with a fix!", "<tool_use_error>File has been modified.</tool_use_error>")

    text = context_of([*write("cart", text_about("cart")), *refused, *chatter(20)])

    assert text_about("cart").strip() in text
    assert "with your edits" not in text


@pytest.mark.parametrize("later", [write, read])
def test_a_written_file_gives_way_to_a_later_version(later):
    text = context_of([*write("cart", text_about("first")), *later("cart", text_about("second")), *chatter(20)])

    assert "the second module" in text
    assert "the first module" not in text


def test_what_an_edit_put_in_gives_way_to_the_edit_that_took_it_out():
    turns = [*edit("cart", "pass", text_about("first")), *edit("cart", text_about("first"), text_about("second"))]

    text = context_of([*turns, *chatter(20)])

    assert "the second module" in text
    assert "the first module" not in text


@pytest.mark.parametrize(
    ("command", "caveat"),
    [
        ("sed -i s/module/unit/ /app/cart.py", "the file was changed later, at #5"),
        ("git checkout main", "the file may have changed at #5"),
    ],
)
def test_a_written_file_says_when_a_command_has_changed_it(command, caveat):
    text = context_of([*write("cart", text_about("cart")), *run(command), *chatter(20)])

    assert f"you wrote the file /app/cart.py ({caveat})" in text


@pytest.mark.parametrize("tool_name", ["append_to_file", "insert_content"])
def test_an_addition_is_not_taken_for_the_whole_file(tool_name):
    turns = [*read("cart", text_about("cart")), *write("cart", text_about("added"), tool_name)]

    _, (view, addition) = usage_after(turns)

    assert not view.is_replaced
    assert addition.written is None


def test_a_long_run_of_edits_is_still_applied_to_the_file():
    edits = [message for size in range(1, 15) for message in edit("cart", f" {'x' * size}!", f" fix {size}!")]

    _, steps = usage_after([*read("cart", text_about("cart", 15)), *edits])

    assert steps[0].output.count(" fix ") == 14


@pytest.mark.parametrize("is_read_back", [False, True])
@pytest.mark.parametrize(("failing", "other"), [("billing", "shipping"), ("shipping", "billing")])
def test_a_written_file_that_a_failure_names_outlasts_another(failing, other, is_read_back):
    written = [*write("billing", text_about("billing", 24)), *write("shipping", text_about("shipping", 24))]
    if is_read_back:
        written += [*read("billing", text_about("billing", 24)), *read("shipping", text_about("shipping", 24))]
    failure = run("make check", f"/app/{failing}.py:3: AssertionError", exit_code=1)

    text = context_of([*written, *chatter(12), *failure], 1500)

    assert text.count(f"the {failing} module") > text.count(f"the {other} module")


@pytest.mark.parametrize(
    ("line", "age"),
    [
        ("app/cart.py:3:7: undefined name", 0),
        ("app/cart.py(3,7): undefined name", 0),
        ('  File "/app/cart.py", line 3, in total', 0),
        ("app/cart.py::test_total", 0),
        ('<a href="/app/cart.py">source</a>', None),
    ],
)
def test_a_failure_counts_for_a_file_only_if_it_points_into_it(line, age):
    failure = run("make check", f"{line}\nError: the check failed", exit_code=1)

    usage, steps = usage_after([*write("cart", text_about("cart")), *failure])

    assert usage.age_of_failure(steps[0].written) == age


def test_a_failure_that_was_mended_no_longer_counts():
    turns = [*write("cart", text_about("cart")), *run("make check", "/app/cart.py:3: AssertionError", exit_code=1)]

    failing, steps = usage_after(turns)
    mended, later_steps = usage_after([*turns, *run("make check", "3 passed")])

    assert failing.age_of_failure(steps[0].written) == 0
    assert mended.age_of_failure(later_steps[0].written) is None


def test_a_file_that_is_read_again_after_its_change_is_only_to_do_if_asked_for_again():
    turns = [user("Tidy up cart.py."), *edit("cart", "old", "new"), *read("cart", text_about("cart"))]

    done, steps = usage_after(turns)
    asked_again, later_steps = usage_after([*turns, user("Now add logging to cart.py.")])

    assert done.is_changed_as_asked(steps[-1])
    assert not asked_again.is_changed_as_asked(later_steps[-1])


def test_the_path_of_an_opened_file_outlasts_one_in_a_command():
    usage, _ = usage_after([*read("cart", "pass"), *run("wc -l /app/till.py", "3"), *chatter(30)])

    assert usage.worth("app/cart.py") > 2 * usage.worth("app/till.py")
