import pytest

from remory.ledger.entries import build_ledger
from tests.unit.ledger.exchanges import lines, run


def failure_after(failed, passed):
    return build_ledger(run(failed, "No.", exit_code=1) + run(passed, exit_code=0))[0]


@pytest.mark.parametrize(
    ("failed", "passed"),
    [
        ("pytest a.py -x", "pytest a.py -q"),
        ("pytest a.py::test_b", "python -m pytest"),
        ("npm run check 2>&1 | head -50", "npm run check"),
        ("git commit -m one", "git commit -m other"),
        ("git push", "git push --set-upstream origin main"),
        ("ssh web1 make", "ssh web1 'make -j4'"),
    ],
)
def test_a_failure_is_marked_as_mended_once_its_work_has_passed(failed, passed):
    entry = failure_after(failed, passed)

    assert (entry.status, entry.is_mended, entry.is_open) == ("failed", True, False)
    assert entry.reason == "No. (exit code 1) (since mended)"


@pytest.mark.parametrize(
    ("failed", "passed"),
    [
        ("pytest", "pytest a.py"),
        ("pytest a.py", "pytest a.py --collect-only"),
        ("make", "make || true"),
        ("make", "make; echo done"),
        ("make && pytest", "make"),
        ("cd api && make", "cd web && make"),
        ("ssh web1 make", "ssh web2 make"),
        ("git push origin a", "git push origin b"),
    ],
)
def test_other_work_or_less_of_it_mends_nothing(failed, passed):
    assert failure_after(failed, passed).is_open


def test_the_same_call_working_replaces_its_failure():
    twice = 2 * (run("make", exit_code=2) + run("make", exit_code=0))

    assert lines(twice) == ["worked after failing: make (#7)"]


def test_a_mended_failure_that_happens_again_is_open_again():
    messages = run("make -j4", exit_code=2) + run("make", exit_code=0) + run("make -j4", exit_code=2)

    assert [(entry.is_open, entry.count) for entry in build_ledger(messages)] == [(True, 2)]
