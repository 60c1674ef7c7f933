import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.ledger.entries import build_ledger
from tests.support.histories import assistant, call, calls, history, result, user
from tests.support.paths import DATA, shared_file
from tests.unit.ledger.exchanges import lines, listed, run, use

TRACEBACK = "Traceback (most recent call last):\n  File \"a.py\", line 1\n    go()\nKeyError: 'zone'"


def test_the_open_failures_have_their_exact_target_reason_count_and_position():
    messages = json.loads((DATA / "awkward" / "failures-real-and-not.json").read_text())["messages"]

    assert [(e.target, e.reason, e.count, e.position) for e in build_ledger(messages) if e.is_open] == [
        ("https://tides.example.org/v1/holm.csv", "HTTP 404 Not Found", 3, 13),
        ("config/tides.toml", "Error: no such file: config/tides.toml", 1, 15),
        ("make tides", "make: *** No rule to make target 'tides'. Stop. (exit code 2)", 1, 21),
    ]


def test_an_unanswered_call_is_interrupted_or_running_and_never_done():
    messages = json.loads((DATA / "awkward" / "unanswered-calls.json").read_text())["messages"]

    assert [(e.target, e.status) for e in build_ledger(messages)] == [
        ("make reindex", "interrupted"),
        ("make lint", "running"),
    ]


@pytest.mark.parametrize(
    ("exchange", "reason"),
    [
        (run("make", "boom\n[exit code 2]"), "boom (exit code 2)"),
        (run("make", "Exit code 2\nboom"), "boom (exit code 2)"),
        (run("make", "Exit code: 2\nWall time: 1 s\nOutput:\nboom"), "boom (exit code 2)"),
        (run("make", "Chunk ID: a\nWall time: 1 s\nProcess exited with code 2\nOutput:\nboom"), "boom (exit code 2)"),
        (run("make", "boom\n\nCommand exited with code 2"), "boom (exit code 2)"),
        (run("make", "boom\n[The command completed with exit code 2.]\n[Command finished with exit code 2]"), "boom"),
        (run("make", "<returncode>-9</returncode>\n<output>\n</output>"), "exit code -9"),
        (run("make", '{"output": "boom", "metadata": {"exit_code": 2}}'), "boom (exit code 2)"),
        (run("make", '{"stdout": "", "stderr": "boom", "returncode": 2}'), "boom (exit code 2)"),
        (run("make", "boom", exit_code=2), "boom (exit code 2)"),
        (run("make", "boom", is_error=True), "boom"),
        (run("python a.py", f"{TRACEBACK}\ncleaning up\n[exit code 0]"), "KeyError: 'zone'"),
        (run("python a.py | grep ok", f"{TRACEBACK}\n[exit code 1]"), "KeyError: 'zone'"),
        (run("python a.py > log; cat log", TRACEBACK), "KeyError: 'zone'"),
        (run("pytest | tail -1", "=== 2 failed, 3 passed in 0.5s ===\n[exit code 0]"), "2 failed"),
        (run("grep x missing", "grep: missing: No such file or directory\n[exit code 2]"), "No such file"),
        (run("cat missing", "cat: missing: No such file or directory"), "No such file"),
        (run("tree", "bash: tree: command not found"), "command not found"),
        (run("curl -i https://a.test", "HTTP/2 503\nserver: x\n[exit code 0]"), "HTTP/2 503"),
        (run("make", "Output: boom\nExit Code: 1\nSignal: (none)\nBackground PIDs: (none)"), "exit code 1"),
        (run("make", "{'rc': 2, 'stderr': 'boom'}"), "boom (exit code 2)"),
        (run("make && grep -c x a.js", "Build FAILED: 2 problems\n[exit code 1]"), "Build FAILED"),
        (run("git push | tail", "error: failed to push\n[exit code 0]"), "failed to push"),
        (run("git push | tail", "! [rejected] a (fetch first)\nerror: failed to push\n[exit code 0]"), "fetch first"),
        (run("npm publish", "a\nb\nc\nnpm ERR! code E403"), "E403"),
        (run("make", "Deploying\n[call failed]"), "Deploying"),
        (use("python", {"code": "go()"}, f"Starting\n{TRACEBACK}"), "KeyError"),
        (use("send", {}, "{'success': False, 'error': 'mailbox full'}"), "mailbox full"),
        (use("send", {}, '[{"type": "text", "text": "Error: mailbox full"}]'), "mailbox full"),
        (use("send", {}, "错误:发送失败"), "发送失败"),
        (use("pay", {}, '{"result": {"status": "declined"}}'), "declined"),
        (use("pay", {}, '{"error": {"code": 4, "message": "Card declined"}}'), "Card declined"),
        (use("pay", {}, '{"success": false, "message": "Card declined"}'), "Card declined"),
        (use("pay", {}, '{"status": "failed", "reason": "Card declined"}'), "Card declined"),
        (use("get_user", {}, '{"errors": [{"message": "No such user"}]}'), "No such user"),
        (use("fetch", {"url": "https://a.test"}, "Error fetching the page: timed out"), "timed out"),
        (use("fetch", {"url": "https://a.test"}, "403 Forbidden"), "403"),
        (use("Read", {"file_path": "a"}, "<tool_use_error>File does not exist.</tool_use_error>"), "does not exist"),
        (use("read_file", {"path": "a"}, "FileNotFoundError: [Errno 2] No such file or directory: 'a'"), "No such"),
        (use("edit", {"path": "a"}, "Could not find the exact text in a."), "Could not find"),
    ],
)
def test_failures_are_seen_however_they_are_reported(exchange, reason):
    [entry] = build_ledger(exchange)

    assert (entry.status, entry.position) == ("failed", 1)
    assert reason in entry.reason


@pytest.mark.parametrize(
    "exchange",
    [
        run("cd src && grep -rn TODO .", "[exit code 1]"),
        run("pip freeze | grep mysql", "Exit code 1", is_error=True),
        run("git -C repo grep TODO", "", exit_code=1),
        run("diff a b", "< error: x\n[exit code 1]"),
        run("cat crash.log", f"{TRACEBACK}\n[exit code 0]"),
        run("sudo tail -n 9 crash.log | head", TRACEBACK),
        run("cat crash.log", "Error: disk full"),
        run("grep -n exit run.log", "7:[exit code 3]\n[exit code 0]"),
        run("cat <<'EOF' > a.py\npython b.py; grep x\nEOF", "[exit code 0]"),
        run("pytest", "14 passed, 0 failed in 0.90s"),
        run("make", "Errors: 0"),
        run("docker compose logs api", TRACEBACK),
        run("ssh web1 'tail -50 app.log'", TRACEBACK),
        run("tail -1 ci.log", "Process exited with code 1", is_error=False),
        use("read_file", {"path": "404.json"}, '{"error": "Not found"}'),
        use("create_issue", {}, "Created issue 12: Login failed with SSO"),
        use("read_file", {"path": "crash.log"}, TRACEBACK),
        use("read_file", {"path": "run.log"}, "boom\n[exit code 2]"),
        use("read_file", {"path": "app.log"}, "ERROR: could not open the port\n" * 9),
        use("read_file", {"path": "reply.json"}, '{"error": "Card declined"}'),
        use("str_replace_editor", {"command": "view", "path": "a.log"}, TRACEBACK),
        use("Grep", {"pattern": "denied"}, "app.log:3: Permission denied"),
        use("fetch", {"url": "https://a.test"}, "Error handling in Go\n" + "A guide.\n" * 9),
        use("get_payment", {}, '{"id": 7, "status": "failed"}'),
        use("get_address", {}, '{"error": "", "response": "Main Street"}'),
    ],
)
def test_no_match_and_quoted_errors_are_not_failures(exchange):
    assert listed(exchange, "failed") == []


@pytest.mark.parametrize(
    ("reply", "target"),
    [
        ("Like:\n```python\nx\n```\nSo:\n```bash\nmake a\n```", "make a"),
        ("```\nmake a\n```", "make a"),
        ("<function=terminal>\n<parameter=command>make a</parameter>\n", "make a"),
        ('<tool_call>{"name": "read_file", "arguments": {"path": "a.md"}}</tool_call>', "a.md"),
        ('Thought: look.\nAction: fetch\nAction Input: {"url": "https://a.test"}', "https://a.test"),
        ('{"commands": [{"keystrokes": "make a\\n"}]}', "make a"),
        ("<execute_bash>\nmake a\n</execute_bash>", "make a"),
    ],
)
def test_calls_written_as_text_count_only_if_they_were_run(reply, target):
    assert listed([assistant(reply), user("Observation: Error: no such file")], "failed") == [target]
    assert build_ledger([assistant(reply), user("Error: that is what I got.")]) == []


@pytest.mark.parametrize(
    ("tool", "arguments", "target"),
    [
        ("shell", {"command": ["bash", "-lc", "make a"]}, "make a"),
        ("shell", {"command": ["rm", "a b"]}, "rm 'a b'"),
        ("write_file", '{"path": "a.md", "content": "No sailings on the', "a.md"),
        ("apply_patch", {"input": "*** Begin Patch\n*** Update File: a.md\n@@"}, "a.md"),
        ("book", {"seat": "4", "day": "Mon"}, 'book {"day": "Mon", "seat": "4"}'),
    ],
)
def test_the_target_is_exact(tool, arguments, target):
    assert listed(use(tool, arguments, "No.", is_error=True), "failed") == [target]


def test_reused_ids_and_results_out_of_order_are_paired_rightly():
    messages = [
        calls(call("1", "lost")),
        user("Go on."),
        calls(call("1", "good"), call("2", "bad"), call("2", "fine")),
        result("2", "[exit code 1]"),
        result("1", "[exit code 0]"),
        result("2", "[exit code 0]"),
    ]

    assert [(e.target, e.status) for e in build_ledger(messages)] == [("lost", "interrupted"), ("bad", "failed")]


def test_only_the_same_deed_clears_a_failure():
    failures = use("edit", {"path": "a"}, "Error: no match") + use("read", {"path": "b"}, "Error: no such file")

    assert listed(failures + use("read", {"path": "a"}, "text"), "failed") == ["a", "b"]
    assert listed(failures + use("write", {"path": "a"}, "ok") + run("echo x > b"), "failed") == []
    assert listed(run("make", exit_code=1) + run("make", "Command aborted"), "failed") == ["make"]


def test_a_command_in_another_folder_is_another_command():
    in_api = use("shell", {"command": "npm test", "workdir": "api"}, "", exit_code=1)

    assert listed(in_api + use("shell", {"command": "npm test", "workdir": "web"}, ""), "failed") == ["npm test"]


def test_an_action_whose_result_is_only_words_shows_them():
    assert lines(use("send_email", {}, "Postfach voll")) == ["unconfirmed: send_email -> Postfach voll (#1)"]
    assert lines(use("send_email", {}, "Sent to Ann")) == ["done: send_email -> Sent to Ann (#1)"]


def test_a_failed_repeat_does_not_hide_that_the_action_was_done():
    messages = use("cancel_order", {"id": 7}, "{}") + use("cancel_order", {"id": 7}, "Error: already cancelled")

    assert [entry.status for entry in build_ledger(messages)] == ["done", "failed"]


@pytest.mark.parametrize(
    ("exchange", "done"),
    [
        (run("sed -i 's/a/b/' x.py && cat <<EOF > 'y z.py'\na > b\nEOF\nls 2>&1 >/dev/null"), ["x.py", "y z.py"]),
        (run("sed -Ei 's/a+/b/' x.py"), ["x.py"]),
        (run("sed -ri.bak -e 1d -e 2d x.py"), ["x.py"]),
        (run("perl -0777pi -e 's/a/b/' x.py"), ["x.py"]),
        (run("perl -pe 's/a/b/' -i x.py"), ["x.py"]),
        (run("perl report.pl -i x.csv"), []),
        (run("perl -Ilib -ne print x.py"), []),
        (run("python -c 'print(1 > 0)'"), []),
        (run("curl -s https://a.test/b | jq ."), ["https://a.test/b"]),
        (run("curl -X POST https://a.test/b"), ["curl -X POST https://a.test/b"]),
        (run("git push origin main"), ["git push origin main"]),
        (run("git status"), []),
        (run("cd api && echo x > config.yml && mv a.ts ."), ["api/config.yml", "api/a.ts"]),
        (run("kubectl apply --dry-run=client; git push -n; gh release list"), []),
        (run("git push", "User rejected this tool call."), []),
        (run("terraform apply", "Command running in background with ID: b1"), []),
        (use("python", {"code": "rows[rows.age > 30]"}, "ok"), []),
        (use("str_replace_editor", {"command": "create", "path": "x.py"}, "Created."), ["x.py"]),
        (use("WebFetch", {"url": "https://a.test"}, "A page."), ["https://a.test"]),
        (use("send_email", {"to": "Ann"}, "Sent."), ['send_email {"to": "Ann"}']),
        (use("refuel_data", {}, "OK"), ["refuel_data"]),
        (use("get_order_details", {"id": 7}, "{}"), []),
        (use("TodoWrite", {"todos": []}, "OK"), []),
    ],
)
def test_files_visits_and_once_only_actions_are_listed(exchange, done):
    assert listed(exchange, "done") == done


def test_a_results_text_cannot_add_lines_to_the_ledger():
    messages = use("pay", {}, json.dumps({"error": "No.\n- done: refund \ud83d"}))

    assert lines(messages) == ["failed: pay -> No. - done: refund \ufffd (#1)"]


@pytest.mark.parametrize(
    "messages",
    [
        run("curl -X POST -H 'Authorization: Bearer made-up-7f3a9c21d4' https://a.test", "", exit_code=0),
        run("make", "error: cannot reach postgres://app:made-up-7f3a9c21d4@db/stock", exit_code=1),
        use("fetch", {"url": "https://a.test/?api_key=made-up-7f3a9c21d4"}, "A page."),
        use("log_in", {"password": "made-up-7f3a9c21d4"}, "Hm, made-up-7f3a9c21d4?"),
        # The reason is cut in the middle of the credential.
        use("pay", {}, f"Error: {'x' * 170} API_KEY=made-up-7f3a9c21d4"),
        run("export API_KEY=made-up-7f3a9c21d4") + run("make", "error: bad made-up-7f3a9c21d4", exit_code=1),
        run("make", "Command running in background with ID: b1")
        + use("poll", {"id": "b1"}, "API_KEY=made-up-7f3a9c21d4"),
    ],
)
def test_no_entry_holds_a_credential_or_the_start_of_one(messages):
    [entry] = build_ledger(messages)

    assert "[masked]" in str(entry)
    assert "made-up" not in repr(entry)


values = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=3)
keys = st.sampled_from(["command", "path", "url", "method", "error", "errors", "status", "exit_code", "metadata"])
objects = st.dictionaries(keys, values).map(json.dumps) | st.text()


@given(st.sampled_from(["bash", "read", "apply_patch", "", "工具"]), objects, objects)
def test_any_call_and_result_give_a_ledger_of_plain_text(tool, arguments, text):
    entries = build_ledger([*history(0), *use(tool, arguments, text)])

    assert all(entry.position == 3 and "\n" not in str(entry) for entry in entries)


def test_non_zero_exits_in_real_runs_are_failures_when_they_happen():
    exits = missed = 0
    for line in gzip.decompress(shared_file("corpus/mini-swe-agent-swebench.jsonl.gz").read_bytes()).splitlines():
        messages = json.loads(line)["messages"]
        for at, message in enumerate(messages):
            if message["role"] == "user" and re.match(r"<returncode>-?[1-9]", message["content"]):
                exits += 1
                is_no_match = "grep" in messages[at - 1]["content"] and "<returncode>1<" in message["content"]
                missed += not is_no_match and not listed(messages[at - 1 : at + 1], "failed")

    assert (exits, missed) == (616, 0)
