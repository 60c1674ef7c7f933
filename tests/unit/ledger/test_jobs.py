import pytest

from tests.support.histories import user
from tests.unit.ledger.exchanges import lines, listed, run, statuses, use

STARTED = run("make stock", "Command running in background with ID: b1x. Output is in /tmp/out")


@pytest.mark.parametrize(
    ("messages", "handle"),
    [
        (STARTED, "ID b1x"),
        (run("make", "Chunk ID: a1\nWall time: 10 s\nProcess running with session ID 41\nOutput:"), "session ID 41"),
        (run("make &", "[1] 4242"), "pid 4242"),
        (use("export", {}, '{"job_id": "j9", "status": "pending"}'), "job_id j9"),
        (use("start_export", {}, '{"id": "j9", "status": "running"}'), "id j9"),
        (use("export", {}, "Started job j9. Poll it with get_job."), "job j9"),
        (use("Bash", {"command": "make", "run_in_background": True}, "Gestartet, Kennung b77"), "id b77"),
    ],
)
def test_a_running_entry_keeps_its_handle(messages, handle):
    [line] = lines(messages)

    assert line.startswith("running: ")
    assert line.endswith(f"-> in the background, {handle} (#1)")


@pytest.mark.parametrize(
    "poll",
    [
        use("BashOutput", {"bash_id": "b1x"}, "<status>completed</status>\n<exit_code>0</exit_code>"),
        use("write_stdin", {"session_id": "b1x"}, "Wall time: 1 s\nProcess exited with code 0\nOutput:\nok"),
        use("poll", {"name": "b1x"}, "Job b1x finished with exit code 0"),
        use("wait", {"ids": ["b1x"]}, '{"status": "completed"}'),
        use("get_job", {"id": "b1x"}, "completed"),
        use("process", {"action": "poll", "sessionId": "b1x"}, '{"done": true, "exit_code": 0}'),
        run("wait b1x", exit_code=0),
        [user("<task-notification>\n<task-id>b1x</task-id>\n<status>completed</status></task-notification>")],
    ],
)
def test_a_poll_that_reports_success_ends_a_running_entry(poll):
    assert lines(STARTED + poll) == [f"done: make stock -> finished in the background (#{len(poll) + 1})"]


@pytest.mark.parametrize(
    "reply",
    [
        "<status>failed</status>\n<exit_code>2</exit_code>\n<output>Building\nerror: no disk\nBye</output>",
        "<status>completed</status>\n<exit_code>1</exit_code>\n<stdout>no disk</stdout>",
        "Process exited with code 3\nno disk",
        "Status: FAILED\nReason: no disk",
        '{"job": {"status": "failed", "error": "no disk"}}',
        '{"running": false, "exitCode": 1, "stderr": "no disk"}',
        '{"status": "completed", "conclusion": "failure", "message": "no disk"}',
    ],
)
def test_a_poll_that_reports_failure_fails_the_job_and_not_itself(reply):
    [line] = lines(STARTED + use("check_job", {"job_id": "b1x"}, reply))

    assert line.startswith("failed: make stock -> ")
    assert "no disk" in line


@pytest.mark.parametrize(
    "later",
    [
        use("BashOutput", {"bash_id": "b1x"}, "<status>running</status>\n<stdout>exit code 1</stdout>"),
        use("BashOutput", {"bash_id": "b2y"}, "<status>completed</status>\n<exit_code>0</exit_code>"),
        use("get_order", {"id": "b1x"}, '{"status": "completed"}'),
        use("KillShell", {"shell_id": "b1x"}, "The user denied this tool call."),
    ],
)
def test_a_job_runs_on_until_something_reports_its_own_end(later):
    assert lines(STARTED + later)[0] == "running: make stock -> in the background, ID b1x (#1)"


def test_a_poll_that_cannot_be_read_is_quoted_beside_the_handle():
    poll = use("check_job", {"job_id": "b1x"}, "Auftrag abgebrochen")

    assert lines(STARTED + poll + poll) == [
        "running: make stock -> in the background, ID b1x; last poll: Auftrag abgebrochen (#5)"
    ]


def test_a_killed_job_is_interrupted():
    assert statuses(STARTED + use("KillShell", {"shell_id": "b1x"}, "Killed.")) == ["interrupted"]
    assert statuses(run("make &", "[1] 4242") + run("kill 4242")) == ["interrupted"]


def test_an_action_on_a_job_is_no_poll():
    messages = STARTED + use("publish_export", {"job_id": "b1x"}, '{"status": "success"}')

    assert statuses(messages) == ["running", "done"]


def test_the_end_of_an_earlier_run_leaves_the_later_one_running():
    again = run("make stock", "Command running in background with ID: b2y")
    messages = STARTED + again + use("poll", {"id": "b1x"}, "Process exited with code 0")

    assert "running: make stock -> in the background, ID b2y (#3)" in lines(messages)
    assert listed(messages, "done") == ["make stock"]
