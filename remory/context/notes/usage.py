"""How likely the agent is to need a value, judging by where and when the history has it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from remory.context.notes.note import fading
from remory.context.notes.plans import is_planning
from remory.context.notes.step import Step
from remory.context.notes.values import values_in, whole_values_in
from remory.history.messages import Message, text_of
from remory.history.turns import origin_of

_CERTAIN_NEED = 1100.0
"""What a value that will surely be needed is worth, in tokens of weight 1."""


class _Source(NamedTuple):
    """A kind of place in which a value can be seen."""

    odds: float
    """That one of the next five actions uses a value that has just been seen there."""
    half_life: float
    """In the agent's turns."""
    is_use: bool = False
    """Whether the agent or the user wrote the value there."""


# These were fitted to the tuning half of the corpus, and rounded. See docs/context.md.
_CALL = _Source(0.18, 2.5, is_use=True)
_PATH = _Source(0.09, 10, is_use=True)
_OPENED_PATH = _Source(0.1, 15, is_use=True)
_WRITTEN_FILE = _Source(0.045, 15, is_use=True)
_REMARK = _Source(0.15, 0.7, is_use=True)
_USER = _Source(0.17, 3.5, is_use=True)
_READ_FILE = _Source(0.04, 1.5)
_ASKED_FOR_FILE = _Source(0.09, 14)
_CHANGED_AS_ASKED = _Source(0.12, 1.2)
_ECHO_OF_A_WRITE = _Source(0.02, 2)
_CURRENT_TICKET = _Source(0.12, 14)
_TICKET = _Source(0.06, 14)
_REPORT = _Source(0.1, 8)
_ID_FIELD = _Source(0.14, 30)
_RESULT = _Source(0.022, 10)
_COMMAND_OUTPUT = _Source(0.005, 2.5)
# These two are added to a file's values by what has happened to it since, and fade faster.
_JUST_CHANGED = _Source(0.1, 0.7)
_IN_A_FAILURE = _Source(0.02, 7)

_ONLY_A_PART = 0.1
"""The share of its odds that a value has if it was only seen inside longer ones, as in a path."""

LONGEST_SHORT_LIST = 7
_LONGEST_SMALL_NUMBER = 5
_LOOKS_LIKE_PROSE = re.compile(r"[A-Z]+s?|[A-Za-z]+(?:-[a-z]+)+|[A-Za-z]+/[a-z]+")
_TIME_OF_DAY = re.compile(r"\d:\d\d|-\d\dT\d")
_LINE_OF_A_FILE = re.compile(r"^[^:]*\.[A-Za-z]\w{0,3}:\d+:\d+$")
# As in `cart.py:3`, `cart.ts(3,7)`, `"cart.py", line 3` and `test_cart.py::test_total`.
_FILE_OF_A_PLACE = re.compile(r'(?<![\w.-])[\w.-]++(?=[:(]\d|::\w|", line \d)')
# A flight or a booking is known by its date as much as by its number.
_NAMES_AN_ID = re.compile(r"(?:^|[_ ])(?i:id|number|key|url|date)s?$|[a-z]Ids?$")
_FILE_NAME = re.compile(r"\w\.[a-z]{1,4}$")
_CODE = re.compile(r"[A-Z]{1,5}-?\d{3,}")


class Usage:
    """Where a history has its values. An age is the number of the agent's turns that came later."""

    def __init__(self, history: Sequence[Message], start: int, steps: Sequence[Step]) -> None:
        is_reply = [message["role"] == "assistant" for message in history]
        num_replies = sum(is_reply)
        self.ages = [num_replies - so_far for so_far in accumulate(is_reply)]
        self._odds: dict[str, float] = defaultdict(float)
        self._odds_in_files: dict[str, dict[str, float]] = defaultdict(dict)
        self._age_of_use: dict[str, int] = {}
        self._age_of_blame: dict[str, int] = {}
        self._age_of_failure: dict[str, int] = {}
        self._in_records: set[str] = set()
        self._seen_whole: set[str] = set()
        self._asked_at = _values_in_briefs(history, steps)
        self._written_at = {
            step.action.target.rpartition("/")[2]: step.position
            for step in steps
            if step.action.kind == "write" and step.status == "done"
        }

        for step in steps:
            self._age_of_blame |= dict.fromkeys(values_in(step.reason), self.ages[step.position])
            if step.status == "failed" and step.shows_a_commands_output and not step.is_replaced:
                self._add_failure(step)
        # A file's values gain from failures that came after they were seen.
        for step in steps:
            self._add_call(step)
            self._add_result(step)
        results = {step.position for step in steps}
        for at in range(start, len(history)):
            origin = origin_of(history, at)
            if origin == "assistant":
                self._add(self._read(text_of(history[at])), at, _REMARK)
            elif origin == "user":
                self._add(self._read(text_of(history[at])), at, _USER)
            elif at not in results:
                self._add(self._read(text_of(history[at])), at, _RESULT)

    def worth(self, value: str) -> float:
        odds = self._odds.get(value, 0.0) + sum(self._odds_in_files.get(value, {}).values())
        odds *= self._shape_factor(value)
        if value not in self._seen_whole:
            odds *= _ONLY_A_PART
        return _CERTAIN_NEED * odds / (1 + odds)

    def age_of_use(self, value: str) -> int | None:
        """Return how long ago the agent or the user last wrote the value, if either has."""
        return self._age_of_use.get(value)

    def age_of_blame(self, value: str) -> int | None:
        """Return how long ago an error last named the value, if any has."""
        return self._age_of_blame.get(value)

    def age_of_failure(self, view: Step) -> int | None:
        """Return how long ago a command that still fails named the file, if after the view."""
        ages = (self._age_of_failure.get(file.rpartition("/")[2]) for file in view.files)
        later = [age for age in ages if age is not None and age <= self.ages[view.position]]
        return min(later, default=None)

    def was_written(self, view: Step) -> bool:
        """Tell whether the agent has ever changed, with a file tool, a file that the view shows."""
        return any(file.rpartition("/")[2] in self._written_at for file in view.files)

    def is_asked_for(self, step: Step) -> bool:
        """Tell whether a step shows a file that a brief names."""
        return any(self.is_in_a_brief(file.rpartition("/")[2]) for file in step.files)

    def is_in_a_brief(self, value: str) -> bool:
        """Tell whether the user, an open ticket or the agent's plan names the value."""
        return value in self._asked_at

    def is_changed_as_asked(self, view: Step) -> bool:
        """Tell whether the agent has changed a file since it was read, or last asked for."""
        if view.edits or view.changed_at:
            return True
        names = (file.rpartition("/")[2] for file in view.files)
        return any(
            self._written_at.get(name, 0) > self._asked_at[name]
            for name in names
            if name in self._asked_at
        )

    def _shape_factor(self, value: str) -> float:
        # A compiler may name hundreds of places. The file's path is a value of its own.
        if _TIME_OF_DAY.search(value) or _LINE_OF_A_FILE.search(value):
            return 0.1
        # Such as `cart.py:12:total` from a search, which nobody types again.
        if ":" in value and "://" not in value and value not in self._in_records:
            return 0.25
        if _FILE_NAME.search(value):
            return 1.5
        is_small_number = value.isdigit() and len(value) <= _LONGEST_SMALL_NUMBER
        if value in self._in_records:
            return 0.5 if is_small_number else 1
        # Outside records, most of these are line numbers, emphasis and "and/or".
        if is_small_number or _LOOKS_LIKE_PROSE.fullmatch(value):
            return 0.25 if value in self._age_of_use else 0.1
        return 1

    def _read(self, text: str) -> set[str]:
        """Return a text's values, and remember which of them stood alone."""
        self._seen_whole |= whole_values_in(text)
        return values_in(text)

    def _add_call(self, step: Step) -> None:
        at = step.exchange.call_at
        texts = [text for _, text in _fields(step.arguments or step.exchange.call.arguments)]
        values = self._read("\n".join(texts))
        if step.action.kind == "write":
            target = values_in(step.action.target)
            self._add(values - target, at, _WRITTEN_FILE, step.action.target)
            self._add(target, at, _PATH)
        elif step.action.kind == "read":
            self._add(values, at, _OPENED_PATH)
        else:
            self._add(values, at, _CALL)

    def _add_failure(self, step: Step) -> None:
        """An output may name any file in passing, as a page's source does. So a place is needed."""
        places = _FILE_OF_A_PLACE.findall(step.output)
        for value in values_in(" ".join([step.action.target, step.reason, *places])):
            self._age_of_failure[value.partition(":")[0]] = self.ages[step.position]

    def _add_result(self, step: Step) -> None:
        if step.record is None:
            files = [step.action.target] if step.action.kind == "write" else step.files
            file = files[0] if files else ""
            self._add(self._read(step.output), step.position, self._source_of_text(step), file)
            return
        of_other_fields = self._source_of_text(step) if step.shows_a_ticket else _RESULT
        by_key: dict[str, set[str]] = defaultdict(set)
        for key, text in _fields(step.record):
            by_key[key] |= self._read(text)
        for key, values in by_key.items():
            are_ids = _NAMES_AN_ID.search(key) or all(map(_CODE.fullmatch, values))
            source = _ID_FIELD if are_ids else of_other_fields
            # The agent will choose only a few from a long list.
            share = min(1, LONGEST_SHORT_LIST / max(len(values), 1)) ** 2
            self._add(values, step.position, source._replace(odds=source.odds * share))
            self._in_records |= values

    def _add(self, values: set[str], position: int, source: _Source, file: str = "") -> None:
        """Count a sighting of some values. `file` is the one whose text they are in, if any."""
        age = self.ages[position]
        odds = source.odds * fading(age, source.half_life)
        name = file.rpartition("/")[2]
        odds += self._odds_of_work_on(name)
        for value in values:
            if name:
                # To read a file again, or to see a write echoed, is no new evidence of a need.
                in_files = self._odds_in_files[value]
                in_files[name] = max(odds, in_files.get(name, 0))
            else:
                self._odds[value] += odds
            if source.is_use:
                self._age_of_use[value] = min(age, self._age_of_use.get(value, age))

    def _odds_of_work_on(self, name: str) -> float:
        """Return what a file's values gain, however old their view, while it is worked on."""
        odds = 0.0
        if name and name in self._written_at:
            age = self.ages[self._written_at[name]]
            odds += _JUST_CHANGED.odds * fading(age, _JUST_CHANGED.half_life) ** 2
        if name in self._age_of_failure:
            age = self._age_of_failure[name]
            odds += _IN_A_FAILURE.odds * fading(age, _IN_A_FAILURE.half_life) ** 2
        return odds

    def _source_of_text(self, step: Step) -> _Source:
        if step.shows_a_ticket:
            if step.is_closed:
                return _RESULT
            return _CURRENT_TICKET if step.is_current_ticket else _TICKET
        if step.shows_a_report:
            return _REPORT
        if step.shows_machine_output:
            return _COMMAND_OUTPUT
        if self.is_asked_for(step):
            return _CHANGED_AS_ASKED if self.is_changed_as_asked(step) else _ASKED_FOR_FILE
        if step.action.kind == "write":
            return _ECHO_OF_A_WRITE
        if step.files:
            return _READ_FILE
        return _COMMAND_OUTPUT if step.shows_a_commands_output else _RESULT


def _values_in_briefs(history: Sequence[Message], steps: Sequence[Step]) -> dict[str, int]:
    """Return the values in all that says what is to be done, each with its latest position."""
    briefs = [
        (at, text_of(each)) for at, each in enumerate(history) if origin_of(history, at) == "user"
    ]
    for step in steps:
        if step.shows_a_ticket and not step.is_closed:
            briefs.append((step.position, step.output))
        elif is_planning(step):
            briefs += [(step.position, text) for _, text in _fields(step.arguments)]
    return {value: at for at, brief in sorted(briefs) for value in values_in(brief)}


def _fields(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each field, however deeply it is nested."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _fields(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, key)
    else:
        yield key, str(value)
