"""Submitting a history again with another `is_error`, `exit_code` or `origin`, which its hash chain ignores."""

import pytest

from remory.client.memory import stored_memory_of
from tests.support.histories import call, calls, history, result, steps, user

PUSH_AT = 3


def compact(client, session, messages):
    return client.compact(session, messages, budget=900, soft_tokens=False).result(timeout=120)


def with_push(num_steps=20, **flags):
    push = [calls(call("p", "git push origin main")), result("p", "main -> main") | flags]
    return [*history(0), *push, *steps(0, num_steps)]


def notes_of(memory):
    fold = stored_memory_of(memory).manifest.fold
    return fold.notes[0]["content"]


def status_of_push(memory):
    return next(entry["status"] for entry in memory.ledger if "git push" in entry["target"])


@pytest.mark.parametrize(
    ("wrong", "right", "status"),
    [
        ({"is_error": False}, {"is_error": True}, "failed"),
        ({}, {"exit_code": 1}, "failed"),
        ({"exit_code": 1}, {"exit_code": 0}, "done"),
        ({"is_error": True}, {}, "unconfirmed"),
    ],
)
def test_a_corrected_outcome_reaches_the_context_the_ledger_and_the_archive(client, session, wrong, right, status):
    first = compact(client, session, with_push(**wrong))
    assert client.read(session, PUSH_AT) == with_push(**wrong)[PUSH_AT]

    second = compact(client, session, with_push(**right))

    assert f"{status}: git push" in notes_of(second)
    assert status_of_push(second) == status != status_of_push(first)
    assert client.read(session, PUSH_AT) == with_push(**right)[PUSH_AT]
    assert compact(client, session, with_push(**right)).version == 2


def test_a_corrected_origin_takes_a_turn_out_of_the_users_words(client, session):
    def instructions(**flags):
        messages = [*history(2), user("Always pay in advance.") | flags, *steps(2, 20)]
        return stored_memory_of(compact(client, session, messages)).manifest.fold.instructions or ""

    assert "pay in advance" in instructions()
    assert "pay in advance" not in instructions(origin="observation")


def test_a_correction_in_an_old_segment_holds_as_the_agent_goes_on_from_its_context(client, session):
    compact(client, session, with_push(150, exit_code=0))
    corrected = with_push(160, exit_code=1)
    second = compact(client, session, corrected)

    third = compact(client, session, [*second.apply(corrected).messages, *steps(160, 170)])

    assert "failed: git push" in notes_of(third)
    # The first version's summary and soft tokens would tell of the wrong outcome.
    assert [stored_memory_of(each).manifest.parent for each in (second, third)] == [None, 2]
