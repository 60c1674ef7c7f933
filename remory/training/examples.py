"""Examples, cut from conversations by the code that plans the service's own contexts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, takewhile

from remory.context.budget import Budget
from remory.context.fold import Fold, Marker
from remory.context.render import Prefix, Renderer, common_length, shared_length
from remory.context.repair import repair_prefix
from remory.errors import BudgetError, InvalidInputError
from remory.history.messages import SYSTEM_ROLES, Message, Tool, calls_of, text_of
from remory.history.shorten import clean_message, largest_fitting, shorten_message
from remory.history.turns import prefix_length
from remory.ledger.entries import LedgerText
from remory.model.config import CheckpointConfig
from remory.summary.checks import UnusableSummaryError
from remory.summary.task import SummaryTask
from remory.training.conversations import Conversation
from remory.training.options import Lengths

_MARKER = Marker.of("default", "example", 1, "")
_REPEAT = "\nRepeat the compressed text exactly."
_FRAMING_TOKENS = 64
_ROLE_TOKENS = 2


@dataclass(frozen=True, kw_only=True)
class Example:
    """Every list of ids but the first follows the prefix."""

    conversation: Conversation
    prefix_ids: list[int]
    shared_length: int = 0
    """How much of the prefix other tasks are likely to share."""
    history_ids: list[int]
    """All that was folded."""
    new_ids: list[int] = field(default_factory=list)
    """What was folded since the conversation's previous example."""
    summary_ids: list[int] = field(default_factory=list)
    """Empty in Stage I."""
    max_soft_tokens: int = 0
    continuation_ids: list[int]
    """What the student reads after the memory."""
    teacher_ids: list[int]
    target_ids: list[int]
    reply_starts: list[int] = field(default_factory=list)
    """Where in `history_ids` the assistant's turns begin, framing included."""


def take(groups: Iterable[list[Example]], limit: int | None) -> list[list[Example]]:
    """The first `limit` examples, still grouped by conversation."""
    taken: list[list[Example]] = []
    for group in filter(None, groups):
        taken.append(group[:limit])
        if limit is not None and (limit := limit - len(group)) <= 0:
            break
    return taken


@dataclass(frozen=True, kw_only=True)
class ExampleBuilder:
    renderer: Renderer
    config: CheckpointConfig
    context_limit: int
    lengths: Lengths
    summarise: Callable[[SummaryTask], str]
    skipped: Counter[str] = field(default_factory=Counter)

    def compactions(self, conversation: Conversation, spacing: int | None) -> list[Example]:
        """One example each time `spacing` more tokens have arrived, or with None the last turn alone."""
        if not conversation.messages:
            self.skipped["a document has no turns, and Stage II needs conversations"] += 1
            return []
        try:
            examples = list(self._compactions(conversation, spacing))
        except InvalidInputError:
            self.skipped["the actor's chat template refuses the conversation"] += 1
            return []
        if not examples:
            lengths = f"twice --room ({2 * self.lengths.room}) to --max-history ({self.lengths.max_history}) tokens"
            self.skipped[f"no usable assistant turn follows a history of {lengths}"] += 1
        return examples

    def reconstructions(self, conversation: Conversation) -> list[Example]:
        """Stage I: one passage for each document or conversation."""
        before, request = self.renderer.around_user_text(_REPEAT)
        messages = conversation.messages[prefix_length(conversation.messages) :]
        text = conversation.text or "\n".join(map(_plain_text, messages))
        longest = min(self.lengths.max_history, (self.context_limit - len(before) - len(request) - 1) // 2)
        if not (passage := self.renderer.encode(text)[:longest]):
            return []
        return [
            Example(
                conversation=conversation,
                prefix_ids=before,
                history_ids=passage,
                continuation_ids=request,
                teacher_ids=passage + request,
                target_ids=[*passage, self.config.layout.placeholder],
            )
        ]

    def explain_skips(self) -> str:
        return "; ".join(f"{count} x {reason}" for reason, count in self.skipped.most_common())

    def _compactions(self, conversation: Conversation, spacing: int | None) -> Iterator[Example]:
        messages, tools = self._with_task_shortened(conversation.messages), conversation.tools
        start = prefix_length(messages)
        opening_turns = repair_prefix(messages[:start], alternates=self.renderer.alternates)
        prefix = self.renderer.prefix([each.message for each in opening_turns], tools)
        shared = shared_length(prefix, messages[:start], tools)
        previous, due = None, 2 * self.lengths.room
        last_only = spacing is None or conversation.summary

        @cache
        def ids_before(position: int) -> list[int]:
            return prefix.ids_after(messages[start:position])

        replies = list(self._replies(messages, start, len(prefix.ids)))
        for reply, length in replies:
            if (last_only and reply != len(messages) - 1) or (not last_only and length < due):
                continue
            if not (planned := self._plan(messages[:reply], tools, prefix, conversation.summary, previous)):
                continue
            fold, room = planned
            teacher_ids = prefix.ids_after(messages[start:reply], for_reply=True)
            answered = prefix.ids_after(messages[start : reply + 1])
            continuation = prefix.ids_after(fold.continuation(messages[:reply]), for_reply=True)
            # Some templates open a reply otherwise than they write a finished one.
            opening = common_length(teacher_ids, answered)
            unwritten, targets = len(teacher_ids) - opening, answered[opening:]
            if (end := self.config.layout.placeholder) in targets[-3:-1]:
                targets = targets[: len(targets) - targets[::-1].index(end)]
            targets = targets[: self.lengths.max_targets]
            if unwritten >= len(continuation) or len(prefix.ids) + opening + len(targets) > self.context_limit:
                continue
            history_ids, framing = ids_before(fold.end), teacher_ids[len(ids_before(reply)) :]
            yield Example(
                conversation=conversation,
                prefix_ids=prefix.ids,
                shared_length=shared,
                history_ids=history_ids,
                new_ids=prefix.ids_after(messages[previous.end if previous else start : fold.end]),
                summary_ids=self.renderer.encode(fold.summary),
                max_soft_tokens=room,
                continuation_ids=continuation[: len(continuation) - unwritten],
                teacher_ids=teacher_ids[:opening],
                target_ids=targets,
                reply_starts=_starts(history_ids, [ids_before(at) for at, _ in replies if at < fold.end], framing),
            )
            previous, due = fold, length + (spacing or 0)

    def _replies(self, messages: list[Message], start: int, prefix_tokens: int) -> Iterator[tuple[int, int]]:
        """Each assistant turn within reach, with about how many tokens lie between the prefix and it."""
        reach = min(self.lengths.max_history, self.context_limit - prefix_tokens)
        sizes = (len(self.renderer.encode(_plain_text(message))) + 4 for message in messages[start:])
        lengths = takewhile(lambda length: length <= reach, accumulate(sizes, initial=0))
        for at, length in zip(range(start, len(messages)), lengths, strict=False):
            if messages[at]["role"] == "assistant" != messages[at - 1]["role"] and _plain_text(messages[at]):
                yield at, length

    def _plan(
        self, history: list[Message], tools: list[Tool], prefix: Prefix, given: str | None, previous: Fold | None
    ) -> tuple[Fold, int] | None:
        """The fold and the room for soft tokens, or None where the service would make no new ones."""
        try:
            budget = Budget(len(prefix.ids) + self.lengths.room, history, tools, self.renderer, self.config.layout)
            if budget.history_fits or budget.prefix.ids != prefix.ids:
                return None
            draft = budget.draft(
                folded_until=previous.end if previous else 0,
                node_rows=self.config.node_rows,
                ledger=LedgerText(history),
            )
            task = SummaryTask(
                prefix=prefix,
                history=budget.readable,
                start=previous.end if previous else draft.fold.start,
                end=draft.fold.end,
                previous=previous.written_summary if previous else None,
                target_tokens=min(draft.summary_target, self.context_limit // 4),
                checkpoint_prompt=self.config.summary.prompt,
            )
            if task.start == task.end:
                return None
            fold = budget.finish(draft, given or self.summarise(task), _MARKER)
        except (BudgetError, UnusableSummaryError) as error:
            self.skipped["the room is too small" if isinstance(error, BudgetError) else str(error)] += 1
            return None
        room = budget.soft_token_room(fold, _MARKER)
        if room < self.config.node_rows:
            self.skipped[f"a turn leaves no room for {self.config.node_rows} soft tokens"] += 1
            return None
        return fold, room

    def _with_task_shortened(self, messages: list[Message]) -> list[Message]:
        """The service gives the task at most as much as all that follows it. Teacher and student read the same."""
        messages = [
            each if each["role"] in SYSTEM_ROLES else clean_message(each, at) for at, each in enumerate(messages)
        ]
        start = prefix_length(messages)

        def opening(keep: int) -> list[Message]:
            return [
                message if message["role"] in SYSTEM_ROLES else shorten_message(message, keep, at)
                for at, message in enumerate(messages[:start])
            ]

        def fits(keep: int) -> bool:
            task = (_plain_text(message) for message in opening(keep) if message["role"] not in SYSTEM_ROLES)
            return sum(len(self.renderer.encode(text)) for text in task) <= self.lengths.room - _FRAMING_TOKENS

        return opening(largest_fitting(len(str(messages[:start])), fits) or 0) + messages[start:]


def _starts(history_ids: list[int], beginnings: list[list[int]], framing: list[int]) -> list[int]:
    """Where each of `beginnings` ends. If the template has since rewritten them, as Qwen's does, where replies open."""
    intact = [len(ids) for ids in beginnings if history_ids[: len(ids)] == ids]
    if len(intact) == len(beginnings) or not framing:
        return intact
    # Past the role, the framing of the newest reply may open a thought that earlier ones lack.
    role = framing[:_ROLE_TOKENS]
    return [at for at in range(len(history_ids)) if history_ids[at : at + len(role)] == role]


def _plain_text(message: Message) -> str:
    return "\n".join(filter(None, [text_of(message), *(f"{call.name} {call.arguments}" for call in calls_of(message))]))
