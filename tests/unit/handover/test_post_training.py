import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.errors import InvalidInputError
from remory.training import Rollout, handover_note, reward, split_segments, step_advantages, value_segments
from tests.support.histories import assistant
from tests.support.runs import shell_run

EARLIER = [
    *shell_run(
        ("cat src/a.py", 0, "def berth(): ..."),
        "cat > repro.py <<EOF\nprint('scratch')\nEOF",
        "sed -i 1d src/a.py && rm repro.py",
        ("pytest  -q", 0, "3 passed"),
        ("git diff", 0, "diff --git a/src/a.py b/src/a.py\n-old line"),
    ),
    assistant("Fixed the berth."),
]
NOTE = handover_note(EARLIER)


def gates(*steps, task="Next task."):
    run = Rollout(messages=shell_run(*steps, task=f"{NOTE}\n\n{task}"), resolved=True, note=NOTE)
    _, with_note = step_advantages([Rollout(messages=shell_run("ls"), resolved=False), run], step_limit=10)
    return [step.used_note for step in with_note]


@pytest.mark.parametrize(
    ("text", "segment"),
    [
        ("THOUGHT", "reasoning"),
        ("pytest  -q", "commands"),
        ("def berth", "content_read"),
        ("3 passed", "test_output"),
        ("-old line", "final_diff"),
        ("Fixed the berth", "outcome"),
        ("'scratch'", "scratch_files"),
    ],
)
def test_each_part_of_a_trajectory_is_in_exactly_one_segment(text, segment):
    assert {part.segment for part in split_segments(EARLIER) if text in part.text} == {segment}


def test_a_segment_is_worth_the_steps_that_its_removal_costs():
    def run(task, memory, seed):
        # The seed and the task move both runs of a pair alike.
        return "def berth" in memory, 5 + task + seed + 3 * ("pytest" not in memory) + ("THOUGHT" in memory)

    values = value_segments([(EARLIER, 0), (EARLIER, 2), (EARLIER[:3], 0)], run, step_limit=30, repeats=2)

    saved = {segment: value.steps_saved for segment, value in values.items() if value.steps_saved}
    assert saved == {"commands": 3, "content_read": 21.5, "reasoning": -1}
    assert [segment for segment, value in values.items() if value.keep] == ["commands", "content_read"]
    assert (values["commands"].pairs, values["commands"].ci95, values["final_diff"].pairs) == (6, (0, 3), 4)


@given(st.integers(0, 200), st.integers(0, 200), st.floats(0.01, 0.99))
def test_any_resolved_run_outranks_any_unresolved_one(steps, other, cost):
    assert reward(True, steps, step_limit=50, step_cost=cost) > reward(False, other, step_limit=50) == 0


def test_the_notes_value_is_added_on_gated_steps_alone():
    group = [
        Rollout(messages=shell_run("ls", "ls", "ls", "cat src/a.py"), resolved=True),
        Rollout(messages=shell_run("cat src/a.py", "ls"), resolved=True, note=NOTE),
        Rollout(messages=shell_run("ls"), resolved=True, note=NOTE),
        Rollout(messages=shell_run("pytest -q", "ls"), resolved=False, note=NOTE, misplaced=True),
    ]

    advantages = [[step.advantage for step in each] for each in step_advantages(group, step_limit=10)]

    # The rewards are 0.8, 0.9, 0.95 and 0, so the note is worth 0.125 and the misplaced one -0.8.
    expected = [[0.1375] * 4, [0.3625, 0.2375], [0.2875], [-1.4625, -0.6625]]
    assert advantages == [pytest.approx(each) for each in expected]


def test_the_gate_opens_once_for_each_anchor():
    assert gates("cat ./src/a.py", "cat src/a.py", "pytest   -q", "pytest -q") == [True, False, True, False]


def test_the_gate_stays_shut_for_what_the_run_had_from_elsewhere():
    assert gates("cat src/a.py", task="See src/a.py.") == [False]
    assert gates(("find .", 0, "./src/a.py\n"), "cat src/a.py") == [False, False]
    assert gates(("find .", 0, "src/a.pyc\n"), "cat src/a.py") == [False, True]


def test_the_gate_stays_shut_for_a_near_miss_or_a_mere_mention():
    assert not any(gates("cat src/a.py.orig", "cat lib/src/a.py", "echo src/a.py pytest -q", "pytest -q other"))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (
            lambda: step_advantages([Rollout(messages=EARLIER, resolved=True, note=NOTE)], step_limit=9),
            "without a note",
        ),
        (lambda: reward(True, 1, step_limit=0), "step_limit"),
        (lambda: reward(True, 1, step_limit=9, step_cost=1), "step_cost"),
        (lambda: value_segments([(EARLIER, 0), ("text", 1)], pytest.fail, step_limit=9), "list of chat messages"),
    ],
)
def test_bad_input_is_refused(bad, words):
    with pytest.raises(InvalidInputError, match=words):
        bad()
