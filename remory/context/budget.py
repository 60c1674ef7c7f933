"""Sharing a token budget between the parts of a context.

In order, those are the prefix (the system prompt, the tools and the task), the summary, the soft
tokens, the notes (the user's instructions and the ledger) and the tail (the newest messages).
"""

from collections.abc import Callable
from dataclasses import dataclass

from remory.context.fold import Fold, Marker, Replacement, summary_text
from remory.context.notes import NotesRoom, write_notes
from remory.context.render import Prefix, Renderer
from remory.context.vllm_probe import find_chat_form
from remory.envelopes import PromptLayout
from remory.errors import BudgetError
from remory.history.chain import hash_message
from remory.history.exchanges import native_exchanges, uncuttable_positions
from remory.history.media import TOKENS_PER_MEDIA_PART, find_media
from remory.history.messages import SYSTEM_ROLES, Message, Tool
from remory.history.shorten import (
    archived_at,
    clean_message,
    largest_fitting,
    shorten_message,
    shorten_text,
)
from remory.history.turns import opening_summaries, prefix_length
from remory.ledger.entries import LedgerText

# The most that each part may take. These two are shares of what the parts before them leave.
TASK_SHARE = 1 / 2
INHERITED_SHARE = 1 / 3
# These are shares of what the prefix and an inherited summary leave.
TAIL_SHARE = 1 / 3
LAST_TURN_SHARE = 1 / 2
SUMMARY_TARGET_SHARE = 1 / 4
SUMMARY_SHARE = 1 / 2

# The least room in which a task, a summary and a tail can each still say that they were shortened.
_MIN_ROOM_TOKENS = 128
_MIN_SUMMARY_TOKENS = 48
# Doubling from 0 also reaches this size, so starting here finds the same cut and spares ten
# renderings.
_LIKELY_KEPT_CHARACTERS = 1023
# Letters and digits in turn cost the most tokens.
_COSTLIEST_MARKER = Marker(999_999, "1a" * 6)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A fold that still lacks its summary. Neither length counts an inherited summary."""

    fold: Fold
    summary_target: int
    """The length to ask for, in tokens."""
    summary_cap: int
    """The length past which the summary is shortened, in tokens."""


class Budget:
    """Plans the context of one history.

    Unless `history_fits`, `draft` a fold, have a summary written, and `finish` the draft with it.
    """

    def __init__(
        self,
        tokens: int,
        history: list[Message],
        tools: list[Tool],
        renderer: Renderer,
        layout: PromptLayout,
    ) -> None:
        self.tokens = tokens
        self._raw = history
        self._tools = tools
        self._renderer = renderer
        self._layout = layout
        self._start = prefix_length(history)
        self._uncuttable = uncuttable_positions(history)
        self._media = find_media(history)
        self.readable = _as_readable(history, self._start)
        """The history as summarisers and the encoder read it: text only."""
        self._empty_fold = Fold(
            start=self._start,
            end=self._start,
            summary="",
            instructions=None,
            replacements=[],
            alternates=renderer.alternates,
        )
        self._opening = self.readable[: self._start]
        self.history_tokens = self._measure_history()
        if not self.history_fits:
            self._opening = self._fit_opening()
        self.prefix: Prefix = renderer.prefix(self._empty_fold.prefix(self._opening), tools)
        if self.history_fits:
            # This raises now for a template that no later compaction could use.
            self.prefix.ids_after(self.readable[self._start :], for_reply=True)

    @property
    def history_fits(self) -> bool:
        return self.history_tokens <= self.tokens

    def can_cut_at(self, position: int) -> bool:
        """Return whether a fold may end here. A result may not be parted from its call."""
        return position not in self._uncuttable

    def draft(self, *, folded_until: int, node_rows: int, ledger: LedgerText) -> Draft:
        """Choose every part of the context but the summary.

        `folded_until` is where an earlier version's fold ended: what it folded stays folded.
        `node_rows` is the number of soft tokens in one node, the smallest memory there is.
        """
        room = self.tokens - self._frame_tokens(self._opening)
        inherited, inherited_until = self._inherit(room)
        room -= self._text_tokens(inherited)
        end, tail = self._choose_tail(max(inherited_until, folded_until), room)

        summary_target = int(room * SUMMARY_TARGET_SHARE)
        first_node = node_rows + self._layout.memory_overhead
        notes_room = NotesRoom(
            encode=self._renderer.encode,
            whole=room,
            spare=room - summary_target - self._tokens_after_summary(tail),
            framing=self._tokens_after_summary([{"role": "user", "content": "\n\n"}]),
            first_node=first_node,
        )
        instructions, ledger_text = write_notes(
            self.readable, range(self._start, end), ledger, self._media, notes_room
        )
        fold = self._empty_fold.model_copy(
            update={
                "end": end,
                "replacements": self._replacements(end, tail),
                "instructions": instructions,
                "ledger": ledger_text,
                "inherited": inherited,
            }
        )

        left = room - self._tokens_after_summary(fold.continuation(self._raw))
        # A long summary is shortened to make room for the first node, but only down to its target.
        longest_summary = min(int(room * SUMMARY_SHARE), left - first_node)
        summary_cap = max(summary_target, longest_summary)
        return Draft(fold=fold, summary_target=summary_target, summary_cap=summary_cap)

    def finish(self, draft: Draft, summary: str, marker: Marker) -> Fold:
        """Return the draft's fold with as much of the summary as fits."""
        repeats_inherited = draft.fold.inherited.strip() in summary
        inherited = "" if repeats_inherited else draft.fold.inherited
        cap = draft.summary_cap + self._text_tokens(draft.fold.inherited)

        def with_summary(keep: int) -> Fold:
            text = inherited + shorten_text(summary, keep, "the raw history")
            return draft.fold.model_copy(update={"summary": text, "inherited": inherited})

        def fits(keep: int) -> bool:
            fold = with_summary(keep)
            if self._text_tokens(fold.summary) > cap:
                return False
            return self.context_tokens(fold, marker, 0) <= self.tokens

        keep = len(summary) if fits(len(summary)) else largest_fitting(len(summary), fits)
        # Even the shortest form may be over the cap, which is no fault while the budget holds.
        fold = with_summary(keep or 0)
        if keep is None and self.context_tokens(fold, marker, 0) > self.tokens:
            raise BudgetError(f"the budget of {self.tokens} tokens leaves no room for a summary")
        chat_form = find_chat_form(self._renderer, self._layout, fold.summary)
        return fold.model_copy(update={"chat_form": chat_form})

    def soft_token_room(self, fold: Fold, marker: Marker) -> int:
        """Return how many soft tokens fit in the budget beside the fold's text."""
        used = self.context_tokens(fold, marker, 0) + self._layout.memory_overhead
        return max(0, self.tokens - used)

    def context_tokens(self, fold: Fold, marker: Marker, num_soft_tokens: int) -> int:
        """Return the length of the context in the longer of its two forms.

        One form is chat messages with a marker. The other is envelopes with soft tokens.
        """
        after_prefix = fold.context(self._raw, marker)[len(fold.prefix(self._raw)) :]
        as_messages = self.prefix.ids_after(after_prefix, for_reply=True)
        envelopes, _ = self._layout.wrap(self._renderer.encode(fold.summary), num_soft_tokens)
        continuation = self.prefix.ids_after(fold.continuation(self._raw), for_reply=True)
        return len(self.prefix.ids) + max(len(as_messages), len(envelopes) + len(continuation))

    def _text_tokens(self, text: str) -> int:
        return len(self._renderer.encode(text))

    def _tokens_after_summary(self, messages: list[Message]) -> int:
        return len(self.prefix.ids_after(self._empty_fold.repaired(messages)))

    def _frame_tokens(self, opening: list[Message]) -> int:
        """Return the length of a context with this opening, an empty summary and nothing else."""
        fold = self._empty_fold.model_copy(update={"start": len(opening), "end": len(opening)})
        turns = fold.prefix(opening)
        summary = fold.context(opening, _COSTLIEST_MARKER)[len(turns) :]
        return self._renderer.prompt_length(turns, summary, self._tools)

    def _measure_history(self) -> int:
        """Return the length of the history as it was submitted."""
        base64_characters = sum(each.base64_characters for each in self._media)
        if base64_characters <= 4 * self.tokens:
            messages = self._raw
            estimated_tokens = 0
        else:
            # Base64 that could never fit is estimated, since tokenising a screenshot takes seconds.
            messages = self.readable
            estimated_tokens = base64_characters * 2 // 3
        estimated_tokens += TOKENS_PER_MEDIA_PART * sum(each.parts for each in self._media)
        opening = messages[: self._start]
        later = messages[self._start :]
        return self._renderer.prompt_length(opening, later, self._tools) + estimated_tokens

    def _fit_opening(self) -> list[Message]:
        """Return the prefix's messages, with the task shortened to its share of the budget."""
        opening = self.readable[: self._start]
        system = [message for message in opening if message["role"] in SYSTEM_ROLES]
        fixed = self._frame_tokens(system)
        allowed = fixed + (self.tokens - fixed) * TASK_SHARE

        def shortened(keep: int) -> list[Message]:
            return [
                message if message in system else shorten_message(message, keep, at)
                for at, message in enumerate(opening)
            ]

        def fits(messages: list[Message]) -> bool:
            return self._frame_tokens(messages) <= allowed

        fitted = _shrink(opening, shortened, fits)
        if fixed + _MIN_ROOM_TOKENS > self.tokens:
            raise BudgetError(
                f"the system prompt, tools and framing take {fixed} tokens and are never cut, "
                f"so the budget of {self.tokens} leaves no room to compact into; "
                f"it must be at least {fixed + _MIN_ROOM_TOKENS}"
            )
        if fitted is None:
            raise BudgetError(
                f"the task does not fit the budget of {self.tokens} tokens even when shortened"
            )
        return fitted

    def _inherit(self, room: int) -> tuple[str, int]:
        """Return the text of the summaries that the history opens with, and where they end."""
        positions = opening_summaries(self._raw, self._start)
        if not positions:
            return "", self._start
        texts = {at: summary_text(self.readable[at]) for at in positions}

        def shortened(keep: int) -> str:
            parts = (shorten_text(text, keep, archived_at(at)) for at, text in texts.items())
            return "".join(f"{part}\n\n" for part in parts)

        def fits(keep: int) -> bool:
            return self._text_tokens(shortened(keep)) <= room * INHERITED_SHARE

        keep = largest_fitting(max(len(text) for text in texts.values()), fits)
        inherited = "" if keep is None else shortened(keep)
        later_positions = range(positions[-1] + 1, len(self._raw) + 1)
        end = next(at for at in later_positions if self.can_cut_at(at))
        return inherited, end

    def _choose_tail(self, earliest: int, room: int) -> tuple[int, list[Message]]:
        """Return where the tail begins, at `earliest` or later, and its messages.

        The tail is as many whole turns as fit its share. If none does, it is the last turn,
        shortened. If even that is too long, there is no tail.
        """
        history = self.readable
        # A tail of n turns begins at cuts[n].
        cuts = [at for at in range(len(history), earliest - 1, -1) if self.can_cut_at(at)]

        def fits(num_turns: int) -> bool:
            return self._tokens_after_summary(history[cuts[num_turns] :]) <= room * TAIL_SHARE

        num_turns = largest_fitting(len(cuts) - 1, fits) or 0
        if num_turns or len(cuts) == 1:
            cut = cuts[num_turns]
            return cut, history[cut:]

        cut = cuts[1]
        caps = [room * LAST_TURN_SHARE]
        running = [each.call_at for each in native_exchanges(history) if each.is_running]
        if running:
            # Running calls cannot be folded, so they may take all but the least a summary needs.
            caps.append(room - _MIN_SUMMARY_TOKENS)
        for cap in caps:
            last_turn = self._shrink_tail(cut, cap)
            if last_turn is not None:
                return cut, last_turn
        if running:
            raise BudgetError(
                f"the calls of message {running[0]} are still running and must be kept, "
                f"but they do not fit the budget of {self.tokens} tokens even when shortened"
            )
        return len(history), []

    def _shrink_tail(self, cut: int, cap: float) -> list[Message] | None:
        tail = self.readable[cut:]

        def shortened(keep: int) -> list[Message]:
            return [shorten_message(message, keep, at) for at, message in enumerate(tail, cut)]

        def fits(messages: list[Message]) -> bool:
            return self._tokens_after_summary(messages) <= cap

        return _shrink(tail, shortened, fits)

    def _replacements(self, end: int, tail: list[Message]) -> list[Replacement]:
        """Return the kept messages that cleaning or shortening has changed."""
        kept = [*enumerate(self._opening), *enumerate(tail, end)]
        return [
            Replacement(position=at, original_sha256=hash_message(self._raw[at]), message=message)
            for at, message in kept
            if message != self._raw[at]
        ]


def _as_readable(history: list[Message], prefix_end: int) -> list[Message]:
    """Clean every message but the system prompt, which is never changed."""
    readable = []
    for at, message in enumerate(history):
        is_system_prompt = at < prefix_end and message["role"] in SYSTEM_ROLES
        readable.append(message if is_system_prompt else clean_message(message, at))
    return readable


def _shrink(
    whole: list[Message],
    shortened: Callable[[int], list[Message]],
    fits: Callable[[list[Message]], bool],
) -> list[Message] | None:
    """Return the messages, shortened as little as it takes to fit, or None if they cannot fit.

    `shortened` takes the number of characters to keep of each text.
    """
    if fits(whole):
        return whole
    longest = max((len(str(message)) for message in whole), default=0)
    keep = largest_fitting(
        longest, lambda keep: fits(shortened(keep)), likely=_LIKELY_KEPT_CHARACTERS
    )
    return None if keep is None else shortened(keep)
