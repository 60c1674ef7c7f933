import json

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from remory.cli.main import app
from remory.hashing import hash_file
from remory.model.tokens import to_tensor
from tests.compatibility.breaks import missing_json_keys
from tests.support.histories import history, user
from tests.support.paths import DATA, SAMPLE, read_sample
from tests.support.stack import Stack

SUBCOMMANDS = ("list", "show", "retry", "cancel")
FETCH_KEYS = {
    "session",
    "version",
    "summary",
    "num_soft_tokens",
    "source_tokens",
    "context_tokens",
    "messages",
    "ledger",
}


def test_compact_then_fetch_from_another_process(stack, client, session, tmp_path):
    compacted = stack.json("compact", SAMPLE, "--session", session, "--budget", 2000)
    fetched = stack.json("fetch", session, "--out", tmp_path / "new")

    memory, manifest = client.fetch(session), json.loads((tmp_path / "new" / "manifest.json").read_text())
    assert set(fetched) >= FETCH_KEYS
    assert compacted == fetched | {"job": manifest["job"]}
    assert fetched["messages"] == memory.apply(read_sample()[0]).messages
    assert fetched["context_tokens"] <= 2000 < fetched["history_tokens"]
    assert fetched["num_soft_tokens"] < fetched["source_tokens"] < fetched["history_tokens"]
    assert load_file(tmp_path / "new" / "memory.safetensors")["soft_tokens"].equal(to_tensor(memory.soft_tokens))
    assert hash_file(tmp_path / "new" / "memory.safetensors") == manifest["soft_tokens"]["sha256"]


def test_standard_input_a_summary_file_and_no_wait(stack, client, session, tmp_path):
    summary = "[bold]Read[/bold] :smile: \x1b[2J"
    (tmp_path / "summary.txt").write_text(summary + "\n", encoding="utf-16")
    words = ("compact", "-", "--session", session, "--budget", 900, "--summary-file", tmp_path / "summary.txt")

    queued = stack.json(*words, "--no-wait", input=json.dumps(history(20)))

    job = client.compact(session, history(20), budget=900, summary=summary)
    assert queued == {"job": job.id}
    assert job.result(timeout=120).summary == summary
    assert "[bold]Read[/bold] :smile: \\x1b[2J" in stack.run("fetch", session).stdout


def test_ask_resumes_the_actor_as_for_transformers_does(stack, client, session, encoder, tiny):
    memory = client.compact(session, history(20), budget=900).result(timeout=120)
    context, tokenizer = memory.apply([*history(20), user("What next?")]), AutoTokenizer.from_pretrained(tiny["actor"])

    for flags, soft_tokens in (((), True), (("--text-only",), False)):
        answer = stack.json("ask", session, "What next?", "--max-tokens", 6, *flags)

        inputs = context.for_transformers(encoder.actor.model, tokenizer, soft_tokens=soft_tokens)
        expected = tokenizer.decode(encoder.actor.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0])
        assert (answer["answer"], answer["num_soft_tokens"]) == (
            expected.strip(),
            len(memory.soft_tokens) * soft_tokens,
        )


def test_sessions_lists_one_tenants_sessions(stack):
    client, as_tenant = stack.client(tenant="listed"), Stack(stack.home, tenant="listed")
    assert as_tenant.json("sessions") == {"sessions": []}
    client.compact("b/1", history(20), budget=900).result(timeout=120)
    client.compact("a", history(20), budget=10)

    rows = as_tenant.json("sessions")["sessions"]

    assert [(row["session"], row["version"]) for row in rows] == [("a", None), ("b/1", 1)]
    assert "no memory yet" in as_tenant.run("sessions").stdout


def test_jobs_are_listed_shown_cancelled_and_retried_and_a_session_is_deleted(idle, monkeypatch):
    for name, value in idle.connection.items():
        monkeypatch.setenv(f"REMORY_{name.upper()}", value)

    def run(*words, code=0):
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == code, done.output
        if "--json" not in words:
            return done.stdout
        printed, command = json.loads(done.stdout), " ".join(words[:2] if words[1] in SUBCOMMANDS else words[:1])
        assert missing_json_keys("(failure)" if code else command, printed) == []
        return printed

    failed = idle.client().compact("a/b", history(20), budget=10)
    idle.work()
    queued = idle.client().compact("c", history(20), budget=900)

    rows = run("jobs", "--json")["jobs"]
    assert [(row["job"], row["session"], row["status"]) for row in rows] == [
        (queued.id, "c", "queued"),
        (failed.id, "a/b", "failed"),
    ]
    assert run("jobs", "list", "--status", "queued", "--json")["jobs"] == rows[:1]
    assert run("jobs", "--session", "a/b", "--json")["jobs"] == rows[1:]
    assert "never cut" in run("jobs", "show", failed.id)
    assert "it is failed" in run("jobs", "cancel", failed.id, "--json", code=1)["error"]
    assert "no job" in run("jobs", "show", "0" * 32, "--json", code=2)["error"]
    assert run("jobs", "cancel", queued.id, "--json")["status"] == "cancelled"
    assert run("jobs", "retry", queued.id, "--json")["status"] == "queued"
    idle.work()
    assert queued.result(timeout=0).version == 1
    assert [run("delete", "c", "--json")["deleted"] for _ in range(2)] == [True, False]
    assert queued.id not in run("jobs")


def test_a_session_without_memory_says_so(stack):
    assert stack.json("fetch", "nobody", code=1)["error"] == "session 'nobody' has no memory yet"


def test_a_budget_below_the_fixed_part_is_bad_input(stack, session):
    error = stack.json(
        "compact", DATA / "awkward" / "nothing-to-fold.json", "--session", session, "--budget", 1500, code=2
    )

    assert error["error_type"] == "BudgetError"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.json", "--session", "s"], "absent.json cannot be read"),
        ([SAMPLE, "--session", ""], "session id"),
        ([SAMPLE, "--session", "s", "--summary-file", "-"], "summary is empty"),
        ([SAMPLE, "--session", "s", "--budget", "0"], "--budget"),
    ],
)
def test_bad_input_exits_with_2_and_starts_nothing(tmp_path, words, cause):
    unstarted = Stack(tmp_path / "home")

    assert cause in unstarted.json("compact", *words, code=2, input="")["error"]
    assert not unstarted.home.exists()
