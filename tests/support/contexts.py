"""Planning a context without services, and the rules that every context must meet."""

import json
from functools import cache

from remory.context.budget import Budget
from remory.context.fold import Marker, split_context
from remory.context.render import Renderer
from remory.history.messages import text_of
from remory.summary.extractive import summarise_extractively, written_part
from remory.summary.task import SummaryTask
from tests.support.histories import user
from tests.support.tokenizers import tiny_tokenizer

MARKER = Marker.of("tenant", "session", 3, "chain")
NODE_ROWS = 16


@cache
def renderer(template="tools"):
    return Renderer(tiny_tokenizer(template))


def plan(
    messages, tokens, tools=(), summary="So far, so good.", template="tools", parent=None, actor=None, rows=NODE_ROWS
):
    """With `summary=None` the summary is extractive. `actor` is a renderer in place of the tiny one.

    The context leaves room for one node of `rows` soft tokens, if it can.
    """
    actor = actor or renderer(template)
    budget = Budget(tokens, messages, list(tools), actor, actor.derive_layout())
    if budget.history_fits:
        return budget, None
    draft = budget.draft(
        folded_until=parent.end if parent else 0,
        node_rows=rows,
        summary=summary or written_part(parent.written_summary if parent else ""),
    )
    task = SummaryTask(
        prefix=budget.prefix,
        history=budget.masked,
        start=parent.end if parent else draft.fold.start,
        end=draft.fold.end,
        previous=parent.written_summary if parent else None,
        target_tokens=draft.summary_target,
    )
    fold = budget.add_summary(draft, summary or summarise_extractively(task), MARKER)
    num_rows = rows if budget.soft_token_room(draft, fold, MARKER) >= rows else 0
    return budget, budget.fill(draft, fold, MARKER, num_rows)


def check_conversation(context):
    """OpenAI's rules, and those of the stricter templates."""
    roles = [message["role"] for message in context]
    assert "user" in roles
    assert not {"system", "developer"} & set(roles[1:])
    waiting = []
    for message in context:
        assert not message.keys() & {"is_error", "exit_code", "origin"}
        if message["role"] == "tool":
            assert message["tool_call_id"] in waiting
            waiting.remove(message["tool_call_id"])
            continue
        assert waiting == []
        waiting = [each["id"] for each in message.get("tool_calls") or ()]
    return waiting


def check_context(messages, budget, fold):
    context = fold.context(messages, MARKER)
    prefix, summary_at = split_context(context, MARKER)
    as_text = len(budget.prefix.ids) + len(budget.prefix.ids_after(context[len(prefix) :], for_reply=True))
    assert as_text <= budget.context_tokens(fold, MARKER, 0) <= budget.tokens

    if system := [text_of(message) for message in messages[: fold.start] if message["role"] == "system"]:
        assert context[0] == {"role": "system", "content": "\n\n".join(system)}
    running = check_conversation(context)
    if last_calls := messages[-1].get("tool_calls"):
        assert running == [each["id"] for each in last_calls]
    for each in (each for message in context for each in message.get("tool_calls") or ()):
        assert isinstance(json.loads(each["function"]["arguments"]), dict)
    json.dumps(context[1:], ensure_ascii=False).encode("utf-8")

    assert fold.repaired(context[summary_at + 1 :]) == context[summary_at + 1 :]
    later = [user("And one more thing.")]
    assert fold.unfold(context + later, summary_at, messages) == messages + later
    return context
