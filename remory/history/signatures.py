"""Signed or encrypted reasoning, which a provider wants back with the turn that it belongs to.

A history carries it in an annotation, as a list of entries like OpenRouter's `reasoning_details`.
A context carries it in the fields that OpenAI-compatible gateways read.
"""

from typing import Any

from remory.history.messages import SIGNED_REASONING, Message, valid_unicode

Detail = dict[str, str]

_ANTHROPIC = "anthropic-claude-v1"
_OPENAI = "openai-responses-v1"
_GEMINI = "google-gemini-v1"
_TEXT = "reasoning.text"
_SUMMARY = "reasoning.summary"
_ENCRYPTED = "reasoning.encrypted"
_MESSAGE_FIELDS = (
    "reasoning_details",
    "thinking_blocks",
    "reasoning_items",
    "provider_specific_fields",
)
_CALL_FIELDS = ("extra_content", "provider_specific_fields")


def signed_thinking(thought: str, signature: str) -> list[Detail]:
    """Describe a thinking block of Anthropic's or Bedrock's. An unsigned one gives nothing."""
    if not signature:
        return []
    text = valid_unicode(thought)
    return [{"type": _TEXT, "text": text, "signature": signature, "format": _ANTHROPIC}]


def redacted_thinking(data: str) -> list[Detail]:
    """Describe thinking that Anthropic or Bedrock encrypted."""
    return [{"type": _ENCRYPTED, "data": data, "format": _ANTHROPIC}] if data else []


def encrypted_reasoning(item_id: str, summaries: list[str], data: str) -> list[Detail]:
    """Describe a reasoning item of the Responses API: its summaries, and then its secret."""
    if not data:
        return []
    details = [{"type": _SUMMARY, "summary": valid_unicode(each)} for each in summaries if each]
    details.append({"type": _ENCRYPTED, "data": data})
    named = {"id": item_id} if item_id else {}
    return [detail | named | {"format": _OPENAI} for detail in details]


def thought_signature(signature: str, call_id: str = "") -> list[Detail]:
    """Describe Gemini's signature of a call, or else of the reply's text."""
    if not signature:
        return []
    named = {"id": call_id} if call_id else {}
    return [{"type": _ENCRYPTED, "data": signature, **named, "format": _GEMINI}]


def is_list_of_details(value: Any) -> bool:
    """Tell whether a value has the annotation's shape: a list of objects whose fields are text."""
    return isinstance(value, list) and all(
        isinstance(detail, dict) and all(isinstance(field, str) for field in detail.values())
        for detail in value
    )


def without_signatures(message: Message) -> Message:
    """Drop the annotation, and keep the others."""
    return _without(message, (SIGNED_REASONING,))


def signatures_as_fields(message: Message) -> Message:
    """Replace the annotation by OpenRouter's field and by LiteLLM's.

    Both are written, since we cannot know which gateway the agent calls. A message that has such
    fields of its own keeps those instead.
    """
    details = message.get(SIGNED_REASONING)
    plain = without_signatures(message)
    if not details or _has_gateway_fields(message):
        return plain
    written = plain | {"reasoning_details": details} | _litellm_fields(details)
    if message.get("tool_calls"):
        written["tool_calls"] = [_signed_call(call, details) for call in message["tool_calls"]]
    return written


def signatures_from_fields(message: Message) -> Message:
    """Undo `signatures_as_fields`, so that a message has the same hash when it comes back.

    A gateway writes its own fields only. Such a message stays as it is, since they are hashed.
    """
    details = message.get("reasoning_details")
    if not details or not is_list_of_details(details):
        return message
    annotated = _without(message, _MESSAGE_FIELDS) | {SIGNED_REASONING: details}
    if message.get("tool_calls"):
        annotated["tool_calls"] = [_without(call, _CALL_FIELDS) for call in message["tool_calls"]]
    has_both_forms = without_signatures(annotated) != _without(message, ("reasoning_details",))
    is_ours = has_both_forms and signatures_as_fields(annotated) == message
    return annotated if is_ours else message


def _has_gateway_fields(message: Message) -> bool:
    calls = message.get("tool_calls") or []
    in_calls = any(key in call for call in calls for key in _CALL_FIELDS)
    return in_calls or any(message.get(key) is not None for key in _MESSAGE_FIELDS)


def _litellm_fields(details: list[Detail]) -> Message:
    fields: Message = {}
    blocks = [_thinking_block(each) for each in details if each.get("format") == _ANTHROPIC]
    if blocks:
        fields["thinking_blocks"] = blocks
    items = _reasoning_items([each for each in details if each.get("format") == _OPENAI])
    if items:
        fields["reasoning_items"] = items
    of_text = [each for each in details if each.get("format") == _GEMINI and "id" not in each]
    if of_text:
        signatures = [each.get("data", "") for each in of_text]
        fields["provider_specific_fields"] = {"thought_signatures": signatures}
    return fields


def _thinking_block(detail: Detail) -> Detail:
    if "data" in detail:
        return {"type": "redacted_thinking", "data": detail["data"]}
    thought = detail.get("text", "")
    return {"type": "thinking", "thinking": thought, "signature": detail.get("signature", "")}


def _reasoning_items(details: list[Detail]) -> list[Message]:
    items: list[Message] = []
    summary = []
    for detail in details:
        if "data" not in detail:
            summary.append({"type": "summary_text", "text": detail.get("summary", "")})
            continue
        named = {"id": detail["id"]} if "id" in detail else {}
        secret = {"encrypted_content": detail["data"]}
        items.append({"type": "reasoning", **named, "summary": summary, **secret})
        summary = []
    return items


def _signed_call(call: Message, details: list[Detail]) -> Message:
    """Add Gemini's signature where Google's own endpoint reads it, and where LiteLLM does."""
    for detail in details:
        if detail.get("format") == _GEMINI and detail.get("id", "") == call.get("id"):
            signed = {"thought_signature": detail.get("data", "")}
            return call | {"extra_content": {"google": signed}, "provider_specific_fields": signed}
    return call


def _without(fields: Message, keys: tuple[str, ...]) -> Message:
    return {key: value for key, value in fields.items() if key not in keys}
