"""Work that goes on after its call has returned: its handle, and the reports that end it."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from remory.history.messages import Call, Message, parse_arguments, text_of
from remory.ledger.actions import Action, words_of
from remory.ledger.results import fields_of, split_exit_code, unwrapped
from remory.ledger.shell import programs_in
from remory.ledger.wording import is_short

_HEAD_CHARACTERS = 500
_JOB = "job|task|session|process|shell|bash|run|operation|execution|agent|cell|terminal|command"
_HANDLE_KEY = re.compile(rf"(?:{_JOB})(?:_?id)?|pid|handle", re.IGNORECASE)
_MAY_NAME_JOB = re.compile(rf"(?:(?:{_JOB})_?)?(?:id|name|handle)?s?|pids?", re.IGNORECASE)
_STARTED = re.compile(
    r"(?:(?:Chunk ID|Wall time):? .*\n)*"
    r"(?:(?:Process|Script) running with (?:session|cell) ID"
    r"|Command (?:is )?still running|Async agent launched"
    r"|(?:Started|Launched|Spawned|Running) (?:\w+ ){0,3}?background"
    r"|Background (?:job|task|process|command|shell) (?:\S+ )?(?:started|launched|running)"
    r"|(?:(?:The )?(?:Command|Process|Job|Task|Server) (?:\S+ ){0,3}?)"
    r"(?:(?:running|started|moved) (?:in|to) (?:the )?background|backgrounded)"
    r"|(?:Started|Launched|Queued) (?:job|task|process) \S*\d"
    r"|(?:Job|Process) (?=\S*\d)\S++ (?:was |has been |is )?(?:started|launched|queued))",
    re.IGNORECASE,
)
_HANDLE = re.compile(
    rf"\b(?P<label>(?:(?:{_JOB})[ _]?)?id|pid|job|task|session|process)\b[:=# ]{{1,3}}"
    r"(?P<handle>(?=[\w-]*[\d_])[\w-]+|(?<=: )[\w-]+)",
    re.IGNORECASE,
)
_SENT_TO_BACKGROUND = re.compile(r"(?<![&>|])&(?![&>])\s*(?:\Z|echo\b|disown\b)")
_SHELL_JOB = re.compile(r"(?:\[\d+\] |[\w ]{0,20}PID[:=]? ?)?(\d{2,8})", re.IGNORECASE)

_BACKGROUND_KEYS = ("run_in_background", "is_background", "background", "detach")
_WORD_WITH_DIGIT = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]{2,}")
# A ticket's or a checkout's id may stand beside `pending`, but hardly beside one of these.
_SURELY_RUNNING = ("running", "queued", "started")
_STARTING_VERBS = ("start", "run", "launch", "trigger", "spawn")

_POLL_WORDS = {"output", "status", "poll", "wait", "await", "check", "result", "stdin", "monitor"}
_STOP_WORDS = {"kill", "stop", "cancel", "terminate", "abort"}
_STATUS = re.compile(
    r"<status>(\w+)</status>|(?:^|\()(?:status|state): (\w+)|\A(\w+)\.?\Z", re.I | re.M
)
_TAGGED_EXIT = re.compile(r"<exit_code>(-?\d+)</|\bexit(?:ed with)? code:? (-?\d+)", re.IGNORECASE)
_STATUS_IN_PROSE = re.compile(rf"(?:{_JOB}) \S+ (?:has |is |was )?(?:still )?(\w+)", re.IGNORECASE)
_OUTPUT_START = re.compile(r"<(?:output|stdout|stderr)>|^Output:", re.MULTILINE)
_NOTIFICATION = re.compile(
    r"<(?:task|bash|agent)-notification>\s*<(?:task|shell|agent)-id>([\w-]+)</(?s:(.{0,1000}?))"
    r"(?:</[a-z]+-notification>|\Z)"
    r"|Background Bash ([\w-]+) (\(command: .{0,1000})"
)

State = Literal["running", "succeeded", "failed", "stopped", "ended"]
_STATES: dict[str, State] = {
    **dict.fromkeys(("running", "queued", "started", "pending", "in_progress"), "running"),
    **dict.fromkeys(("completed", "complete", "succeeded", "success", "done"), "succeeded"),
    **dict.fromkeys(("failed", "failure", "error", "errored", "timed_out", "crashed"), "failed"),
    **dict.fromkeys(("killed", "stopped", "cancelled", "canceled", "terminated"), "stopped"),
    **dict.fromkeys(("finished", "exited", "ended"), "ended"),
}


class Handle(NamedTuple):
    """What a harness calls a job, as in `session ID 41`. Both are empty if it gave no name."""

    label: str = ""
    value: str = ""

    @property
    def reason(self) -> str:
        """How a running job's entry names it."""
        named = f", {self.label} {self.value}" if self.value else ""
        return f"in the background{named}"


class Report(NamedTuple):
    """What a poll or a notification says of a job."""

    state: State
    exit_code: int | None
    output: str


def started_job(action: Action, text: str) -> Handle | None:
    """Return the job's handle if a result says that the work goes on in the background."""
    if action.kind in ("read", "lookup", "url"):
        return None
    if _STARTED.match(text):
        found = _HANDLE.search(re.sub(r"Chunk ID.*", "", text[:_HEAD_CHARACTERS]))
        return Handle(found["label"], found["handle"]) if found else Handle()
    if action.kind == "command" and _SENT_TO_BACKGROUND.search(action.target):
        job = _SHELL_JOB.fullmatch(split_exit_code(text, {})[1])
        return Handle("pid", job[1]) if job else None
    return _handle_in_record(fields_of(text), action)


def asks_for_background(call: Call) -> bool:
    arguments = parse_arguments(call.arguments) or {}
    return any(arguments.get(key) is True for key in _BACKGROUND_KEYS)


def handle_in_any_words(text: str) -> Handle | None:
    """Read the reply to a call that asked for the background. Return None if the job has ended."""
    has_ended = split_exit_code(text, fields_of(text))[0] is not None
    if has_ended or not is_short(text):
        return None
    labelled = _HANDLE.search(text)
    if labelled:
        return Handle(labelled["label"], labelled["handle"])
    word = _WORD_WITH_DIGIT.search(text)
    return Handle("id", word[0]) if word else Handle()


def _handle_in_record(fields: dict[str, Any], action: Action) -> Handle | None:
    status = _status_in(fields).lower()
    if _STATES.get(status) != "running":
        return None
    # An order may be `pending` too, so the key or the tool's name must tell of a job.
    for key, value in fields.items():
        name = str(key).lower()
        names_job = _HANDLE_KEY.fullmatch(name) and name.endswith(("id", "handle"))
        if name == "id" and action.verb in _STARTING_VERBS:
            return Handle(key, str(value))
        if names_job and (status in _SURELY_RUNNING or not name.startswith(("task", "session"))):
            return Handle(key, str(value))
    return None


def handles_in(call: Call, action: Action) -> list[str]:
    """Return the values by which a call may name a job, to poll it or to stop it."""
    if action.kind == "command":
        programs = programs_in(action.target) if re.search("kill|wait", action.target) else []
        waits_or_kills = [each for each in programs if each.name in ("kill", "wait")]
        return [word for each in waits_or_kills for word in each.arguments]
    words = set(words_of(call.name))
    is_about_jobs = words & (_POLL_WORDS | _STOP_WORDS) or words <= set(_JOB.split("|"))
    handles = []
    for key, value in (parse_arguments(call.arguments) or {}).items():
        # `get_order` may be given a number that is also some job's.
        is_lookup_of_job = action.kind == "lookup" and (
            _HANDLE_KEY.fullmatch(key) or words.intersection(_JOB.split("|"))
        )
        if (is_about_jobs and _MAY_NAME_JOB.fullmatch(key)) or is_lookup_of_job:
            handles += [str(each) for each in (value if isinstance(value, list) else [value])]
    return handles


def stops_job(call: Call, action: Action) -> bool:
    if action.kind == "command":
        programs = programs_in(action.target)
        return any(each.name == "kill" and "-0" not in each.arguments for each in programs)
    operation = str((parse_arguments(call.arguments) or {}).get("action"))
    return not _STOP_WORDS.isdisjoint([*words_of(call.name), operation])


def report_in(result: Message) -> Report | None:
    """Read a poll's result. Return None if it does not say how the job stands."""
    text = unwrapped(text_of(result).strip()).text
    if _STARTED.match(text):
        return Report("running", None, "")
    fields = _job_record(fields_of(text))
    code, output = split_exit_code(text, fields)
    if type(result.get("exit_code")) is int:
        code = result["exit_code"]
    if not fields:
        return _report_in_words(text, code)
    if code is None:
        output = str(fields.get("error") or fields.get("message") or fields.get("output") or "")
    return _report(_status_in(fields), code, output)


def notifications_in(text: str) -> Iterator[tuple[str, Report]]:
    """Yield each job that a harness's notice reports on, with its handle."""
    for notice in _NOTIFICATION.finditer(text):
        body = notice[2] or notice[4] or ""
        report = _report_in_words(body, None)
        if report:
            yield notice[1] or notice[3], report._replace(output="")


def _job_record(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the record in `{"job": {...}}`, or else the fields themselves."""
    records = [value for value in fields.values() if isinstance(value, dict) and _status_in(value)]
    return records[0] if len(records) == 1 and not _status_in(fields) else fields


def _status_in(fields: dict[str, Any]) -> str:
    # A CI run that has failed is `completed`, and has a conclusion.
    return str(fields.get("conclusion") or fields.get("status") or fields.get("state") or "")


def _report_in_words(text: str, code: int | None) -> Report | None:
    # The job's own output may hold any words, so only what comes before it counts.
    output_start = _OUTPUT_START.search(text)
    head = text[: output_start.start() if output_start else _HEAD_CHARACTERS]
    output = text[output_start.end() :] if output_start else text
    stated = _TAGGED_EXIT.search(head)
    if stated and code is None:
        code = int(stated[1] or stated[2])
    status = _STATUS.search(head) or _STATUS_IN_PROSE.match(head)
    word = status[status.lastindex or 0] if status else ""
    if status and not output_start and status.re is _STATUS:
        output = text[status.end() :].lstrip(")")
    return _report(word, code, output.replace("</output>", "").strip())


def _report(status: str, code: int | None, output: str) -> Report | None:
    state = _STATES.get(status.lower())
    if code is not None and state not in ("running", "stopped"):
        state = "failed" if code or state == "failed" else "succeeded"
    return Report(state, code, output) if state else None
