"""How the notes show a text that does not fit: by its outline, its passages and its whole lines."""

import random
import re

import pytest

from remory.context.notes.excerpts import excerpt_of_lines, is_definition
from remory.context.notes.note import Fragment, Note, Section
from remory.context.notes.working_set import steps_in
from tests.support.files import edit, read, run, text_about, write
from tests.support.histories import history
from tests.support.notes import chatter, context_of, tool


def shown(lines, kept_indices, first_number=None):
    excerpt = excerpt_of_lines(lines, first_number)
    note = Note(section=Section.STEPS, position=1, heading=Fragment("#1"), body=excerpt.fragments, style="lines")
    return note.excerpt({excerpt.fragments[index] for index in kept_indices})


def numbered(text):
    return "\n".join(f"{number:>6}\t{line}" for number, line in enumerate(text.split("\n"), 1))


def long_module(names):
    body = "".join(f"    carry {'x' * length} over and go on\n" for length in range(1, 25))
    return "\n".join(f"def {name}(order, rate=1):\n{body}" for name in names)


@pytest.mark.parametrize(
    "line",
    [
        "def refund(ticket):",
        "    async def fetch(self):",
        "class Cart:",
        "export default async function main() {",
        "export class Cart extends Base {",
        "pub(crate) fn total<T>(rows: &[T]) -> u32 {",
        "func (c *Cart) Total() int {",
        "defmodule Shop.Cart do",
        "  def empty?(cart) do",
    ],
)
def test_a_definition_is_recognised(line):
    assert is_definition(line)


@pytest.mark.parametrize(
    "line", ["class of service is economy", "function calls are logged", "    total = define(x)", "def _helper(x):"]
)
def test_prose_and_private_names_are_no_part_of_an_outline(line):
    assert not is_definition(line)


def test_a_long_file_that_the_agent_wrote_is_remembered_by_its_signatures():
    names = ["charge", "refund", "settle", "dispute"]

    text = context_of([*write("cart", long_module(names)), *chatter(20)], 900)

    assert all(f"def {name}(order, rate=1):" in text for name in names)
    assert long_module(names[:2]) not in text


def test_a_value_of_a_short_line_comes_with_the_whole_line():
    filler = "and so it goes on and on\n" * 150
    turns = [*read("cart", f"{filler}fee = rules.late_fee(days)\n{filler}"), *chatter(12)]

    text = context_of(turns, 700)

    assert "[...]\nfee = rules.late_fee(days)\n[...]" in text


def test_a_value_of_a_long_line_comes_with_only_its_label():
    filler = "and so it goes on and on\n" * 150
    line = f"{'so it goes ' * 10}with voucher KQ7_2291 {'so it goes ' * 8}"

    text = context_of([*read("cart", f"{filler}{line}\n{filler}"), *chatter(12)], 700)

    assert "[... also in it:] voucher KQ7_2291" in text


def test_a_gap_that_is_shorter_than_its_mark_is_filled():
    assert shown(["if late {", "}", "", "charge(fee)"], [0, 3]) == "if late {\n}\n\ncharge(fee)"


def test_only_a_passage_is_given_its_line_number():
    lines = [f"this is line {number}" for number in range(1, 21)]

    text = shown(lines, [2, *range(9, 15)], first_number=1)

    assert text == "\n".join(["[...]", lines[2], "[... line 10:]", *lines[9:15], "[...]"])


@pytest.mark.parametrize("seed", range(30))
def test_lines_that_stand_together_in_an_excerpt_do_so_in_the_text(seed):
    generator = random.Random(seed)
    lines = ["the first", *(generator.choice(["", "}", "end", f"step number {at}"]) for at in range(40)), "the last"]
    kept = [0, *generator.sample(range(1, 41), 15), 41]

    runs = shown(lines, kept).split("\n[...]\n")

    assert all(f"\n{each}\n" in "\n" + "\n".join(lines) + "\n" for each in runs)
    assert all(lines[index] in "\n".join(runs) for index in kept)


def test_the_echo_of_a_write_does_not_bring_back_text_that_was_edited_out():
    content = f"{text_about('cart')}\nlimit = old_limit_17"
    echo = f"The file /app/cart.py has been updated. Here is a snippet:\n{numbered(content)}"
    written = tool("w", "Write", echo, file_path="/app/cart.py", content=content)

    text = context_of([*written, *edit("cart", "old_limit_17", "new_limit_18"), *chatter(20)])

    assert "limit = new_limit_18" in text
    assert "limit = old_limit_17" not in text


def test_a_file_whose_text_is_not_shown_has_no_caveat_about_it():
    turns = [*read("cart", "so it goes on and on and on\n" * 300), *run("git checkout main"), *chatter(30)]

    text = context_of(turns, 600)

    assert "Read /app/cart.py" in text
    assert "so it goes" not in text
    assert "may have changed" not in text


def test_what_an_experiment_printed_is_kept_whole():
    printed = "with booleans the sum is wrong\nwith integers the sum is right\nall cases were tried"

    text = context_of([*run("python probe.py", printed), *chatter(12)], 800)

    assert printed in text


def test_a_subagents_report_outlasts_a_page_of_the_same_age():
    def answer(subject):
        return "\n".join(f"The {subject} says that part {'x' * length} is sound." for length in range(1, 9))

    report = tool("t", "Task", answer("report"), prompt="Look into it.")
    page = tool("p", "browse", answer("page"), query="it")

    text = context_of([*report, *page, *chatter(8)], 800)

    assert answer("report") in text
    assert answer("page") not in text


def write_with_echo(content, echoed):
    return tool("w", "Write", f"The file was updated:\n{echoed}", file_path="/app/cart.py", content=content)


def test_diagnostics_after_an_echo_are_kept():
    content = text_about("cart").strip()
    written = write_with_echo(content, f"{numbered(content)}\nERROR F821: the name late_fee is undefined")

    assert "F821: the name late_fee is undefined" in context_of([*written, *chatter(12)], 1200)


def test_a_short_write_is_kept_without_its_echo():
    content = "[db]\n\nhost = db_main_1\nport = 5432\n\nuser = app_rw"

    assert "host = db_main_1" in context_of([*write_with_echo(content, numbered(content)), *chatter(25)])


def test_a_snippet_in_an_edits_result_says_that_it_may_be_old():
    lines = numbered(f"{text_about('cart')}\nlimit = old_limit_17\nfee = late_fee_3")
    snippet = f"The file /app/cart.py has been updated. Here is a snippet:\n{lines}"
    turns = [*edit("cart", "pass", "fee = late_fee_3", snippet), *edit("cart", "old_limit_17", "new_limit_18")]

    text = context_of([*turns, *chatter(20)])

    assert "#3 Edit /app/cart.py (the file may have changed since)" in text


def test_a_command_that_quotes_a_file_keeps_its_caveat():
    turns = [*run("cat > /app/cart.py <<< 'limit = old_limit_17'"), *edit("cart", "old_limit_17", "new_limit_18")]

    assert "'limit = old_limit_17' (the file may have changed at #5)" in context_of([*turns, *chatter(25)])


def test_a_mention_stands_under_its_own_record():
    records = [
        {"id": f"order_{n}77", "body": f"{'so it goes ' * 10}with voucher KQ{n}_2291 {'so it goes ' * 8}"}
        for n in (1, 2, 3)
    ]

    text = context_of([*tool("o", "list_orders", records), *chatter(12)], 750)

    assert re.findall(r"order_\d|also in it:\] voucher KQ\d", text) == [
        each for n in (1, 2, 3) for each in (f"order_{n}", f"also in it:] voucher KQ{n}")
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "is_report"),
    [
        ("Task", {"prompt": "Look."}, True),
        ("call_subagent", {"task": "Look."}, True),
        ("get_user_agent", {}, False),
        ("transfer_to_account", {"account": "A-17"}, False),
    ],
)
def test_only_a_helper_with_a_brief_gives_a_report(name, arguments, is_report):
    (step,) = steps_in([*history(0), *tool("t", name, "All is well.", **arguments)], 2)

    assert step.shows_a_report == is_report
