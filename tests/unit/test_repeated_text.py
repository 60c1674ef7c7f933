"""Text that repeats must cost no more than its length.

Python's calls are counted. A pattern's steps cannot be, so each pattern gets a text on which going
back over it would take hours, and must come to the right answer.
"""

import pytest

from remory.handover.anchors import anchors_in
from remory.handover.commands import files_written_by
from remory.history.messages import Call
from remory.history.secrets import mask_secrets, secret_masker
from remory.ledger.actions import actions_of
from remory.ledger.background import _STARTED
from remory.ledger.entries import build_ledger
from remory.ledger.results import unwrapped
from remory.summary.checks import check_given_summary
from tests.support.caps import count_calls
from tests.support.histories import assistant, call, calls, history, result, user

LONG = 1_000_000


def test_a_command_of_one_repeated_word_is_a_check_like_any_other():
    command = "pytest " + "KEY" * 100_000

    (anchor,) = anchors_in([*history(0), calls(call("a", command)), result("a", "1 passed")])

    assert anchor.target == command


def test_a_summary_of_one_long_word_is_no_call():
    assert check_given_summary("a" * LONG) == "a" * LONG


def test_a_printed_result_that_is_cut_off_among_escapes_stays_as_it_is():
    text = "content=[TextContent(text='" + "line\\n" * 100

    assert unwrapped(text).text == text


def test_a_long_number_starts_a_job_only_if_the_result_says_so():
    assert not _STARTED.match("Job " + "1" * LONG)
    assert _STARTED.match("Job " + "1" * LONG + " started")


def test_a_tool_whose_name_repeats_a_question_is_one():
    (action,) = actions_of(Call("a", "ask_user_" * 100_000 + "now", "{}"))

    assert action.is_question


def test_blanks_after_an_assignment_do_not_hide_a_write():
    code = "a = 'b'" + " " * LONG + "x\nopen('src/a.py', 'w')"

    assert list(files_written_by(code)) == ["src/a.py"]


def test_a_long_word_after_password_is_no_credential():
    text = ('password "A' + "a" * 3900 + '"\n') * 100

    assert mask_secrets(text) == text


def mask_similar_passwords(count):
    passwords = [f"Ab1longpart-{number}x" for number in range(count)]
    mask = secret_masker([user("\n".join(f"DB_PASSWORD={each}" for each in passwords))])
    assert mask(" ".join(passwords)) == " ".join(["[masked]"] * count)


def read_calls_that_share_a_result(count):
    reply = assistant("".join(f"<execute_bash>make t{number}</execute_bash>\n" for number in range(count)))
    assert build_ledger([*history(0), reply, user("<observation>" + "x\n" * (count // 4) + "Exit code: 2")])


def read_a_name_that_has_many_values_and_uses(count):
    code = "".join(f"path = 'src/f{number}.py'\nopen(path, 'w')\n" for number in range(count))
    assert len(set(files_written_by(code))) == count


@pytest.mark.parametrize(
    "work", [mask_similar_passwords, read_calls_that_share_a_result, read_a_name_that_has_many_values_and_uses]
)
def test_four_times_the_text_takes_four_times_the_work(work):
    assert count_calls(lambda: work(400)) < 4.5 * count_calls(lambda: work(100))
