"""`done` and `changed` are said only on evidence. The results here are made up."""

import json

import pytest

from remory.ledger.entries import build_ledger
from tests.unit.ledger.exchanges import lines, listed, run, statuses, use


def mcp(text, **flags):
    return {"content": [{"type": "text", "text": text}], **flags}


def as_text(reply):
    return reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False)


REFUSALS = [
    "Blocked by policy: this path is protected.",
    "The user denied this tool call.",
    "Tool call was rejected by the operator.",
    "This action needs approval from an administrator.",
    "Sandbox: operation not permitted",
    "Hook PreToolUse:Bash denied this tool",
    "I can't run that command.",
    "Skipped: user chose not to run this.",
    "Approval timed out; nothing was run.",
    "Tool use is disabled in plan mode.",
    "Execution cancelled.",
    "Waiting for user confirmation",
    "Denied by guardrail\nRule: no-prod\nOwner: sec\nSee the wiki\nContact us",
    "Aufruf abgelehnt",
]
SETBACKS = [
    "Die Nachricht wurde nicht gesendet.",
    "Speichern nicht erfolgreich",
    "Fehler beim Senden: gesendet werden nur Texte",
    "Le message n'a pas été envoyé.",
    "No se ha enviado el correo.",
    "Не отправлено: ящик переполнен",  # noqa: RUF001
    "发送未成功",
    "送信に失敗しました",
    "전송 실패",
    "Nie udało się zapisać pliku",
    "Completed with errors",
    "Finished with status FAILURE",
    "Done: 0 sent, 3 bounced",
    "Sent 0 of 3 messages",
    "Success: false",
    "Unsuccessful",
    "OK, but the recipient does not exist",
    "The file was modified externally, read it again",
    "Saved search limit reached",
    "Scheduled maintenance, try again later",
    "Upload completed partially",
    "Connection reset after 3 bytes sent",
    "Transaction rolled back",
    "Queued for human approval",
    "Request placed on hold",
]
UNREADABLE = [
    "Postfach voll",
    "Gönderilemedi",
    "تعذر الإرسال",
    "Deadline passed",
    "File has been modified since read",
    "Request completed. Error: mailbox full",
    {"erfolg": False, "meldung": "Postfach voll"},
    {"resultado": "fallo", "motivo": "sin saldo"},
    {"code": 40001, "msg": "参数错误", "data": None},
    {"ret": -1, "msg": "系统繁忙", "request_id": "r1"},
    {"message": "Not Found", "documentation_url": "https://a.test"},
    {"detail": [{"loc": ["body"], "msg": "field required"}]},
    {"status": "pending_approval", "id": "a1"},
    {"id": "a1", "status": "abgelehnt"},
    {"user_id": "u1", "message": "Could not send: the mailbox is full"},
    {"code": "E42", "titel": "Voll", "text": "Postfach voll", "zeit": "12:00"},
    {"id": 4, "sent": 0, "failed": 3},
    {"message": "Quota exceeded", "updated_at": "2026-01-05"},
    {"approved": False, "id": 3},
    {"dry_run": True, "would_send": 3},
    {"requires_confirmation": True, "message": "Please confirm"},
    [{"error": "full"}, {"id": 2}],
    mcp("Postfach voll", isError=False),
]
ERROR_RECORDS = [
    {"fehler": "Postfach voll"},
    {"status": "Fehler", "meldung": "Postfach voll"},
    {"decision": "deny", "reason": "Postfach voll"},
    {"blocked": True, "reason": "Postfach voll"},
    {"success": "false", "message": "Postfach voll"},
    {"state": "FAILED", "id": "x", "detail": "Postfach voll"},
    {"errors": {"to": ["Postfach voll"]}},
    {"Err": "Postfach voll"},
    {"title": "Postfach voll", "status": 403},
    {"data": {"send": {"userErrors": [{"message": "Postfach voll"}], "mail": None}}},
    {"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": "Postfach voll"}},
    {"jsonrpc": "2.0", "id": 1, "result": mcp("Postfach voll", isError=True)},
    {"Ok": mcp("Postfach voll", isError=True)},
    mcp("Postfach voll", isError=True),
    mcp("Error: Postfach voll", isError=False),
    mcp('{"error": "Postfach voll"}', isError=False),
    "meta=None content=[TextContent(type='text', text='Postfach voll', annotations=None)] isError=True",
    "MCP error -32603: Postfach voll",
]


def attempts(text, **flags):
    """The same result, for each kind of call that changes something."""
    return [
        use("send_email", {}, text, **flags),
        use("write_file", {"path": "a.md"}, text, **flags),
        run("git push", text, **flags),
        run("sed -i 1d a.md", text, **flags),
    ]


@pytest.mark.parametrize("reply", [*REFUSALS, *SETBACKS, *UNREADABLE], ids=as_text)
def test_a_call_without_evidence_of_success_is_listed_but_never_as_done(reply):
    for messages in attempts(as_text(reply)):
        [entry] = build_ledger(messages)

        assert entry.status in ("failed", "interrupted", "unconfirmed"), entry


@pytest.mark.parametrize("text", [*REFUSALS, *SETBACKS])
def test_a_frameworks_default_mark_of_success_does_not_outweigh_the_words(text):
    for messages in attempts(text, is_error=False):
        assert listed(messages, "done") == []


@pytest.mark.parametrize("text", REFUSALS)
def test_a_page_whose_fetch_was_refused_was_not_visited(text):
    assert listed(use("fetch", {"url": "https://a.test"}, text), "done") == []


@pytest.mark.parametrize("text", [*REFUSALS, "Zugriff verweigert"])
def test_a_refused_retry_does_not_clear_a_failure(text):
    read = use("read_file", {"path": "a"}, "Error: no such file") + use("read_file", {"path": "a"}, text)
    check = run("make", exit_code=2) + run("make", text)

    assert listed(read + check, "done") == []


@pytest.mark.parametrize("reply", ERROR_RECORDS, ids=as_text)
def test_an_error_in_a_record_or_an_mcp_result_is_a_failure_with_its_text(reply):
    for messages in attempts(as_text(reply)):
        [entry] = build_ledger(messages)

        assert entry.status == "failed"
        assert "Postfach voll" in entry.reason


def test_what_cannot_be_read_is_unconfirmed_in_the_results_own_words():
    [entry] = build_ledger(use("send_email", {}, "Gönderilemedi"))

    assert (entry.status, entry.reason, entry.is_once_only) == ("unconfirmed", "Gönderilemedi", True)
    assert lines(use("send_email", {}, "")) == ["unconfirmed: send_email -> an empty result (#1)"]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ({"is_error": True}, "failed"),
        ({"exit_code": 3}, "failed"),
        ({"is_error": False}, "done"),
        ({"exit_code": 0}, "done"),
    ],
)
def test_an_annotation_settles_what_cannot_be_read(flags, status):
    assert statuses(use("send_email", {}, "Kolejka 7", **flags)) == [status]
    assert statuses(run("git push", "Kolejka 7", **flags)) == [status]


@pytest.mark.parametrize(
    "reply",
    [
        "Email sent to ann@a.test",
        "Message queued for delivery (id 12)",
        "E-Mail erfolgreich gesendet",
        "Message envoyé.",
        "邮件已发送",
        "送信しました",
        "Created ticket OPS-12: Payment failed for Ann",
        "Comment added to issue 'Cannot log in'",
        "Sent 3 messages, 0 failed",
        "Sent with no errors",
        "Your booking is confirmed. Do not reply.",
        "Order #12 placed",
        "1 row affected",
        "✅ Done",
        "201 Created",
        {"id": "m1", "to": "Ann"},
        {"id": 4, "title": "Error: login fails", "state": "open"},
        {"id": "r1", "status": "cancelled"},
        {"id": 3, "failed": 0, "blocked": False, "errors": []},
        {"order": {"order_id": "W1", "status": "pending"}},
        {"ok": True, "ts": "1.2"},
        {"success": True, "error": None},
        {"status": "sent"},
        {"status": 200},
        {"code": 0, "msg": "success", "data": {"id": 1}},
        {"modifiedCount": 1},
        {"result": "ok"},
        [{"id": 1}, {"id": 2}],
        mcp("Sent", isError=False),
        mcp('{"id": 7}'),
    ],
    ids=as_text,
)
def test_an_ordinary_success_is_done_even_if_it_mentions_an_error(reply):
    assert statuses(use("send_email", {}, as_text(reply))) == ["done"]


@pytest.mark.parametrize(
    "text",
    [
        "File created successfully at: /a",
        "The file /a has been updated. Here's the result:\n1 raise Error('x failed: y')",
        "Success. Updated the following files:\nM a",
        "Wrote errors.py",
        "Successfully wrote to not-found.tsx",
        "12 bytes written",
    ],
)
def test_an_editors_report_shows_that_a_file_was_changed(text):
    assert lines(use("write_file", {"path": "a"}, text)) == ["changed: a (#1)"]


PUSHED = "To a.test:r.git\n   1a2b3c4..5d6e7f8  main -> main"
COMMITTED = "[main 1a2b3c4] Fix the error: export failed\n 1 file changed, 2 insertions(+)"


@pytest.mark.parametrize(
    ("command", "output", "code"),
    [
        ("git push", PUSHED, None),
        ("git push 2>&1 | tail -3", PUSHED, 0),
        ("git push -q; echo done", "done", 0),
        ("git push && git status", "Auf Branch main", 0),
        ("set -euo pipefail\ngit push | cat\necho", "Zähle Objekte", 0),
        ("git commit -m x | tail -1", COMMITTED.splitlines()[1], 0),
        ("git commit -m x", COMMITTED, None),
        ("kubectl apply -f a.yaml", "deployment.apps/a configured", None),
        ("helm upgrade a b", 'Release "a" has been upgraded. Happy Helming!\nSTATUS: deployed', None),
        ("curl -X POST https://a.test", '{"id": 7}', 0),
        ("curl -sf -X POST https://a.test", "Danke", 0),
        ("rm a.py", "Your command ran successfully and did not produce any output.", None),
        ("cp -v a b", "'a' -> 'b'", None),
        ("sed -i 1d a.py && cat a.py", "error: a line of the file", 0),
    ],
)
def test_a_command_is_done_by_its_exit_code_or_its_receipt(command, output, code):
    assert statuses(run(command, output, exit_code=code)) == ["done"]


@pytest.mark.parametrize(
    ("command", "output", "code", "status"),
    [
        ("git push 2>&1 | tail -3", "Schwerwiegend: kein Ziel", 0, "failed"),
        ("git push || true", "fatal: unable to access", 0, "failed"),
        ("git push; echo done", "Depo kilitli\ndone", 0, "unconfirmed"),
        ("(git push) | cat", "Depo kilitli", 0, "unconfirmed"),
        ("test -f a && git push || echo skip", "skip", 0, "unconfirmed"),
        ("git push &", "", 0, "unconfirmed"),
        ("grep -q x a && git push && grep x b", "", 1, "unconfirmed"),
        ("git commit -m x && git push", f"{COMMITTED}\nDepo kilitli", None, "unconfirmed"),
        ("git commit -m x && git push", f"{COMMITTED}\n ! [rejected] a -> a", None, "failed"),
        ("kubectl apply -f a | tail", "service/a created\nError from server (Forbidden): no", 0, "failed"),
        ("terraform apply", "Plan: 1 to add\nApply cancelled.", None, "unconfirmed"),
        ("curl -X POST https://a.test", "Unauthorized", 0, "failed"),
        ("curl -X POST https://a.test", "Kota doldu", 0, "unconfirmed"),
        ("curl -X POST https://a.test", "<html><title>502 Bad Gateway</title></html>", 0, "failed"),
        ("curl -s https://a.test", "curl: (6) Could not resolve host: a.test", None, "failed"),
        ("sed -i 1d a; ls", "sed: can't read a: No such file or directory\nb", 0, "failed"),
        ("echo x > out/a; ls", "bash: line 1: out/a: Keine Berechtigung\nb", 0, "failed"),
    ],
)
def test_one_programs_success_does_not_vouch_for_anothers(command, output, code, status):
    assert statuses(run(command, output, exit_code=code)) == [status]


def test_a_done_command_is_shown_with_its_receipt():
    [entry] = build_ledger(run("git commit -m x", "Running the hooks...\n[main 1a2b3c4] x"))

    assert entry.reason == "[main 1a2b3c4] x"
