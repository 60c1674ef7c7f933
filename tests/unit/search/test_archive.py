import base64
import json
import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.errors import InvalidInputError
from remory.history.estimate import estimate_tokens
from remory.history.messages import valid_unicode
from remory.search.archive import Archive, ArchiveCache
from tests.support.histories import assistant, call, calls, history, result, user
from tests.support.paths import DATA

AWKWARD = DATA / "awkward"
EXPECTED = json.loads((AWKWARD / "expected.json").read_text())
BASE64 = base64.b64encode(random.Random(0).randbytes(900)).decode()
TRICKY = st.text('aB7_ -.*[(\\"/\nnu\0İΣς港😀\ud83d', max_size=30)


def awkward(name):
    return json.loads((AWKWARD / name).read_text())["messages"]


def positions(texts, query):
    return [hit.position for hit in Archive([user(text) for text in texts]).search(query)]


@pytest.mark.parametrize(
    ("name", "query"),
    [
        *((name, query) for name, expected in EXPECTED.items() for query in expected.get("retrievable", ())),
        ("oversized-tool-result.json", "rejected"),
    ],
)
def test_the_first_hit_in_an_awkward_history_is_the_original_text(name, query):
    messages = awkward(name)

    hit = Archive(messages).search(query)[0]

    original = messages[hit.position]
    assert query in hit.text
    assert (hit.role, hit.exact) == (original["role"], True)
    assert valid_unicode(original["content"]).startswith(hit.text, hit.offset)


@pytest.mark.parametrize("name", EXPECTED)
def test_every_message_is_read_back_as_it_was(name):
    archive = Archive(awkward(name))

    assert [archive.read(position) for position in range(len(archive))] == awkward(name)


@pytest.mark.parametrize(("query", "budget"), [("rejected", 2000), ("rejected", 80), ("which one was rejected", 150)])
def test_a_hit_in_a_long_log_shows_the_whole_line(query, budget):
    messages = awkward("oversized-tool-result.json")
    (line,) = (line for line in messages[-1]["content"].splitlines() if "rejected" in line)

    hits = Archive(messages).search(query, budget)

    assert any(line[line.index("rejected") :] in hit.text for hit in hits)
    assert all(len(hit.text) < 600 for hit in hits)


def test_a_hit_in_one_huge_line_is_the_passage_round_the_match():
    (hit,) = Archive([user("x" * 499_995 + "ticket#4471" + "y" * 368_000)]).search("ticket#4471")

    assert (hit.text, hit.offset) == ("x" * 250 + "ticket#4471" + "y" * 250, 499_745)


def test_the_closer_match_ranks_first():
    texts = ["at berth QX-7.", "at berth qx-7.", "at berth QX-71.", "QX QX 7 7", "nothing", "only 7 of them are left"]

    assert positions(texts, "QX-7") == [0, 1, 2, 3, 5]


def test_a_rare_word_outweighs_a_common_one_and_the_newer_wins_a_tie():
    assert positions(["the gale", "the the", "the calm", "the calm"], "gale, the") == [0, 1, 3, 2]


def test_one_long_log_does_not_crowd_out_other_messages():
    assert set(positions(["set the timeout to five", "timeout\n" * 5000], "timeout")[:2]) == {0, 1}


@pytest.mark.parametrize("query", ["tide table", "TideTable loader", "tide_table"])
def test_identifiers_are_found_by_their_words(query):
    assert set(positions(["loadTideTable()", "unrelated", "src/tide_table.py"], query)) == {0, 2}


@pytest.mark.parametrize("query", [".*", "[(", "a|b", "\\d+", "$?", "{}"])
def test_a_query_is_never_a_pattern(query):
    assert positions(["xyz 123", f"ran {query} once"], query) == [1]


@pytest.mark.parametrize(
    ("query", "position"),
    [("泊位", 1), ("渡轮为什么取消", 1), ("轮", 1), ("欠航の理由", 2), ("운항 취소", 3), ("ＱＸ", 1), ("ยกเลิก", 4)],  # noqa: RUF001
)
def test_scripts_without_spaces_are_searched(query, position):
    texts = ["今天天气很好", "因大风渡轮在QX泊位被取消", "強風のため欠航します", "운항이 취소되었다", "เรือถูกยกเลิกแล้ว"]

    assert positions(texts, query)[0] == position


@pytest.mark.parametrize("query", ['grep "a b" C:\\new', "one\ntwo", "泊位 😀", 'grep \\"a b\\"'])
def test_text_is_found_through_json_escapes_and_returned_as_stored(query):
    made = call("c1", 'grep "a b" C:\\new; echo one\ntwo 泊位 😀')

    hit = Archive([user("Go."), calls(made)]).search(query)[0]

    assert (hit.position, hit.text, hit.exact) == (1, made["function"]["arguments"], True)


def test_ids_reasoning_and_the_addresses_of_images_are_searched():
    image = {"type": "image_url", "image_url": {"url": "https://example.org/map.png"}}
    thought = assistant("Done.") | {"reasoning_content": "Perhaps the tide."}
    archive = Archive([user([image]), calls(call("call_9", "ls")), result("call_9", "ok"), thought])

    found = {query: {hit.position for hit in archive.search(query)} for query in ("map.png", "call_9", "tide")}

    assert found == {"map.png": {0}, "call_9": {1, 2}, "tide": {3}}


@pytest.mark.parametrize("data", [BASE64, f"data:image/png;base64,{BASE64}"], ids=["bare", "data URL"])
def test_base64_is_neither_found_nor_shown(data):
    text = f"before {data} after"
    archive = Archive([user(text), user([{"type": "image_url", "image_url": {"url": data}}]), calls(call("c", data))])

    assert archive.search(BASE64[100:140]) == []
    assert [(hit.text, hit.offset) for hit in archive.search("after")] == [(" after", len(text) - 6)]


def test_the_agents_own_searches_rank_after_what_they_found():
    lookup = {"id": "s", "function": {"name": "search_raw_history", "arguments": '{"query": "QX-7"}'}}
    archive = Archive([user("The ferry was sent to QX-7 late on Monday night."), calls(lookup), result("s", "QX-7")])

    assert archive.search("QX-7")[0].position == 0


@given(st.lists(TRICKY, min_size=1, max_size=4), TRICKY.filter(str.strip), st.integers(0, 60))
def test_whatever_was_written_is_found(noise, query, repeats):
    before = "".join(noise) * repeats
    archive = Archive([user(before + query + before), calls(call("c", query))])

    hits = [hit for hit in archive.search(query, 10**6) if hit.exact]

    assert {hit.position for hit in hits} == {0, 1}


@given(
    st.lists(st.tuples(TRICKY, st.integers(1, 80)), min_size=1, max_size=5),
    TRICKY.filter(str.strip),
    st.integers(1, 3000),
)
def test_hits_are_verbatim_apart_and_within_the_budget(repeated, query, budget):
    texts = [(text + query) * times for text, times in repeated]

    hits = Archive([user(text) for text in texts]).search(query, budget)

    assert hits or budget < 4
    assert sum(estimate_tokens(hit.text) for hit in hits) <= budget
    assert all(valid_unicode(texts[hit.position]).startswith(hit.text, hit.offset) for hit in hits)
    for first, second in combinations(sorted(hits, key=lambda hit: hit.offset), 2):
        assert first.position != second.position or first.offset + len(first.text) <= second.offset


@pytest.mark.parametrize(("text", "tokens"), [("the ferry", 3), ("20:40", 5), ("港", 3), ("        x", 3), ("", 0)])
def test_the_estimate_charges_digits_and_other_scripts_in_full(text, tokens):
    assert estimate_tokens(text) == tokens


@pytest.mark.parametrize("query", ["", " \n", None, 7])
def test_a_query_must_be_text(query):
    with pytest.raises(InvalidInputError, match="query must be some text"):
        Archive(history(1)).search(query)


@pytest.mark.parametrize("position", [-1, 4, True, "1", 1.0, None])
def test_a_bad_position_is_refused_with_the_range(position):
    with pytest.raises(InvalidInputError, match="from 0 to 3"):
        Archive(history(1)).read(position)


def test_changing_what_was_read_does_not_change_the_archive():
    archive = Archive(history(1))

    archive.read(2)["tool_calls"].clear()

    assert archive.read(2) == history(1)[2]


@pytest.mark.parametrize(
    ("limits", "uses", "downloads"),
    [
        ({}, "a1 b1 a1 a2 a2", "a1 b1 a2"),
        ({"max_archives": 2}, "a1 b1 a1 c1 a1 b1", "a1 b1 c1 b1"),
        ({"max_characters": 1}, "a1 a1 b1 a1", "a1 b1 a1"),
    ],
)
def test_the_cache_keeps_the_histories_used_last(limits, uses, downloads):
    cache, loaded = ArchiveCache(**limits), []

    for use in uses.split():
        archive = cache.get(use[0], use[1], lambda use=use: loaded.append(use) or [user(use)])
        assert archive.read(0) == user(use)

    assert loaded == downloads.split()
