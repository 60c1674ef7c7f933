"""Faults that people reported against agents' compaction, with the default actor's tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from remory.context.render import Renderer
from remory.engine.checkpoint_names import starter_revision
from remory.evaluation.logs import read_runs
from remory.history.messages import calls_of, map_strings, parse_arguments, text_of
from remory.settings import DEFAULT_ACTOR
from remory.transcripts.files import read_transcript
from tests.support.contexts import MARKER, plan
from tests.support.paths import DATA, shared_file

EXPECTED = json.loads((DATA / "field" / "expected.json").read_text())
# The other cases need a summary server, the proxy or only a reader, and are tested with those.
CASES = [name for name, case in EXPECTED.items() if "budget" in case and "summariser_reply" not in case]


@pytest.fixture(scope="module")
def actor():
    return Renderer(AutoTokenizer.from_pretrained(DEFAULT_ACTOR, revision=starter_revision()))


def compacted(messages, tools, tokens, actor):
    """Return all the strings of the context as one text, and the share of the budget that it uses."""
    budget, fold = plan(messages, tokens, tools, summary=None, actor=actor, rows=0)
    context = fold.context(messages, MARKER)
    strings = []
    arguments = [parse_arguments(call.arguments) for message in context for call in calls_of(message)]
    map_strings([context, arguments], lambda text: strings.append(text) or text)
    return "\n".join(strings), budget.context_tokens(fold, MARKER, 0) / tokens


def real_run(file, task):
    runs = read_runs([shared_file(f"corpus/{file}.jsonl.gz")], warn=print)
    return max((run.messages for run in runs if run.task.endswith(task)), key=len)


@pytest.mark.parametrize("name", CASES)
def test_a_field_case_gives_its_expected_context(name, actor):
    case = EXPECTED[name]
    transcript = read_transcript(DATA / "field" / name)

    text, share = compacted(transcript.messages, transcript.tools, case["budget"], actor)

    assert share <= 1
    assert [each for each in case.get("in_context", ()) if each not in text] == []
    assert [each for each in case.get("not_in_context", ()) if each in text] == []
    if "if_then" in case:
        first, second = case["if_then"]
        assert text.rfind(first) <= text.rfind(second)


def test_the_ticket_and_the_file_about_to_be_edited_are_kept(actor):
    messages = real_run("claude-code-long", "8463c716")
    edits = [parse_arguments(call.arguments) for message in messages[88:] for call in calls_of(message)]
    old_texts = [edit["old_string"] for edit in edits if "old_string" in edit][:6]
    ticket = [line.strip() for line in text_of(messages[78]).splitlines() if len(line.strip()) > 30]

    text, share = compacted(messages[:88], [], 32_768, actor)

    assert 0.8 <= share <= 1
    assert [line for line in ticket if line not in text] == []
    assert [old for old in old_texts if old not in text] == []


def test_failures_that_were_mended_long_ago_are_gone(actor):
    text, share = compacted(real_run("pi-long", "before-compaction")[:898], [], 32_768, actor)
    lines = text.splitlines()

    assert 0.8 <= share <= 1
    assert sum(line.startswith(("- failed", "- worked after")) or "(failed)" in line for line in lines) < 13


def test_the_agents_conclusion_and_its_stash_pop_are_kept(actor):
    text, share = compacted(real_run("mini-swe-agent-swebench", "sympy__sympy-13091")[:222], [], 16_000, actor)

    assert 0.8 <= share <= 1
    assert "unrelated" in text.partition("#90 you said")[2].partition("\n#")[0]
    assert "git stash pop" in text
