"""Notes of the agent's plan: its todo list as it last stood, and the latest plan that it wrote."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from remory.context.notes.note import Fragment, Note, Section, fading, paragraphs, prose
from remory.context.notes.working_set import Step
from remory.history.shorten import one_line

_OPEN_ITEM = 150.0
_CLOSED_ITEM = 1.5
_WRITTEN_PLAN = 8.0
_LONGEST_ITEM = 400

_PLANNING_TOOL = re.compile(
    r"todo|to_do|checklist|task_?(?:tracker|create|update|list)|(?:update|set|write|create)_?plan"
    r"|plan_?mode",
    re.IGNORECASE,
)
_TEXT_KEYS = ("content", "step", "title", "subject", "task", "text", "description")
_CLOSED = ("completed", "complete", "done", "cancelled", "canceled", "deleted", "x")
_CHECKBOX = re.compile(r"^[ \t]*(?:[-*] |\d+\. )?\[([ xX-])\] +(.+)", re.MULTILINE)
_NEW_ID = re.compile(r"#(\w+)")


class _Item(NamedTuple):
    text: str
    status: str


def is_planning(step: Step) -> bool:
    """Tell whether a step only keeps the agent's plan, so that its note is made here."""
    if not _PLANNING_TOOL.search(step.exchange.call.name) or step.status == "failed":
        return False
    return bool(_whole_list(step) or _written_plan(step) or _is_one_item(step))


def plan_notes(steps: Sequence[Step], ages: Sequence[int]) -> Iterator[Note]:
    items: dict[str, _Item] = {}
    listed_at = 0
    written: Step | None = None
    for step in filter(is_planning, steps):
        if _written_plan(step):
            written = step
            continue
        # A list that is changed item by item is whole in no one message.
        if not items or (_whole_list(step) and not step.arguments.get("merge")):
            listed_at = step.exchange.call_at
        items = _updated(items, step)

    if written:
        at = written.exchange.call_at
        weight = _WRITTEN_PLAN * fading(ages[at], 40)
        body = prose(_written_plan(written), weight, half_length=2000)
        heading = Fragment(f"- (#{at}) ")
        yield Note(
            section=Section.PLAN, position=at, heading=heading, body=body, offers=paragraphs(body)
        )
    for index, item in enumerate(items.values()):
        weight = _CLOSED_ITEM * fading(ages[listed_at], 20)
        if item.status.lower() not in _CLOSED:
            weight = _OPEN_ITEM * fading(index, 20)
        line = Fragment(
            f"- [{one_line(item.status, 20)}] {one_line(item.text, _LONGEST_ITEM)}", weight
        )
        yield Note(section=Section.PLAN, position=listed_at, heading=line, offers=[[line]])


def _updated(items: dict[str, _Item], step: Step) -> dict[str, _Item]:
    changes = _whole_list(step)
    if changes and not step.arguments.get("merge"):
        items = {}
    if not changes:
        created = _NEW_ID.search(step.output)
        new_id = created[1] if created else f"new {len(items)}"
        changes = [{"id": step.arguments.get("taskId", new_id), **step.arguments}]
    for index, fields in enumerate(changes):
        key = str(fields.get("id", index))
        earlier = items.get(key, _Item("", "pending"))
        texts = (fields[name] for name in _TEXT_KEYS if isinstance(fields.get(name), str))
        is_ticked = fields.get("done") is True or fields.get("completed") is True
        status = "done" if is_ticked else str(fields.get("status") or earlier.status)
        text = next(texts, earlier.text)
        if text:
            items[key] = _Item(text, status)
    return items


def _whole_list(step: Step) -> list[dict[str, Any]]:
    """Return the items of a list that the call gives as JSON or as Markdown's checkboxes."""
    for key, value in step.arguments.items():
        if isinstance(value, list) and value and not _is_one_item(step):
            return [each if isinstance(each, dict) else {"text": str(each)} for each in value]
        if isinstance(value, str) and key != "plan" and not _is_one_item(step):
            boxes = _CHECKBOX.findall(value)
            if boxes:
                return [{"text": text, "done": mark in "xX"} for mark, text in boxes]
    return []


def _is_one_item(step: Step) -> bool:
    return "taskId" in step.arguments or "subject" in step.arguments


def _written_plan(step: Step) -> str:
    plan = step.arguments.get("plan")
    return plan if isinstance(plan, str) else ""
