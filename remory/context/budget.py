"""Sharing a token budget between the prefix, summary, instructions, ledger, tail and soft tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from remory.context.fold import Fold, Marker, Replacement, summary_text
from remory.context.notes import LedgerWriter, NotesRoom, write_notes
from remory.context.render import Prefix, Renderer
from remory.context.vllm_probe import find_chat_form
from remory.envelopes import PromptLayout
from remory.errors import BudgetError
from remory.history.chain import hash_message
from remory.history.exchanges import native_exchanges, uncuttable_positions
from remory.history.media import find_media
from remory.history.messages import SYSTEM_ROLES, Message, Tool
from remory.history.shorten import archived_at, clean_message, largest_fitting, shorten_message, shorten_text
from remory.history.turns import opening_summaries, prefix_length

# Caps. The first two are shares of what the parts before them leave; the others, of what both then leave.
TASK_SHARE = 1 / 2
INHERITED_SHARE = 1 / 3
TAIL_SHARE = 1 / 3
LAST_TURN_SHARE = 1 / 2
SUMMARY_TARGET_SHARE = 1 / 4
SUMMARY_SHARE = 1 / 2

# What an image costs depends on a model that we do not see, but it is far from free.
_TOKENS_PER_MEDIA_PART = 1000
# The least room in which a task, a summary and a tail can each still say that they were shortened.
_MIN_ROOM_TOKENS = 128
_MIN_SUMMARY_TOKENS = 48
# A size that doubling from 0 also reaches, so starting there spares ten renderings and finds the same cut.
_LIKELY_KEPT_CHARACTERS = 1023
# Letters and digits in turn, which costs the most tokens.
_COSTLIEST_MARKER = Marker(999_999, "1a" * 6)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A fold that still lacks its summary."""

    fold: Fold
    summary_target: int
    """The length to ask for, in tokens."""
    summary_cap: int
    """Both leave out an inherited summary."""


class Budget:
    """Plans the context of one history. Build it, `draft` a fold, then `finish` that with a summary."""

    def __init__(
        self, tokens: int, history: list[Message], tools: list[Tool], renderer: Renderer, layout: PromptLayout
    ) -> None:
        self.tokens = tokens
        self._raw, self._tools, self._renderer, self._layout = history, tools, renderer, layout
        self._start = prefix_length(history)
        self._uncuttable = uncuttable_positions(history)
        self._media = find_media(history)
        self.readable = [
            message if at < self._start and message["role"] in SYSTEM_ROLES else clean_message(message, at)
            for at, message in enumerate(history)
        ]
        """The history as summarisers and the encoder read it: text only."""
        self._blank = Fold(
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
        self.prefix: Prefix = renderer.prefix(self._blank.prefix(self._opening), tools)
        if self.history_fits:
            # Raises now for a template that no later compaction could use.
            self.prefix.ids_after(self.readable[self._start :], for_reply=True)

    @property
    def history_fits(self) -> bool:
        return self.history_tokens <= self.tokens

    def can_cut_at(self, position: int) -> bool:
        """A result may not be parted from its call."""
        return position not in self._uncuttable

    def draft(self, *, folded_until: int, node_rows: int, ledger: LedgerWriter) -> Draft:
        """Choose all but the summary. What an earlier version folded stays folded."""
        room = self.tokens - self._frame_tokens(self._opening)
        inherited, inherited_until = self._inherit(room)
        room -= len(self._renderer.encode(inherited))
        end, tail = self._choose_tail(max(inherited_until, folded_until), room)
        target, first_node = int(room * SUMMARY_TARGET_SHARE), node_rows + self._layout.memory_overhead
        notes_room = NotesRoom(
            encode=self._renderer.encode,
            whole=room,
            spare=room - target - self._count(tail),
            framing=self._count([{"role": "user", "content": "\n\n"}]),
            first_node=first_node,
        )
        instructions, ledger_text = write_notes(self.readable, range(self._start, end), ledger, self._media, notes_room)
        kept = [*enumerate(self._opening), *enumerate(tail, end)]
        replacements = [
            Replacement(position=at, original_sha256=hash_message(self._raw[at]), message=message)
            for at, message in kept
            if message != self._raw[at]
        ]
        chosen = {"instructions": instructions, "ledger": ledger_text, "inherited": inherited}
        fold = self._blank.model_copy(update={"end": end, "replacements": replacements, **chosen})
        left = room - self._count(fold.continuation(self._raw))
        # A long summary gives way to the first node of soft tokens, but only down to its target.
        cap = max(target, min(int(room * SUMMARY_SHARE), left - first_node))
        return Draft(fold=fold, summary_target=target, summary_cap=cap)

    def finish(self, draft: Draft, summary: str, marker: Marker) -> Fold:
        inherited = "" if draft.fold.inherited.strip() in summary else draft.fold.inherited
        cap = draft.summary_cap + len(self._renderer.encode(draft.fold.inherited))

        def with_summary(keep: int) -> Fold:
            text = inherited + shorten_text(summary, keep, "the raw history")
            return draft.fold.model_copy(update={"summary": text, "inherited": inherited})

        def fits(keep: int) -> bool:
            fold = with_summary(keep)
            return (
                len(self._renderer.encode(fold.summary)) <= cap and self.context_tokens(fold, marker, 0) <= self.tokens
            )

        keep = len(summary) if fits(len(summary)) else largest_fitting(len(summary), fits)
        if keep is None:
            raise BudgetError(f"the budget of {self.tokens} tokens leaves no room for a summary")
        fold = with_summary(keep)
        return fold.model_copy(update={"chat_form": find_chat_form(self._renderer, self._layout, fold.summary)})

    def soft_token_room(self, fold: Fold, marker: Marker) -> int:
        return max(0, self.tokens - self.context_tokens(fold, marker, 0) - self._layout.memory_overhead)

    def context_tokens(self, fold: Fold, marker: Marker, num_soft_tokens: int) -> int:
        """The longer of the context's two forms: messages with a marker, and envelopes with soft tokens."""
        as_text = self.prefix.ids_after(fold.context(self._raw, marker)[len(fold.prefix(self._raw)) :], for_reply=True)
        envelopes, _ = self._layout.wrap(self._renderer.encode(fold.summary), num_soft_tokens)
        continuation = self.prefix.ids_after(fold.continuation(self._raw), for_reply=True)
        return len(self.prefix.ids) + max(len(as_text), len(envelopes) + len(continuation))

    def _count(self, after_summary: list[Message]) -> int:
        return len(self.prefix.ids_after(self._blank.repaired(after_summary)))

    def _measure_history(self) -> int:
        """As it came. Base64 that could never fit is estimated, since tokenising a screenshot takes seconds."""
        base64_characters = sum(each.base64_characters for each in self._media)
        is_exact = base64_characters <= 4 * self.tokens
        messages = self._raw if is_exact else self.readable
        tokens = self._renderer.prompt_length(messages[: self._start], messages[self._start :], self._tools)
        parts = sum(each.parts for each in self._media)
        return tokens + parts * _TOKENS_PER_MEDIA_PART + (0 if is_exact else base64_characters * 2 // 3)

    def _frame_tokens(self, opening: list[Message]) -> int:
        """A context with this opening, an empty summary and nothing else."""
        fold = self._blank.model_copy(update={"start": len(opening), "end": len(opening)})
        turns = fold.prefix(opening)
        summary = fold.context(opening, _COSTLIEST_MARKER)[len(turns) :]
        return self._renderer.prompt_length(turns, summary, self._tools)

    def _inherit(self, room: int) -> tuple[str, int]:
        """The summaries that the history opens with, and where they end."""
        if not (positions := opening_summaries(self._raw, self._start)):
            return "", self._start
        texts = {at: summary_text(self.readable[at]) for at in positions}

        def joined(keep: int) -> str:
            return "".join(f"{shorten_text(text, keep, archived_at(at))}\n\n" for at, text in texts.items())

        longest = max(map(len, texts.values()))
        keep = largest_fitting(longest, lambda keep: len(self._renderer.encode(joined(keep))) <= room * INHERITED_SHARE)
        end = next(at for at in range(positions[-1] + 1, len(self._raw) + 1) if self.can_cut_at(at))
        return "" if keep is None else joined(keep), end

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
        turns = largest_fitting(len(cuts) - 1, lambda turns: self._count(history[cuts[turns] :]) <= room * TAIL_SHARE)
        if turns or len(cuts) == 1:
            cut = cuts[turns or 0]
            return cut, history[cut:]

        cut = cuts[1]
        running = [each.call_at for each in native_exchanges(history) if each.is_running]
        # Running calls cannot be folded, so they may take all but the least that a summary needs.
        for cap in [room * LAST_TURN_SHARE, *([room - _MIN_SUMMARY_TOKENS] if running else [])]:
            if (last_turn := self._shrink_from(cut, cap)) is not None:
                return cut, last_turn
        if running:
            raise BudgetError(
                f"the calls of message {running[0]} are still running and must be kept, "
                f"but they do not fit the budget of {self.tokens} tokens even when shortened"
            )
        return len(history), []

    def _shrink_from(self, cut: int, cap: float) -> list[Message] | None:
        whole = self.readable[cut:]
        return _shrink(
            whole,
            lambda keep: [shorten_message(message, keep, at) for at, message in enumerate(whole, cut)],
            lambda messages: self._count(messages) <= cap,
        )


def _shrink(
    whole: list[Message], shortened: Callable[[int], list[Message]], fits: Callable[[list[Message]], bool]
) -> list[Message] | None:
    if fits(whole):
        return whole
    longest = max((len(str(message)) for message in whole), default=0)
    keep = largest_fitting(longest, lambda keep: fits(shortened(keep)), likely=_LIKELY_KEPT_CHARACTERS)
    return None if keep is None else shortened(keep)
