"""Cutting conversations into examples, with the code that plans the service's own contexts."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, takewhile
from typing import NamedTuple

from remory.context.budget import Budget
from remory.context.fold import Fold, Marker
from remory.context.render import Prefix, Renderer, common_length, shared_length
from remory.context.repair import repair_prefix
from remory.errors import BudgetError, InvalidInputError
from remory.history.messages import SYSTEM_ROLES, Message, Tool, calls_of, map_strings, text_of
from remory.history.secrets import secret_masker
from remory.history.shorten import clean_message, largest_fitting, shorten_message
from remory.history.turns import prefix_length
from remory.model.config import CheckpointConfig
from remory.summary.checks import UnusableSummaryError
from remory.summary.extractive import summarise_extractively
from remory.summary.task import SummaryTask
from remory.training.conversations import Conversation
from remory.training.examples import Example
from remory.training.options import Lengths

_MARKER = Marker.of("default", "example", 1, "")
REFUSED = "the actor's chat template refuses the conversation"
# Estimates of what a chat template puts around the task, and around any one message.
_TASK_FRAMING_TOKENS = 64
_MESSAGE_FRAMING_TOKENS = 4
_ROLE_TOKENS = 2
_NEXT_REPLIES = 5


class _Plan(NamedTuple):
    fold: Fold
    num_rows: int
    text_only_ids: list[int]


@dataclass(frozen=True, kw_only=True)
class ExampleBuilder:
    """Makes examples of the assistant's turns for one actor, and counts what it has to skip."""

    renderer: Renderer
    config: CheckpointConfig
    context_limit: int
    lengths: Lengths
    summarise: Callable[[SummaryTask], str]
    shares: tuple[float | None, ...] = (None,)
    """The soft tokens' share of the room. Several take turns, and None is the planner's own."""
    with_text_only: bool = False
    skipped: Counter[str] = field(default_factory=Counter)
    """How often a conversation or a turn was skipped, by reason."""

    def compactions(
        self, conversation: Conversation, spacing: int | None, count: int = 1
    ) -> list[Example]:
        """Return Stage II's examples: one each time `spacing` more tokens have arrived.

        If `spacing` is None, there are `count` of them at even steps, up to the last turn. A
        conversation that brings a summary gives its last turn alone.
        """
        if not conversation.messages:
            self.skipped["a document has no turns, and Stage II needs conversations"] += 1
            return []
        try:
            examples = list(self._compactions(conversation, spacing, count))
        except InvalidInputError:
            self.skipped[REFUSED] += 1
            return []
        if not examples:
            reason = (
                "no usable assistant turn follows a history of "
                f"twice --room ({2 * self.lengths.room}) "
                f"to --max-history ({self.lengths.max_history}) tokens"
            )
            self.skipped[reason] += 1
        return examples

    def sizes(self, messages: list[Message]) -> list[int]:
        """Estimate the tokens of each message in a prompt."""
        return [self._count_tokens(message) + _MESSAGE_FRAMING_TOKENS for message in messages]

    def explain_skips(self) -> str:
        return "; ".join(f"{count} x {reason}" for reason, count in self.skipped.most_common())

    def _compactions(
        self, conversation: Conversation, spacing: int | None, count: int
    ) -> Iterator[Example]:
        messages = self.with_task_shortened(conversation.messages)
        tools = conversation.tools
        start = prefix_length(messages)
        prefix = self.prefix(messages, tools)
        num_shared = shared_length(prefix, messages[:start], tools)

        # The teacher reads what the agent had. The network reads what the service would give it.
        source = masked(messages)

        @cache
        def ids_before(position: int) -> list[int]:
            return prefix.ids_after(source[start:position])

        replies = list(self._replies(messages, start, len(prefix.ids)))
        due_turns = None
        if spacing is None or conversation.summary:
            long_enough = [at for at, length in replies if length > self.lengths.room]
            earlier = [
                long_enough[len(long_enough) * step // count]
                for step in range(count - 1)
                if long_enough
            ]
            due_turns = {*earlier, len(messages) - 1}
        previous: Fold | None = None
        due_at = 2 * self.lengths.room
        for number, (reply, length) in enumerate(replies):
            is_due = length >= due_at if due_turns is None else reply in due_turns
            if not is_due:
                continue
            share = self.shares[number % len(self.shares)]
            plan = self._plan(
                messages[:reply], tools, prefix, conversation.summary, previous, share
            )
            if plan is None:
                continue
            fold = plan.fold

            prompt_ids = prefix.ids_after(messages[start:reply], for_reply=True)
            answered_ids = prefix.ids_after(messages[start : reply + 1])
            continuation = prefix.ids_after(fold.continuation(messages[:reply]), for_reply=True)
            # Some templates open a reply otherwise than they write a finished one. The prompt's
            # last tokens are then left off, so that the targets follow what they really follow.
            num_agreeing = common_length(prompt_ids, answered_ids)
            num_left_off = len(prompt_ids) - num_agreeing
            targets = self._targets(answered_ids[num_agreeing:])
            teacher_length = len(prefix.ids) + num_agreeing + len(targets)
            if num_left_off >= len(continuation) or teacher_length > self.context_limit:
                continue

            history_ids = ids_before(fold.end)
            framing = prompt_ids[len(prefix.ids_after(messages[start:reply])) :]
            before_replies = [ids_before(at) for at, _ in replies if at < fold.end]
            first_new = previous.end if previous else start
            yield Example(
                conversation=conversation,
                prefix_ids=prefix.ids,
                shared_length=num_shared,
                history_ids=history_ids,
                new_ids=prefix.ids_after(source[first_new : fold.end]),
                packed_ids=ids_before(fold.verbatim_from),
                summary_ids=self.renderer.encode(fold.summary),
                max_soft_tokens=plan.num_rows,
                continuation_ids=continuation[: len(continuation) - num_left_off],
                teacher_ids=prompt_ids[:num_agreeing],
                target_ids=targets,
                reply_starts=_reply_starts(history_ids, before_replies, framing),
                reply=messages[reply],
                next_replies=self._next_replies(messages, reply),
                text_only_ids=plan.text_only_ids[: len(plan.text_only_ids) - num_left_off],
            )
            previous = fold
            due_at = length + (spacing or 0)

    def prefix(self, messages: list[Message], tools: list[Tool]) -> Prefix:
        opening = messages[: prefix_length(messages)]
        turns = repair_prefix(opening, alternates=self.renderer.alternates)
        return self.renderer.prefix([turn.message for turn in turns], tools)

    def _next_replies(self, messages: list[Message], reply: int) -> list[list[int]]:
        later = [message for message in messages[reply:] if message["role"] == "assistant"]
        return [self.renderer.encode(plain_text(message)) for message in later[:_NEXT_REPLIES]]

    def _targets(self, reply_ids: list[int]) -> list[int]:
        """Return the tokens of a reply that are scored: none that follow its end token."""
        end_token = self.config.layout.placeholder
        if end_token in reply_ids[-3:-1]:
            num_after_end = reply_ids[::-1].index(end_token)
            reply_ids = reply_ids[: len(reply_ids) - num_after_end]
        return reply_ids[: self.lengths.max_targets]

    def _replies(
        self, messages: list[Message], start: int, prefix_tokens: int
    ) -> Iterator[tuple[int, int]]:
        """Yield each assistant turn within reach: its index, and about how many tokens precede it.

        The tokens are counted from the end of the prefix.
        """
        reach = min(self.lengths.max_history, self.context_limit - prefix_tokens)
        sizes = self.sizes(messages[start:])
        lengths = takewhile(lambda length: length <= reach, accumulate(sizes, initial=0))
        for at, length in zip(range(start, len(messages)), lengths, strict=False):
            if opens_reply(messages, at) and plain_text(messages[at]):
                yield at, length

    def _plan(
        self,
        history: list[Message],
        tools: list[Tool],
        prefix: Prefix,
        given_summary: str | None,
        previous: Fold | None,
        share: float | None,
    ) -> _Plan | None:
        """Plan the context, or return None if the service would make no soft tokens."""
        tokens = len(prefix.ids) + self.lengths.room
        try:
            budget = Budget(tokens, history, tools, self.renderer, self.config.layout)
            if budget.history_fits or budget.prefix.ids != prefix.ids:
                return None
            is_by_rules = self.summarise is summarise_extractively
            draft = budget.draft(
                folded_until=previous.end if previous else 0,
                node_rows=self.config.node_rows,
                summary=given_summary or ("" if is_by_rules else None),
                share=share,
                max_soft_tokens=self.config.memory_budget,
            )
            task = SummaryTask(
                prefix=prefix,
                history=budget.masked,
                start=previous.end if previous else draft.fold.start,
                end=draft.fold.end,
                previous=previous.written_summary if previous else None,
                target_tokens=min(draft.summary_target, self.context_limit // 4),
                checkpoint_prompt=self.config.summary.prompt,
            )
            if task.start == task.end:
                return None
            fold = budget.add_summary(draft, given_summary or self.summarise(task), _MARKER)
            text_only_ids = []
            if self.with_text_only:
                written = given_summary or (None if is_by_rules else fold.written_summary)
                text_only_ids = _text_only_ids(budget, task, written)
        except BudgetError:
            self.skipped["the room is too small"] += 1
            return None
        except UnusableSummaryError as error:
            self.skipped[str(error)] += 1
            return None
        room = budget.soft_token_room(draft, fold, _MARKER)
        if room < self.config.node_rows:
            self.skipped[f"a turn leaves no room for {self.config.node_rows} soft tokens"] += 1
            return None
        num_rows = room - room % self.config.node_rows
        return _Plan(budget.fill(draft, fold, _MARKER, num_rows), num_rows, text_only_ids)

    def with_task_shortened(self, messages: list[Message]) -> list[Message]:
        """Clean the messages, and shorten the task until it is no longer than the room after it.

        The service does the same. Doing it first lets the teacher and the student read one task.
        """
        cleaned = [
            message if message["role"] in SYSTEM_ROLES else clean_message(message, at)
            for at, message in enumerate(messages)
        ]
        start = prefix_length(cleaned)

        def opening(keep: int) -> list[Message]:
            return [
                message if message["role"] in SYSTEM_ROLES else shorten_message(message, keep, at)
                for at, message in enumerate(cleaned[:start])
            ]

        def fits(keep: int) -> bool:
            task = [message for message in opening(keep) if message["role"] not in SYSTEM_ROLES]
            task_tokens = sum(self._count_tokens(message) for message in task)
            return task_tokens <= self.lengths.room - _TASK_FRAMING_TOKENS

        most_characters = len(str(cleaned[:start]))
        keep = largest_fitting(most_characters, fits) or 0
        return opening(keep) + cleaned[start:]

    def _count_tokens(self, message: Message) -> int:
        return len(self.renderer.encode(plain_text(message)))


def _text_only_ids(budget: Budget, task: SummaryTask, written: str | None) -> list[int]:
    """Return the messages that an agent gets if it asks for no soft tokens, after the prefix.

    A summary that was `written` by a model or by the caller is used again.
    """
    draft = budget.draft(folded_until=0, node_rows=0, summary=written or "")
    own_task = replace(task, start=draft.fold.start, end=draft.fold.end, previous=None)
    fold = budget.add_summary(draft, written or summarise_extractively(own_task), _MARKER)
    return budget.message_ids(budget.fill(draft, fold, _MARKER, 0), _MARKER)


def opens_reply(messages: list[Message], at: int) -> bool:
    follows_assistant: bool = messages[at - 1]["role"] == "assistant"
    return messages[at]["role"] == "assistant" and not follows_assistant


def masked(messages: list[Message]) -> list[Message]:
    """Return the messages without their credentials."""
    mask = secret_masker(messages)
    return [map_strings(message, mask) for message in messages]


def _reply_starts(
    history_ids: list[int], before_replies: list[list[int]], framing: list[int]
) -> list[int]:
    """Return where the replies begin in `history_ids`, given the ids that came before each.

    Some templates, such as Qwen's, rewrite earlier turns, and those ids then no longer match. The
    replies are found by their `framing` instead.
    """
    starts = [len(ids) for ids in before_replies if history_ids[: len(ids)] == ids]
    if len(starts) == len(before_replies) or not framing:
        return starts
    # Past the role, the framing of the newest reply may open a thought that earlier ones lack.
    role = framing[:_ROLE_TOKENS]
    return [at for at in range(len(history_ids)) if history_ids[at : at + len(role)] == role]


def plain_text(message: Message) -> str:
    """Return a message's text and its tool calls, each on a line of its own."""
    text = text_of(message)
    calls = [f"{call.name} {call.arguments}" for call in calls_of(message)]
    return "\n".join([text, *calls] if text else calls)
