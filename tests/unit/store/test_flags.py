from remory.jobs.log import JobLog, Request
from remory.store.flags import flags_of, with_flags
from remory.store.records import Span
from remory.store.session import Session
from tests.support.histories import result, user

SESSION = Session(None, "acme", "ferry", "0" * 16)
PLAIN = [user("Go."), result("a", "x"), result("b", "y")]
FLAGGED = [PLAIN[0] | {"origin": "harness"}, PLAIN[1] | {"is_error": False}, PLAIN[2] | {"exit_code": 0}]


def job_id(history):
    return JobLog.of(SESSION, Request(history=history, tools=[], summary=None, budget=None)).id


def test_flags_are_added_and_taken_away():
    assert with_flags(PLAIN, flags_of(FLAGGED)) == FLAGGED
    assert with_flags(FLAGGED, flags_of(PLAIN)) == PLAIN


def test_a_corrected_flag_makes_another_job_and_another_cache_key_of_the_same_chain():
    plain = Span.of(PLAIN)
    flagged = Span.of(FLAGGED)

    assert plain.chain == flagged.chain
    assert plain.cache_key != flagged.cache_key
    assert job_id(plain) != job_id(flagged)


def test_a_history_without_flags_keeps_the_job_id_that_it_had_before_they_were_recorded():
    history = Span.of(PLAIN)

    assert job_id(history) == job_id(Span(count=history.count, chain=history.chain))
