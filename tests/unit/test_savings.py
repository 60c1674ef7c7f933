from itertools import pairwise

import pytest

from remory.context.notes.note import Section
from remory.envelopes import SUMMARY_HEADING
from remory.gateway.console.charts import Sawtooth
from remory.history.turns import origin_of
from remory.savings.calls import CallLog, ObservedCall, Point, _extended
from tests.support.histories import assistant, user


@pytest.mark.parametrize("calls_per_version", [1, 7, 500])
def test_a_call_log_stays_small_with_exact_totals_and_its_sawtooths_corners(calls_per_version):
    log = CallLog()
    for start in range(0, 5000, 50):
        calls = [
            ObservedCall(tokens=at % calls_per_version, uncompacted_tokens=at, version=1 + at // calls_per_version)
            for at in range(start, start + 50)
        ]
        log = _extended(log, calls, None)

    assert len(log.points) <= 600
    assert (log.counts["calls"], log.counts["uncompacted_tokens"]) == (5000, sum(range(5000)))
    assert (log.points[0].call, log.points[-1].call) == (1, 5000)
    if calls_per_version == 500:
        drops = [(one.tokens, other.tokens) for one, other in pairwise(log.points) if other.tokens < one.tokens]
        assert drops == [(499, 0)] * 9


@pytest.mark.parametrize("largest", [0, 1, 7, 49, 50, 51, 999_999])
def test_a_chart_of_any_size_stays_in_its_frame_with_a_few_ticks(largest):
    chart = Sawtooth.of_calls([Point(largest, largest // 2, largest, 1)])

    assert 2 <= len(chart.y_ticks) <= 6
    assert 2 <= len(chart.x_ticks) <= 6
    x, y = map(float, chart.uncompacted.split(","))
    assert chart.left <= x <= chart.right
    assert chart.top <= y <= chart.bottom


# Notes never open with the section that says where they end.
OPENING_HEADINGS = [each.value for each in Section if each is not Section.END]


@pytest.mark.parametrize("heading", [*OPENING_HEADINGS, "Already done (#n is a message of it):"])
@pytest.mark.parametrize("between", [[], [assistant("OK.")]])
def test_our_notes_are_known_only_after_our_summary(heading, between):
    notes = user(f"{heading}\n- something")

    assert origin_of([user(f"{SUMMARY_HEADING}So far."), *between, notes], 1 + len(between)) == "summary"
    assert origin_of([user("Hello."), *between, notes], 1 + len(between)) == "user"
