"""Signed reasoning comes back in a context, and changes no hash and no earlier version."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from remory.context.fold import Fold, Replacement
from remory.errors import InvalidInputError
from remory.history.chain import hash_chain, hash_message
from remory.history.checks import check_messages
from remory.store.memory import StoredMemory
from remory.store.records import Manifest, Segment, Span
from remory.tensors import SOFT_TOKENS, save_tensors
from remory.transcripts.files import read_transcript
from tests.support import logs
from tests.support.contexts import MARKER, plan
from tests.support.logs import CALL, LOGS, OPENAI, THINKING, THOUGHT, TOOL_USE, says, text
from tests.support.paths import DATA

SIGNED = THINKING | {"signature": "SIG"}
REDACTED = {"type": "redacted_thinking", "data": "SECRET"}
ITEM = {"type": "reasoning", "id": "rs_1", "summary": text(THOUGHT, "summary_text"), "encrypted_content": "SECRET"}
SDK_CALL = {"type": "tool-call", **logs.SDK_CALL}
STORED = next((DATA / "releases" / "30f2c72" / "bucket").rglob("manifests/*")).read_bytes()


def sdk_reasoning(**options):
    return {"type": "reasoning", "text": THOUGHT, "providerOptions": options}


def step(number):
    call_id = f"c{number}"
    return [
        says("assistant", [THINKING | {"signature": f"SIG-{number}"}, TOOL_USE | {"id": call_id}]),
        says("user", [logs.tool_result(call_id, "OK")]),
    ]


SUBMITTED = [says("user", "Go"), *step(1), *step(2)]
GROWN = [*SUBMITTED, *step(3)]


def folded(replacements=()):
    return Fold(start=1, end=3, summary="So far.", instructions=None, replacements=list(replacements))


def memory_of(fold, *, is_new=True):
    """A version that covers the first three messages, written by this release or by an earlier one."""
    chain = hash_chain(check_messages(SUBMITTED))
    changes = {"fold": fold, "covers": Span(count=3, chain=chain[3]), "context_prefix_chain": chain[1]}
    fields = dict(Manifest.from_bytes(STORED, "key")) | changes
    if is_new:
        del fields["returns_signed_reasoning"]
    manifest = Manifest.from_bytes(Manifest(**fields).to_bytes(), "key")
    tensor = save_tensors({SOFT_TOKENS: np.zeros((0, 4), np.float32)})
    return StoredMemory(SimpleNamespace(read_tensor=lambda _: tensor, raw_history=list), manifest)


def signatures_in(context):
    return [block["signature"] for message in context for block in message.get("thinking_blocks", ())]


def handed_out(messages):
    return folded().repaired(check_messages(messages))


def test_the_open_turn_of_the_field_case_has_its_thinking_and_signature():
    messages = check_messages(json.loads((DATA / "field" / "thinking-signature.json").read_text())["messages"])
    _, fold = plan(messages, 2000)
    reply = fold.context(messages, MARKER)[-2]

    assert reply["thinking_blocks"] == [
        {"type": "thinking", "thinking": "Next is thyme.", "signature": "SIG-EXAMPLE-19"}
    ]
    assert reply["reasoning_details"] == [
        {
            "type": "reasoning.text",
            "text": "Next is thyme.",
            "signature": "SIG-EXAMPLE-19",
            "format": "anthropic-claude-v1",
        }
    ]


@pytest.mark.parametrize(
    ("messages", "field", "value"),
    [
        ([says("assistant", [SIGNED, REDACTED, TOOL_USE])], "thinking_blocks", [SIGNED, REDACTED]),
        ([says("assistant", [SIGNED], tool_calls=[CALL])], "thinking_blocks", [SIGNED]),
        ([{"type": "ai", "content": [SIGNED, TOOL_USE]}], "thinking_blocks", [SIGNED]),
        (logs.CONVERSE[1:2], "thinking_blocks", [SIGNED]),
        (
            [says("assistant", [{"reasoningContent": {"redactedContent": b"ABC"}}, {"text": "Hi"}])],
            "thinking_blocks",
            [REDACTED | {"data": "QUJD"}],
        ),
        ([says("assistant", [sdk_reasoning(anthropic={"signature": "SIG"}), SDK_CALL])], "thinking_blocks", [SIGNED]),
        ([ITEM, logs.RESPONSES[2]], "reasoning_items", [ITEM]),
        ([ITEM | {"summary": []}, logs.RESPONSES[2]], "reasoning_items", [ITEM | {"summary": []}]),
        (
            [says("assistant", [sdk_reasoning(openai={"itemId": "rs_1", "reasoningEncryptedContent": "SECRET"})])],
            "reasoning_items",
            [ITEM],
        ),
        (
            [says("assistant", [sdk_reasoning(google={"thoughtSignature": "SIG"})])],
            "provider_specific_fields",
            {"thought_signatures": ["SIG"]},
        ),
    ],
)
def test_each_providers_reasoning_is_written_for_gateways_and_read_back(messages, field, value):
    [reply] = handed_out(messages)

    assert (reply[field], "signed_reasoning" in reply) == (value, False)
    assert check_messages([reply]) == check_messages(messages)


def test_geminis_signature_goes_with_its_call(tmp_path):
    (tmp_path / "log").write_text(json.dumps(LOGS["gemini"]))
    history = read_transcript(tmp_path / "log").messages
    context = handed_out(history)
    [call] = context[1]["tool_calls"]

    assert call["extra_content"]["google"] == call["provider_specific_fields"] == {"thought_signature": "SIG"}
    assert context[1]["reasoning_details"] == [
        {"type": "reasoning.encrypted", "data": "SIG", "id": call["id"], "format": "google-gemini-v1"}
    ]
    assert check_messages(context)[1] == history[1]


@pytest.mark.parametrize(
    ("api", "signature", "field", "value"),
    [
        ("anthropic-messages", "SIG", "thinking_blocks", SIGNED),
        ("openai-responses", json.dumps(ITEM), "reasoning_items", ITEM),
    ],
)
def test_pis_one_field_is_read_as_its_provider_meant_it(tmp_path, api, signature, field, value):
    reply = says("assistant", [THINKING | {"thinkingSignature": signature}], api=api, stopReason="stop")
    (tmp_path / "log").write_text(json.dumps([logs.pi("1", None, reply)]))

    assert handed_out(read_transcript(tmp_path / "log").messages)[0][field] == [value]


def test_a_signature_changes_neither_the_hashes_nor_where_replies_are_split():
    answer = logs.RESPONSES[4]
    secret = ITEM | {"summary": []}
    signed = [
        says("assistant", [SIGNED, TOOL_USE]),
        says("assistant", [REDACTED]),
        OPENAI[0],
        answer,
        secret,
        logs.RESPONSES[2],
    ]
    unsigned = [OPENAI[1], OPENAI[0], answer, logs.RESPONSES[2]]

    assert hash_chain(check_messages(signed)) == hash_chain(check_messages(unsigned))


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_blocks": [SIGNED]},
        {"reasoning_details": [{"type": "reasoning.text", "text": THOUGHT, "format": "anthropic-claude-v1"}]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "S", "id": "x", "format": "google-gemini-v1"}]},
    ],
)
def test_a_gateways_own_fields_are_hashed_and_come_back_as_they_were(fields):
    message = OPENAI[1] | fields

    assert check_messages([message]) == handed_out([message]) == [message]
    assert hash_message(message) != hash_message(OPENAI[1])


@pytest.mark.parametrize(("fold", "kept"), [(folded(), ["SIG-2", "SIG-3"]), (None, ["SIG-1", "SIG-2", "SIG-3"])])
def test_only_a_new_version_signs_what_it_keeps_and_what_is_appended(fold, kept):
    for is_new in (True, False):
        memory = memory_of(fold, is_new=is_new)
        context = memory.apply(check_messages(GROWN))
        extended = memory.apply(check_messages([*memory.apply(check_messages(SUBMITTED)), *step(3)]))

        assert signatures_in(context) == (kept if is_new else [])
        assert extended == context
        assert "signed_reasoning" not in json.dumps(context)
        assert ("SIG" in json.dumps(context)) == is_new


@pytest.mark.parametrize("fold", [folded(), None])
def test_vllm_is_sent_no_signatures(fold):
    memory = memory_of(fold)

    assert "SIG" not in json.dumps(memory.for_vllm(memory.apply(check_messages(GROWN)), [], None))


def test_a_resubmitted_context_leads_back_to_the_same_history():
    history = check_messages(GROWN)
    context = folded().context(history, MARKER)

    assert folded().unfold(context, 1, history[:5]) == history
    assert folded().unfold(check_messages(context), 1, history[:5]) == history


@pytest.mark.parametrize(("reasoning", "blocks"), [("Try", [THINKING | {"signature": "SIG-2"}]), (None, None)])
def test_a_shortened_reply_keeps_its_signed_text_whole_unless_it_drops_its_reasoning(reasoning, blocks):
    history = check_messages(SUBMITTED)
    shorter = history[3] | {"reasoning_content": reasoning}
    fold = folded([Replacement(position=3, original_sha256=hash_message(history[3]), message=shorter)])

    assert fold.context(history, MARKER)[2].get("thinking_blocks") == blocks
    assert "SIG" not in fold.model_dump_json()


def test_the_archive_keeps_signatures_outside_the_messages_that_an_older_release_hashes():
    segment = Segment(after=Span(count=0, chain="0"), messages=check_messages(SUBMITTED))

    assert "SIG" not in json.dumps(json.loads(segment.to_bytes())["messages"])
    assert Segment.from_bytes(segment.to_bytes(), "key") == segment


def test_a_malformed_annotation_is_refused():
    with pytest.raises(InvalidInputError, match="signed_reasoning is not a list of objects"):
        check_messages([OPENAI[1] | {"signed_reasoning": ["SIG"]}])
