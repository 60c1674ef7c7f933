"""Clustering, ranking and packing, on vectors that are made up."""

import zlib
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.history.estimate import estimate_tokens
from remory.search.archive import Archive
from remory.search.hits import render_hits
from remory.search.keywords import terms_of
from remory.search.ranking import fuse
from remory.search.stored import IndexSegment, further_segments, join_segments
from remory.search.tools import run_tool
from remory.search.vectors import CALIBRATION_CHUNKS, Atoms, DenseIndex, EmbeddedQuery, unit
from tests.support.histories import calls, history, result, user

WORDS = st.lists(st.sampled_from(["gale", "berth", "QX-7", "港", "12345", "\n", "invoice"]), min_size=1, max_size=9)


def at_angles(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1).astype(np.float32)


def embed(texts):
    """A bag of words."""
    vectors = np.zeros((len(texts), 256), np.float32)
    for row, text in zip(vectors, texts, strict=True):
        for term in terms_of(text.replace("storm", "gale")):
            row[zlib.crc32(term.encode()) % 256] += 1
    return unit(vectors)


def search(messages, query, budget, method, **options):
    index = join_segments(further_segments(messages, [], embed, 0.7))
    return Archive(messages).search(query, budget, method, index and EmbeddedQuery(index, embed([query])[0]), **options)


def labels_after(vectors, labels, added, degrees):
    atoms = Atoms.restored(0.7, vectors, labels, float(np.cos(np.radians(degrees))))
    for vector in added:
        atoms.add(vector)
    return atoms.labels


def test_the_gate_tests_the_closest_member_and_not_the_centroid():
    # Each is 10 degrees from the last, and the fifth is 25 from the centroid of those before it.
    assert labels_after(at_angles(0), [0], at_angles(10, 20, 30, 40, 60), degrees=12) == [0, 0, 0, 0, 0, 5]


def test_only_the_atom_with_the_closest_centroid_is_a_candidate():
    # The first atom has a member 2 degrees away, but the second's centroid is closer, and fails the gate.
    assert labels_after(at_angles(-40, 40, 60), [0, 0, 2], at_angles(42), degrees=12) == [0, 0, 2, 3]


def test_the_older_atom_wins_a_tie():
    assert labels_after(at_angles(10, -10), [0, 1], at_angles(0), degrees=12) == [0, 1, 0]


def test_the_threshold_is_frozen_after_64_chunks_which_are_then_replayed():
    generator = np.random.default_rng(0)
    topics = generator.integers(4, size=200)
    vectors = unit(np.eye(32)[topics] + 0.05 * generator.normal(size=(200, 32))).astype(np.float32)
    atoms = Atoms(0.3)
    for vector in vectors[: CALIBRATION_CHUNKS - 1]:
        atoms.add(vector)
    assert (atoms.threshold, atoms.labels) == (None, list(range(63)))

    for vector in vectors[CALIBRATION_CHUNKS - 1 :]:
        atoms.add(vector)

    nearest = [max(vectors[:at] @ vectors[at]) for at in range(1, 64)]
    assert atoms.threshold == pytest.approx(np.quantile(nearest, 0.3))
    assert len(set(atoms.labels[:64])) < 50
    assert (topics[atoms.labels] == topics).all()


@pytest.mark.parametrize("stops", [[1, 2], [63, 64, 65], [40, 200, 200], [128, 301]])
def test_an_index_built_in_steps_is_the_one_built_at_once(stops):
    messages, segments, embedded = history(150), [], []
    for stop in [*sorted(stops), len(messages)]:
        made = further_segments(messages[:stop], segments, lambda texts: embedded.extend(texts) or embed(texts), 0.7)
        segments = segments + [IndexSegment.from_bytes(each.to_bytes(), "") for each in made]

    whole, stepped = join_segments(further_segments(messages, [], embed, 0.7)), join_segments(segments)

    assert (stepped.places, stepped.labels) == (whole.places, whole.labels)
    assert (stepped.vectors == whole.vectors).all()
    assert len(embedded) == len(whole.places)


@pytest.mark.parametrize("singular", [False, True])
def test_the_best_four_of_eight_atoms_come_before_their_other_members(singular):
    angles = [8 * atom + member / 10 for atom in range(9) for member in range(5)]
    index = DenseIndex([(at, 0) for at in range(45)], at_angles(*angles), [at // 5 * 5 for at in range(45)])

    order = index.by_atom(at_angles(-5)[0], singular=singular)

    assert order == [*(at for at in range(40) if at % 5 < 4), *range(4, 40, 5), *range(40, 45)]


def test_hits_are_grouped_by_atom_and_in_the_order_of_time_within_each():
    archive = Archive([user(text) for text in "abcd"])
    index = DenseIndex([(at, 0) for at in range(4)], at_angles(50, 20, 40, 0), [0, 1, 0, 1])

    hits = archive.search("z", 2000, "rsm", EmbeddedQuery(index, at_angles(0)[0]))

    assert [(hit.atom, hit.position) for hit in hits] == [(1, 1), (1, 3), (0, 0), (0, 2)]
    assert render_hits(hits).startswith("[atom 1: 1, 3]\n\n[message 1, user, offset 0, similar]\nb")


def test_a_chunk_that_does_not_fit_is_skipped_and_never_cut():
    assert [hit.text for hit in search([user("gale " * 90), user("gale at sea")], "gale", 80, "rsm")] == ["gale at sea"]


@given(
    st.lists(st.tuples(WORDS, st.integers(1, 40)), min_size=1, max_size=90),
    st.integers(1, 4000),
    st.sampled_from(["rsm", "dense", "recency", "fusion"]),
)
def test_what_is_packed_is_verbatim_and_fits_with_its_headings(repeated, budget, method):
    texts = [" ".join(words * times) for words, times in repeated]

    hits = search([user(text) for text in texts], "storm", budget, method)

    assert estimate_tokens(render_hits(hits)) <= budget
    assert all(texts[hit.position].startswith(hit.text, hit.offset) for hit in hits)
    atoms = [atom for atom, _ in groupby(hit.atom for hit in hits)]
    assert len(atoms) == len(set(atoms))


@pytest.mark.parametrize("method", ["bm25", "fusion", "rsm"])
def test_the_callers_own_count_of_tokens_is_obeyed(method):
    hits = search(history(40), "invoice", 1000, method, count=len)

    assert 500 < sum(len(hit.text) for hit in hits) <= 1000


def test_the_fusion_puts_exact_matches_first_and_adds_what_only_meaning_finds():
    messages = [user("a gale blew"), user("the storm passed at last"), user("invoice paid")]

    assert [(hit.position, hit.exact) for hit in search(messages, "storm", 2000, "fusion")] == [(1, True), (0, False)]
    assert [hit.position for hit in search(messages, "storm", 2000, "bm25")] == [1]


def test_the_nearest_chunk_is_not_crowded_out_by_those_that_both_rankings_half_like():
    messages = [user("gale"), *(user(f"the storm{'s' * at} the the calm") for at in range(1, 60))]
    index = DenseIndex([(at, 0) for at in range(60)], at_angles(0, *range(10, 69)), list(range(60)))

    assert Archive(messages).search("the wind", 300, "fusion", EmbeddedQuery(index, at_angles(0)[0]))[0].text == "gale"


def test_agreement_outranks_a_first_place_in_one_ranking():
    assert fuse([["a", "b"], ["c", "b"]]) == ["b", "a", "c"]


def test_the_agents_own_searches_are_not_found_by_meaning():
    lookup = {"id": "s", "function": {"name": "search_raw_history", "arguments": '{"query": "gale"}'}}
    messages = [user("a gale blew"), calls(lookup), result("s", "gale")]

    assert [hit.position for hit in search(messages, "storm", 2000, "rsm")] == [0]


def test_a_tools_reply_with_atoms_fits_its_budget():
    made = {"name": "search_raw_history", "arguments": {"query": "ok invoice"}}

    reply = run_tool(made, lambda: Archive(history(99)), 900, lambda _, *given: search(history(99), *given, "fusion"))

    assert "[atom " in reply
    assert estimate_tokens(reply) <= 900


@pytest.mark.parametrize("method", ["bm25", "fusion"])
def test_a_line_longer_than_a_chunk_comes_back_whole_for_its_words(method):
    line = ", ".join(f"berth{number}: ferry{number}" for number in range(60))
    messages = [*history(20), user(f"Report\n{line}\nEnd")]

    assert line in search(messages, " ".join(terms_of(line)[::-2]), 2000, method)[0].text
    assert line not in search(messages, "ferry1 ferry30 ferry59", 2000, method)[0].text
