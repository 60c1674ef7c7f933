"""Unmodified clients, with no header, against an upstream that translates or one that has their protocol."""

from itertools import pairwise

import pytest

from tests.support import agents
from tests.support.scripted_model import CHAT, Turn, history_of, prompt_of, tool_names

NUM_REPORTS = 48
SUMMARY_MARK = "[remory v"
CASES = [
    ("chat_only", agents.openai_chat, False),
    ("chat_only", agents.openai_responses, False),
    ("chat_only", agents.anthropic_messages, True),
    ("chat_only", agents.agents_sdk, True),
    ("chat_only", agents.pydantic_ai_agent, False),
    ("native", agents.openai_chat, True),
    ("native", agents.openai_responses, True),
    ("native", agents.anthropic_messages, False),
    ("native", agents.agents_sdk, False),
    ("native", agents.pydantic_ai_agent, True),
]


def looks_up_the_third_report(body):
    last = str(history_of(body)[-1])
    if "quince3x" in last:
        return Turn("It is quince3x.", thought="Found.")
    if "no room" in last:
        # A compaction is under way, and the agent's next call gets its room.
        return Turn(calls=[("read_report", {"step": NUM_REPORTS})])
    return Turn(calls=[("search_raw_history", {"query": "Report 3 ends"})], thought="I must search.")


def version_in(body):
    return prompt_of(body).partition(SUMMARY_MARK)[2].partition(" ")[0]


@pytest.mark.parametrize(("kind", "agent", "streams"), CASES)
def test_a_client_goes_to_three_times_the_window_and_recalls_what_was_folded(request, kind, agent, streams, session):
    gateway, upstream = request.getfixturevalue(kind)
    upstream.script = agents.reads_reports(NUM_REPORTS, then=looks_up_the_third_report)

    answer = agent(gateway.url, f"Check each report for {session}.", streams)

    prompts = upstream.answered
    assert sum(len(agents.read_report(step)) for step in range(NUM_REPORTS)) // 4 > 3 * upstream.context_tokens
    assert answer == "It is quince3x."
    assert all(f"Report {2 * turn} " in str(history_of(prompts[turn])[-2:]) for turn in range(1, NUM_REPORTS // 2))
    assert NUM_REPORTS // 2 + 2 <= len(prompts) < NUM_REPORTS
    assert tool_names(prompts[0]) == ["read_report"]
    assert tool_names(prompts[NUM_REPORTS // 2]) == ["read_report", "search_raw_history", "read_raw_history"]
    is_translated = {each["route"] for each in upstream.requests if "num_tokens" in each} == {CHAT}
    assert is_translated == (kind == "chat_only" or agent is agents.openai_chat)

    same_version = [
        pair for pair in pairwise(prompts[: NUM_REPORTS // 2 + 1]) if version_in(pair[0]) == version_in(pair[1])
    ]
    assert len(same_version) > NUM_REPORTS / 8
    for before, after in same_version:
        assert prompt_of(after).startswith(prompt_of(before))
