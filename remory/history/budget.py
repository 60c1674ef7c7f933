"""Sharing a token budget between the prefix, summary, instructions, tail and soft tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from remory.errors import BudgetError
from remory.history.chain import hash_message
from remory.history.exchanges import find_exchanges
from remory.history.fold import Fold, Marker, Replacement
from remory.history.instructions import write_instructions
from remory.history.messages import SYSTEM_ROLES, Message, Tool
from remory.history.render import Prefix, Renderer
from remory.history.shorten import clean_message, largest, shorten_message, shorten_text
from remory.history.turns import prefix_length
from remory.layout import PromptLayout

# Caps. The task's is a share of what the fixed part leaves; the others', of what the task then leaves.
TASK_SHARE = 1 / 2
TAIL_SHARE = 1 / 3
LAST_TURN_SHARE = 1 / 2
INSTRUCTIONS_SHARE = 1 / 6
SUMMARY_TARGET_SHARE = 1 / 4
SUMMARY_SHARE = 1 / 2

# The least room in which a task, a summary and a tail can each still say that they were shortened.
_MIN_ROOM_TOKENS = 128
# Letters and digits in turn, which costs the most tokens.
_COSTLIEST_MARKER = Marker(999_999, "1a" * 6)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A fold that still lacks its summary."""

    fold: Fold
    summary_target: int
    """The length to ask for, in tokens."""
    summary_cap: int


class Budget:
    """Plans the context of one history. Build it, `draft` a fold, then `finish` that with a summary."""

    def __init__(
        self, tokens: int, history: list[Message], tools: list[Tool], renderer: Renderer, layout: PromptLayout
    ) -> None:
        self.tokens = tokens
        self._raw, self._tools, self._renderer, self._layout = history, tools, renderer, layout
        self._start = prefix_length(history)
        self._exchanges = find_exchanges(history)
        self.readable = [
            message if at < self._start and message["role"] in SYSTEM_ROLES else clean_message(message)
            for at, message in enumerate(history)
        ]
        """The history as summarisers and the encoder read it: text only."""
        self._opening = history[: self._start]
        self.prefix: Prefix = renderer.prefix(self._opening, tools)
        self.history_tokens = len(self.prefix.ids) + len(self.prefix.ids_after(history[self._start :], for_reply=True))
        if not self.history_fits:
            self._opening = self._fit_opening()
            self.prefix = renderer.prefix(self._opening, tools)

    @property
    def history_fits(self) -> bool:
        return self.history_tokens <= self.tokens

    def can_cut_at(self, position: int) -> bool:
        """A result may not be parted from its call."""
        return position not in self._exchanges.inside

    def draft(self, *, folded_until: int, node_rows: int) -> Draft:
        """Choose the tail and the instructions. What an earlier version folded stays folded."""
        room = self.tokens - self._frame_tokens(self._opening)
        end, tail = self._choose_tail(max(self._start, folded_until), room)
        instructions = write_instructions(
            self.readable,
            self._start,
            end,
            lambda text: self._count([{"role": "user", "content": text}]) <= room * INSTRUCTIONS_SHARE,
        )
        kept = [*enumerate(self._opening), *enumerate(tail, end)]
        fold = Fold(
            start=self._start,
            end=end,
            summary="",
            instructions=instructions,
            replacements=[
                Replacement(position=at, original_sha256=hash_message(self._raw[at]), message=message)
                for at, message in kept
                if message != self._raw[at]
            ],
        )
        left = room - self._count(fold.continuation(self._raw))
        target = int(room * SUMMARY_TARGET_SHARE)
        # A long summary gives way to the first node of soft tokens, but only down to its target.
        cap = max(target, min(int(room * SUMMARY_SHARE), left - node_rows - self._layout.memory_overhead))
        return Draft(fold=fold, summary_target=target, summary_cap=cap)

    def finish(self, draft: Draft, summary: str, marker: Marker) -> Fold:
        def with_summary(keep: int) -> Fold:
            return draft.fold.model_copy(update={"summary": shorten_text(summary, keep, "the raw history")})

        def fits(keep: int) -> bool:
            fold = with_summary(keep)
            within_cap = len(self._renderer.encode(fold.summary)) <= draft.summary_cap
            return within_cap and self.context_tokens(fold, marker, 0) <= self.tokens

        keep = len(summary) if fits(len(summary)) else largest(len(summary), fits)
        if keep is None:
            raise BudgetError(f"the budget of {self.tokens} tokens leaves no room for a summary")
        return with_summary(keep)

    def soft_token_room(self, fold: Fold, marker: Marker) -> int:
        return max(0, self.tokens - self.context_tokens(fold, marker, 0) - self._layout.memory_overhead)

    def context_tokens(self, fold: Fold, marker: Marker, num_soft_tokens: int) -> int:
        """The longer of the context's two forms: messages with a marker, and envelopes with soft tokens."""
        as_text = self.prefix.ids_after(fold.context(self._raw, marker)[self._start :], for_reply=True)
        envelopes, _ = self._layout.wrap(self._renderer.encode(fold.summary), num_soft_tokens)
        continuation = self.prefix.ids_after(fold.continuation(self._raw), for_reply=True)
        return len(self.prefix.ids) + max(len(as_text), len(envelopes) + len(continuation))

    def _count(self, messages: list[Message]) -> int:
        return len(self.prefix.ids_after(messages))

    def _frame_tokens(self, opening: list[Message]) -> int:
        """A context with this opening, an empty summary and nothing else."""
        prefix = self._renderer.prefix(opening, self._tools)
        empty = Fold(start=0, end=0, summary="", instructions=None, replacements=[])
        return len(prefix.ids) + len(prefix.ids_after(empty.context([], _COSTLIEST_MARKER), for_reply=True))

    def _fit_opening(self) -> list[Message]:
        opening = self.readable[: self._start]
        system = [message for message in opening if message["role"] in SYSTEM_ROLES]
        fixed = self._frame_tokens(system)
        allowed = fixed + (self.tokens - fixed) * TASK_SHARE

        def shortened(keep: int) -> list[Message]:
            return [m if m in system else shorten_message(m, keep, at) for at, m in enumerate(opening)]

        fitted = _shrink(opening, shortened, lambda messages: self._frame_tokens(messages) <= allowed)
        if fixed + _MIN_ROOM_TOKENS > self.tokens:
            raise BudgetError(
                f"the system prompt, tools and framing take {fixed} tokens and are never cut, so the budget of "
                f"{self.tokens} leaves no room to compact into; it must be at least {fixed + _MIN_ROOM_TOKENS}"
            )
        if fitted is None:
            raise BudgetError(f"the task does not fit the budget of {self.tokens} tokens even when shortened")
        return fitted

    def _choose_tail(self, earliest: int, room: int) -> tuple[int, list[Message]]:
        history = self.readable
        cuts = [at for at in range(len(history), earliest - 1, -1) if self.can_cut_at(at)]
        turns = largest(len(cuts) - 1, lambda turns: self._count(history[cuts[turns] :]) <= room * TAIL_SHARE)
        if turns or len(cuts) == 1:
            cut = cuts[turns or 0]
            return cut, history[cut:]

        cut = cuts[1]
        last_turn = _shrink(
            history[cut:],
            lambda keep: [shorten_message(message, keep, at) for at, message in enumerate(history[cut:], cut)],
            lambda messages: self._count(messages) <= room * LAST_TURN_SHARE,
        )
        if last_turn is not None:
            return cut, last_turn
        if (running := self._exchanges.running_from) is not None:
            raise BudgetError(
                f"the calls of message {running} are still running and must be kept, "
                f"but they do not fit the budget of {self.tokens} tokens even when shortened"
            )
        return len(history), []


def _shrink(
    whole: list[Message], shortened: Callable[[int], list[Message]], fits: Callable[[list[Message]], bool]
) -> list[Message] | None:
    if fits(whole):
        return whole
    longest = max((len(str(message)) for message in whole), default=0)
    keep = largest(longest, lambda keep: fits(shortened(keep)))
    return None if keep is None else shortened(keep)
