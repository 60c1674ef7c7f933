"""Sharing a token budget between the parts of a context.

In order, those are the prefix (the system prompt, the tools and the task), the summary, the soft
tokens, the notes and the tail (the newest messages). The notes and the tail compete in one
ranking, for all the room that the others leave.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from remory.context.fold import Fold, Marker, Replacement
from remory.context.inherited import summary_text
from remory.context.notes.message import Notes
from remory.context.notes.ranking import Pick
from remory.context.notes.subagents import SubagentWork
from remory.context.render import Prefix, Renderer
from remory.context.tail import Room, Tail, Tails
from remory.context.vllm_probe import find_chat_form
from remory.envelopes import PromptLayout
from remory.errors import BudgetError
from remory.history.chain import hash_message
from remory.history.exchanges import uncuttable_positions
from remory.history.media import TOKENS_PER_MEDIA_PART, find_media
from remory.history.messages import SYSTEM_ROLES, Message, Tool, map_strings, reasoning_of, text_of
from remory.history.secrets import Mask, secret_masker
from remory.history.shorten import (
    archived_at,
    clean_message,
    largest_fitting,
    shorten_message,
    shorten_text,
    shrink,
)
from remory.history.turns import opening_summaries, prefix_length
from remory.ledger.entries import build_ledger

# The most that each part may take. These two are shares of what the parts before them leave.
TASK_SHARE = 1 / 2
INHERITED_SHARE = 1 / 3
# These are shares of what the prefix and an inherited summary leave.
SUMMARY_TARGET_SHARE = 1 / 4
SUMMARY_SHARE = 1 / 2
SOFT_TOKEN_SHARE = 1 / 3
"""For a checkpoint that records no share of its own."""
_ASSURED_TO_SOFT_TOKENS = 1 / 4
"""The part of their share that the last turn does not compete for."""

# The least room in which a task, a summary and a tail can each still say that they were shortened.
_MIN_ROOM_TOKENS = 128
_MIN_SUMMARY_TOKENS = 48
# Kept spare beside the first node, since the notes' own framing is counted only once it is written.
_FRAMING_TOKENS = 48
_TOLERATED_WASTE = 1 / 20
"""The share of the notes' room that may stay empty before they are ranked a second time."""
_MOST_CHARACTERS_PER_TOKEN = 8
# Letters and digits in turn cost the most tokens.
_COSTLIEST_MARKER = Marker(999_999, "1a" * 6)
# A history past both of these is slow to tokenise, and its exact length decides nothing.
_LEAST_CARRIED_TOKENS = 50_000
_LEAST_CARRIED_BUDGETS = 4


class Counted(NamedTuple):
    """The length of the history's first messages, as an earlier compaction found it."""

    num_messages: int
    tokens: int


class _Noted(NamedTuple):
    """A fold with the notes that fit."""

    fold: Fold
    overrun: int
    """The tokens by which it exceeded the budget before any picks were dropped."""


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A fold that still lacks its summary and notes. No length counts an inherited summary."""

    fold: Fold
    summary_target: int
    """The length to ask for, in tokens."""
    summary_cap: int
    """The length past which the summary is shortened, in tokens."""
    soft_token_cap: int
    essentials: list[Pick]
    """The notes that soft tokens may not push out."""


class Budget:
    """Plans the context of one history.

    Unless `history_fits`, `draft` a fold, have a summary written, and `add_summary`. Then have
    soft tokens made for the `soft_token_room`, and `fill` what they leave with notes.
    """

    def __init__(
        self,
        tokens: int,
        history: list[Message],
        tools: list[Tool],
        renderer: Renderer,
        layout: PromptLayout,
        counted: Counted | None = None,
        subagents: Sequence[SubagentWork] = (),
        shared_mask: Mask | None = None,
    ) -> None:
        """`shared_mask` knows the sub-agents' credentials as well as this history's."""
        self.tokens = tokens
        self._shared_mask = shared_mask
        self._subagents = subagents
        self._raw = history
        self._tools = tools
        self._renderer = renderer
        self._layout = layout
        self._start = prefix_length(history)
        self._uncuttable = uncuttable_positions(history)
        self._media = find_media(history)
        self.readable = _as_readable(history, self._start)
        """The history as text only."""
        self._empty_fold = Fold(
            start=self._start,
            end=self._start,
            summary="",
            instructions=None,
            replacements=[],
            alternates=renderer.alternates,
        )
        self._opening = self.readable[: self._start]
        self.history_tokens = self._measure_from(counted) or self._measure_history()
        if not self.history_fits:
            self._opening = self._fit_opening()
        self.prefix: Prefix = renderer.prefix(self._empty_fold.prefix(self._opening), tools)
        if self.history_fits:
            # This raises now for a template that no later compaction could use.
            self.prefix.ids_after(self.readable[self._start :], for_reply=True)

    @property
    def history_fits(self) -> bool:
        """Whether it can come back unchanged. What sub-agents did needs notes in any case."""
        return self.history_tokens <= self.tokens and not self._subagents

    def can_cut_at(self, position: int) -> bool:
        """Return whether a fold may end here. A result may not be parted from its call."""
        return position not in self._uncuttable

    @cached_property
    def masked(self) -> list[Message]:
        """The history as notes, summarisers and the encoder read it: text without credentials."""
        return [map_strings(message, self.mask) for message in self.readable]

    @cached_property
    def mask(self) -> Mask:
        return self._shared_mask or secret_masker(self.readable)

    def draft(
        self,
        *,
        folded_until: int,
        node_rows: int,
        summary: str | None,
        share: float | None = None,
        max_soft_tokens: int | None = None,
    ) -> Draft:
        """Choose the tail, and set aside room for the summary and the soft tokens.

        `folded_until` is where an earlier version's fold ended: what it folded stays folded.
        `node_rows` is the number of soft tokens in one node, or 0 for text only.
        `summary` is the summary as far as it is known, or None if a model is yet to write it.
        `share` and `max_soft_tokens` are the checkpoint's, and limit the soft tokens.
        """
        room = self.tokens - self._frame_tokens(self._opening)
        inherited, inherited_until = self._inherit(room)
        room -= self._text_tokens(inherited)
        summary_target = int(room * SUMMARY_TARGET_SHARE)
        summary_room = expected = summary_target
        if summary is not None:
            known = self._text_tokens(summary[: _MOST_CHARACTERS_PER_TOKEN * room])
            expected = min(known, int(room * SUMMARY_SHARE))
            summary_room = min(known + _MIN_SUMMARY_TOKENS, int(room * SUMMARY_SHARE))
        earned = min(int(room * (share or SOFT_TOKEN_SHARE)), max_soft_tokens or room)
        soft_token_cap = max(node_rows, earned) if node_rows else 0
        memory_room = soft_token_cap + self._layout.memory_overhead if node_rows else 0
        first_node = node_rows + self._layout.memory_overhead if node_rows else 0
        assured_to_rows = max(first_node, int(memory_room * _ASSURED_TO_SOFT_TOKENS))
        beside_rows = room - summary_room - memory_room

        cuts = self._cuts(earliest=max(inherited_until, folded_until))
        tails = Tails(self._raw, self.readable, self.masked, cuts, self._tokens_after_summary)
        tail_room = Room(
            total=room,
            most_for_tail=room - _MIN_SUMMARY_TOKENS,
            as_text=room - summary_room,
            beside_rows=beside_rows,
            for_last_turn=max(beside_rows, room - expected - _FRAMING_TOKENS - assured_to_rows),
        )
        tail, ranked = tails.choose(self._notes, self._opening, tail_room)
        if node_rows and tail.start == self._start and not self._subagents:
            # Nothing is folded, so no soft tokens will come to use the room that is kept for them.
            return self.draft(folded_until=folded_until, node_rows=0, summary=summary)
        essentials = [
            pick for pick in ranked if pick.note.is_essential and pick.note.position < tail.start
        ]

        left = room - tail.tokens - sum(pick.tokens for pick in essentials)
        # A long summary is shortened to make room for the first node, but only down to its target.
        beside_node = left - first_node - _FRAMING_TOKENS if node_rows else left
        summary_cap = max(summary_target, min(int(room * SUMMARY_SHARE), beside_node))
        update = {
            "end": tail.start,
            "replacements": self._replacements(tail),
            "inherited": inherited,
        }
        return Draft(
            fold=self._empty_fold.model_copy(update=update),
            summary_target=summary_target,
            summary_cap=summary_cap,
            soft_token_cap=soft_token_cap,
            essentials=essentials,
        )

    def add_summary(self, draft: Draft, summary: str, marker: Marker) -> Fold:
        """Return the draft's fold with as much of the summary as fits, and the essential notes."""
        summary = self.mask(summary)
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
        fold = fold.model_copy(update={"chat_form": chat_form})
        return self._with_notes(fold, draft.essentials, marker, 0).fold

    def soft_token_room(self, draft: Draft, fold: Fold, marker: Marker) -> int:
        """Return how many soft tokens may go beside the fold that `add_summary` gave."""
        used = self.context_tokens(fold, marker, 0) + self._layout.memory_overhead
        return max(0, min(draft.soft_token_cap, self.tokens - used))

    def fill(self, draft: Draft, fold: Fold, marker: Marker, num_soft_tokens: int) -> Fold:
        """Return the fold with notes in all the room that the summary and soft tokens leave."""
        bare = fold.model_copy(update={"instructions": None, "ledger": None})
        room = self.tokens - self.context_tokens(bare, marker, num_soft_tokens)
        shown = bare.context(self._raw, marker)
        picks = self._notes.pick(fold.end, room, shown, first=draft.essentials)
        noted, overrun = self._with_notes(bare, picks, marker, num_soft_tokens)
        if not overrun:
            return noted
        unused = self.tokens - self.context_tokens(noted, marker, num_soft_tokens)
        if unused <= room * _TOLERATED_WASTE:
            return noted
        # A large last pick was dropped for a small overrun, and smaller ones may fill its place.
        picks = self._notes.pick(fold.end, room - overrun, shown, first=draft.essentials)
        return self._with_notes(bare, picks, marker, num_soft_tokens).fold

    def context_tokens(self, fold: Fold, marker: Marker, num_soft_tokens: int) -> int:
        """Return the length of the context in the longer of its two forms.

        One form is chat messages with a marker. The other is envelopes with soft tokens.
        """
        as_messages = self.message_ids(fold, marker)
        envelopes, _ = self._layout.wrap(self._renderer.encode(fold.summary), num_soft_tokens)
        longer = max(len(as_messages), len(envelopes) + len(self.continuation_ids(fold)))
        return len(self.prefix.ids) + longer + _media_tokens(fold.continuation(self._raw))

    def parts(self, fold: Fold, num_soft_tokens: int, total: int) -> dict[str, int]:
        """Divide a context's `total` tokens. The tail gets the template's markup too."""
        parts = {
            "prefix": len(self.prefix.ids),
            "summary": self._text_tokens(fold.summary),
            "soft_tokens": num_soft_tokens,
            "notes": sum(self._text_tokens(text_of(message)) for message in fold.notes),
        }
        return parts | {"tail": max(0, total - sum(parts.values()))}

    def message_ids(self, fold: Fold, marker: Marker) -> list[int]:
        """Return the context as chat messages, from the end of the prefix to the reply's start."""
        after_prefix = fold.context(self._raw, marker)[len(fold.prefix(self._raw)) :]
        return self.prefix.ids_after(after_prefix, for_reply=True)

    def continuation_ids(self, fold: Fold) -> list[int]:
        """Return what the actor reads after the soft tokens, up to the start of its reply."""
        return self.prefix.ids_after(fold.continuation(self._raw), for_reply=True)

    @cached_property
    def _notes(self) -> Notes:
        ledger = build_ledger(self._raw, self._shared_mask)
        return Notes(
            self.masked, self._start, ledger, self._media, self._text_tokens, self._subagents
        )

    def _cuts(self, earliest: int) -> list[int]:
        """Return where the tail may begin, the latest first. A short reply keeps its question."""
        cuts = [at for at in range(len(self._raw), earliest - 1, -1) if self.can_cut_at(at)]
        return [at for at in cuts[:-1] if at not in self._notes.short_replies] + cuts[-1:]

    def _with_notes(
        self, fold: Fold, picks: list[Pick], marker: Marker, num_soft_tokens: int
    ) -> _Noted:
        """Add the notes, less the last picks if their tokens were underestimated."""
        picks = list(picks)
        overrun = 0
        while True:
            instructions, others = self._notes.write(fold.end, picks)
            noted = fold.model_copy(update={"instructions": instructions, "ledger": others})
            if not picks:
                return _Noted(noted, overrun)
            excess = self.context_tokens(noted, marker, num_soft_tokens) - self.tokens
            if excess <= 0:
                return _Noted(noted, overrun)
            overrun = overrun or excess
            while picks and excess > 0:
                excess -= picks.pop().tokens

    def _text_tokens(self, text: str) -> int:
        return len(self._renderer.encode(text))

    def _tokens_after_summary(self, messages: list[Message]) -> int:
        ids = self.prefix.ids_after(self._empty_fold.repaired(messages))
        return len(ids) + _media_tokens(messages)

    def _frame_tokens(self, opening: list[Message]) -> int:
        """Return the length of a context with this opening, an empty summary and nothing else."""
        fold = self._empty_fold.model_copy(update={"start": len(opening), "end": len(opening)})
        turns = fold.prefix(opening)
        summary = fold.context(opening, _COSTLIEST_MARKER)[len(turns) :]
        return self._renderer.prompt_length(turns, summary, self._tools)

    def _measure_from(self, counted: Counted | None) -> int | None:
        """Return the length of a very long history by tokenising only what was added to it."""
        least = max(_LEAST_CARRIED_TOKENS, _LEAST_CARRIED_BUDGETS * self.tokens)
        if counted is None or counted.tokens < least:
            return None
        # Both counts begin at the last old turn, since a template may join a new message to it.
        old_positions = reversed(range(self._start, counted.num_messages))
        turn = next((at for at in old_positions if self.can_cut_at(at)), None)
        if turn is None or any(each.position >= turn for each in self._media):
            return None
        # Some templates drop all earlier reasoning once the user speaks again.
        has_spoken = any(each["role"] == "user" for each in self._raw[counted.num_messages :])
        if has_spoken and any(map(_holds_reasoning, self._raw[:turn])):
            return None
        opening = self._raw[: self._start]
        old, new = (
            self._renderer.prompt_length(opening, self._raw[turn:end], self._tools)
            for end in (counted.num_messages, len(self._raw))
        )
        return counted.tokens + new - old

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

        fitted = shrink(opening, shortened, fits)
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
        texts = {at: summary_text(self.masked, at) for at in positions}

        def shortened(keep: int) -> str:
            parts = (shorten_text(text, keep, archived_at(at)) for at, text in texts.items())
            return "".join(f"{part}\n\n" for part in parts if part)

        def fits(keep: int) -> bool:
            return self._text_tokens(shortened(keep)) <= room * INHERITED_SHARE

        keep = largest_fitting(max(len(text) for text in texts.values()), fits)
        inherited = "" if keep is None else shortened(keep)
        later_positions = range(positions[-1] + 1, len(self._raw) + 1)
        end = next(at for at in later_positions if self.can_cut_at(at))
        return inherited, end

    def _replacements(self, tail: Tail) -> list[Replacement]:
        """Return the kept messages that cleaning or shortening has changed."""
        kept = [*enumerate(self._opening), *enumerate(tail.messages, tail.start)]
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


def _holds_reasoning(message: Message) -> bool:
    return bool(reasoning_of(message)) or "</think>" in text_of(message)


def _media_tokens(messages: list[Message]) -> int:
    return TOKENS_PER_MEDIA_PART * sum(each.parts for each in find_media(messages))
