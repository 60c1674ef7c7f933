import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.handover import path_index
from remory.handover.anchors import anchors_in
from remory.handover.path_index import PathIndex
from remory.handover.paths import covers, same_path
from tests.support.caps import count_calls
from tests.support.histories import call, calls, history, result


def paths_of(names):
    parts = st.lists(st.sampled_from(names), min_size=1, max_size=4)
    return st.builds(lambda root, parts: root + "/".join(parts), st.sampled_from(["", "/"]), parts)


@given(st.lists(paths_of("ab"), unique=True, min_size=8), st.lists(paths_of("ab*.?"), min_size=8))
def test_the_index_answers_as_comparing_every_path_would(paths, operands):
    index = PathIndex()
    for path in paths:
        index.add(path)
    index.discard(paths.pop(1))

    for operand in [*operands, *paths]:
        assert index.covered_by(operand) == {path for path in paths if covers(operand, path)}
        assert index.oldest_spelling(operand) == next((path for path in paths if same_path(path, operand)), None)


@pytest.mark.parametrize(
    "statement",
    [
        "touch src/f{n}.py",
        "cat /repo/p{n}/src/index.ts",
        "touch src/f{n}.py; rm old/f{n}.py",
        "sed -i s/a/b/ src/f{n}.py; git checkout old/f{n}.py",
        "touch src/f{n}.py; rm *.{n}",
    ],
)
def test_four_times_the_paths_take_four_times_the_work(monkeypatch, statement):
    monkeypatch.setattr(path_index, "_MOST_GLOB_TRIALS", 1000)

    def work(num_paths):
        command = "; ".join(statement.format(n=number) for number in range(num_paths))
        messages = [*history(0), calls(call("a", command)), result("a", "")]
        assert len(anchors_in(messages)) >= num_paths
        return count_calls(lambda: anchors_in(messages))

    assert work(320) < 4.4 * work(80)
