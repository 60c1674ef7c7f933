import json
import threading

import pytest
from typer.testing import CliRunner

from remory.cli.main import app
from remory.engine.no_engine import with_stand_in
from remory.evaluation.agent import server as server_module
from remory.evaluation.agent.conditions import TEXT_CONDITIONS, Conditions
from remory.evaluation.agent.episodes import Start, play
from remory.evaluation.agent.families import FAMILIES, generate_tasks
from remory.evaluation.agent.questions import generate_haystacks
from remory.evaluation.agent.report import CONFIRMED, NOT_CONFIRMED, verdict
from remory.evaluation.agent.server import ModelServer
from remory.evaluation.agent.tasks import Action
from remory.hashing import hash_json
from remory.history.checks import check_messages
from remory.settings import ModelSettings, WorkerSettings
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.scripted_agents import (
    STEP_TOKENS,
    SUMMARY,
    SUMMARY_TOKENS,
    agent,
    gives_up,
    knows_all,
    repeats_itself,
    text_in,
)

ROOM = 400
TASKS = generate_tasks(0, 4, ROOM)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REMORY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(server_module, "_FIRST_PAUSE_S", 0)


def run(url, *flags, measure="agent", code=0):
    words = ["eval", "--measure", measure, "--url", url, "--model", "scripted", "--actor", "unnamed"]
    done = CliRunner().invoke(app, [*words, "--room", str(ROOM), "--limit", "4", *flags], catch_exceptions=False)
    assert done.exit_code == code, done.stderr
    return done


def scores(reply, *flags):
    with scripted_endpoint(reply) as (url, _):
        return json.loads(run(url, "--json", *flags).stdout)


def server_at(url, tmp_path):
    return ModelServer(url=url, model="scripted", replies=tmp_path / "replies", max_tokens=99)


def test_the_tasks_are_those_that_the_published_figures_were_measured_on():
    tasks = generate_tasks(1, 12, 320)

    assert hash_json([[task.history, task.tools, task.compact_at] for task in tasks])[:16] == "5caa4de3adf1c6b8"


@pytest.mark.parametrize("room", [128, 400, 8000])
def test_every_task_is_a_valid_history_that_its_right_action_solves(room):
    tasks = generate_tasks(3, 24, room)

    assert {(task.family, len(task.compact_at) > 1) for task in tasks} == {
        (family, is_thrice) for family in FAMILIES for is_thrice in (False, True)
    }
    for task in tasks:
        assert check_messages(task.history) == task.history
        assert task.run(task.scenario.right_action).solves
        assert not task.run(task.scenario.key_step.action).solves
        assert task.run(Action("no_such_tool", {})).is_error


def test_a_larger_limit_only_adds_tasks_and_another_seed_gives_others():
    def histories(seed, count):
        return [task.history for task in generate_tasks(seed, count, ROOM)]

    assert histories(0, 8)[:4] == histories(0, 4)
    assert not any(history in histories(0, 8) for history in histories(1, 8))


@pytest.mark.parametrize("as_text", [False, True], ids=["native calls", "calls in the text"])
def test_an_agent_that_knows_all_scores_full_marks_and_pays_for_its_summaries(as_text, tmp_path):
    results = scores(agent(TASKS, knows_all, as_text))

    assert list(results["conditions"]) == list(TEXT_CONDITIONS)
    for name, row in results["conditions"].items():
        assert (row["success"], row["repeated_calls"], row["repeated_errors"]) == (1, 0, 0)
        assert row["tokens"] == STEP_TOKENS
        # Three tasks compact once, and one three times.
        num_summaries = 0 if name in ("full", "newest", "masking") else 6 / 4
        assert row["total_tokens"] == STEP_TOKENS + num_summaries * SUMMARY_TOKENS
    assert (tmp_path / "eval.png").read_bytes().startswith(b"\x89PNG")
    assert list(results["skipped"]) == ["memory"]


def test_an_agent_that_always_fails_scores_nothing_and_confirms_nothing():
    results = scores(agent(TASKS, gives_up))

    for name, row in results["conditions"].items():
        assert (row["success"], row["repeated_calls"], row["repeated_errors"]) == (0, 0, 0)
        assert row["verdict"] == (None if name == "summary_plus_text" else NOT_CONFIRMED)


def test_repeats_of_what_was_folded_away_are_counted_for_six_steps():
    by_family = scores(agent(TASKS, repeats_itself))["conditions"]["newest"]["by_family"]

    counts = {name: (row["success"], row["repeated_calls"], row["repeated_errors"]) for name, row in by_family.items()}
    assert counts == {"detour": (0, 6, 6), "once_only": (0, 1, 0), "early_id": (0, 6, 0), "source": (0, 6, 0)}


def test_a_right_call_beside_a_harmful_one_is_no_success(tmp_path):
    task = TASKS[1]
    both = [task.scenario.right_action._asdict(), task.scenario.key_step.action._asdict()]

    with scripted_endpoint(completion(f"<tool_call>{json.dumps(both)}</tool_call>")) as (url, _):
        episode = play(task, Start(messages=task.history), server_at(url, tmp_path))

    assert (episode.success, episode.repeated_calls, episode.is_estimated) == (False, 1, True)


@pytest.mark.parametrize("written", ["[{", "[3, null]", '{"name": "refund", "arguments": "?"}', '{"name": "\\ud83d"}'])
def test_a_malformed_call_fails_the_task_and_not_the_run(written, tmp_path):
    with scripted_endpoint(completion(f"<tool_call>{written}</tool_call>")) as (url, _):
        assert not play(TASKS[1], Start(messages=TASKS[1].history), server_at(url, tmp_path)).success


def test_only_text_with_tools_can_look_things_up():
    def looks_up(task, body):
        if "search_raw_history" not in json.dumps(body["tools"]):
            return None
        if body["messages"][-1]["role"] == "user":
            return Action("search_raw_history", {"query": task.scenario.key_step.result.text})
        found = task.scenario.key_step.result.text in body["messages"][-1]["content"]
        return task.scenario.right_action if found else None

    conditions = scores(agent(TASKS, looks_up))["conditions"]

    assert {name: row["success"] for name, row in conditions.items() if row["success"]} == {"text_with_tools": 1}


@pytest.mark.parametrize("reply", [completion(SUMMARY), completion(f"{SUMMARY} And", "length")], ids=["whole", "cut"])
def test_all_conditions_but_full_fit_one_budget_and_the_baselines_keep_even_a_poor_summary(reply, tmp_path):
    served = with_stand_in(ModelSettings(), "a test")
    with scripted_endpoint(reply) as (url, _):
        for task in generate_tasks(5, 6, ROOM):
            conditions = Conditions(task, ROOM, served, server_at(url, tmp_path), WorkerSettings())
            prefix = len(served.renderer.prefix(task.history[:2], task.tools).ids)
            contexts = {name: conditions.start(name).messages for name in TEXT_CONDITIONS}
            used = {
                name: served.renderer.prompt_length(context[:2], context[2:], task.tools) - prefix
                for name, context in contexts.items()
            }

            assert used.pop("full") > 2 * ROOM
            assert max(used.values()) <= ROOM
            assert min(used["newest"], used["summary_plus_text"], used["text"]) > 0.8 * ROOM
            assert all(context[-1] == task.history[-1] for context in contexts.values())
            assert SUMMARY in contexts["summary"][2]["content"] == contexts["summary_plus_text"][2]["content"]


@pytest.mark.parametrize(
    ("success", "repeats", "cost", "expected"),
    [
        ([-0.05, 0.2], [-2, -0.1], [-900, -1], CONFIRMED),
        ([-0.06, 0.2], [-2, -0.1], [-900, -1], NOT_CONFIRMED),
        ([0.1, 0.2], [-2, 0], [-900, -1], NOT_CONFIRMED),
        ([0.1, 0.2], [-2, -0.1], [-900, 0], NOT_CONFIRMED),
    ],
)
def test_the_verdict_needs_all_three_intervals(success, repeats, cost, expected):
    differences = {"success": {"ci95": success}, "repeated_calls": {"ci95": repeats}, "total_tokens": {"ci95": cost}}

    assert verdict(0.5, differences) == expected
    assert verdict(0, differences) == NOT_CONFIRMED


def test_a_run_that_broke_off_resumes_without_asking_anything_twice(tmp_path):
    knowing = agent(TASKS, knows_all)
    answered = []
    most = [17]

    def until_it_dies(body):
        if len(answered) >= most[0]:
            return 503, {"error": "gone"}
        answered.append(hash_json(body))
        return knowing(body)

    with scripted_endpoint(until_it_dies) as (url, _):
        assert "Repeat the command" in run(url, "--parallel", "1", code=1).stderr
        most[0] = 1000
        torn = next((tmp_path / "cache").rglob("*.json"))
        torn.write_bytes(torn.read_bytes()[:9])
        resumed = run(url, "--json")

    assert len(answered) == len(set(answered)) + 1
    assert "Resuming" in resumed.stderr
    assert "left" in resumed.stderr
    assert json.loads(resumed.stdout)["conditions"] == scores(knowing)["conditions"]
    assert list((tmp_path / "cache").rglob("*.json")) == []


@pytest.mark.parametrize("status", [400, 500])
def test_a_request_that_always_fails_costs_its_episode_unless_all_requests_do(status):
    knowing = agent(TASKS, knows_all)

    def refuses_long_prompts(body):
        if len(body["messages"]) == 1:
            return completion(SUMMARY)
        return (status, "too long") if body["messages"] == TASKS[0].history else knowing(body)

    conditions = scores(refuses_long_prompts)["conditions"]

    assert (conditions["full"]["success"], conditions["text"]["success"]) == (0.75, 1)
    assert conditions["full"]["refusals"] == [f'answered {status}: "too long"']
    with scripted_endpoint((status, "no tools here")) as (url, _):
        assert "no tools here" in run(url, code=1).stderr


def test_requests_run_side_by_side():
    knowing = agent(TASKS, knows_all)
    together = threading.Barrier(4, timeout=30)

    def waits_for_the_others(body):
        if len(body["messages"]) > 20 and "[omitted]" not in text_in(body):
            together.wait()
        return knowing(body)

    assert scores(waits_for_the_others)["conditions"]["full"]["success"] == 1


def test_the_table_has_the_verdict_and_the_work_folder_the_transcripts(tmp_path):
    with scripted_endpoint(agent(TASKS, gives_up)) as (url, _):
        printed = run(url, "--work", "kept").stdout

    assert printed.count(NOT_CONFIRMED) == 6
    assert "fails most tasks even with the full history" in printed
    episodes = [json.loads(line) for line in (tmp_path / "kept" / "episodes.jsonl").read_text().splitlines()]
    assert [each["messages"][-1]["content"] for each in episodes] == ["I cannot do that."] * 28


def test_a_refusal_is_quoted_without_the_key(monkeypatch):
    monkeypatch.setenv("REMORY_UPSTREAM_API_KEY", "a-secret")

    with scripted_endpoint((401, {"error": "a-secret is wrong"})) as (url, requests):
        failed = run(url, code=1).stderr

    assert requests[0]["authorization"] == "Bearer a-secret"
    assert "401" in failed
    assert "*** is wrong" in failed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--measure agent", "needs --url and --model"),
        ("--measure agent --url 127.0.0.1:9 --model m", "--url must look like"),
        ("--measure research --url http://127.0.0.1:9 --model m --data x", "takes no data"),
        ("--measure context --data x --url http://127.0.0.1:9", "go with --measure agent"),
        ("--measure research --soft-tokens", "goes with --measure agent"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(words, cause):
    done = CliRunner().invoke(app, ["eval", *words.split()])

    assert (done.exit_code, cause in done.stderr) == (2, True)


def test_a_planted_answer_occurs_once_and_a_reply_must_single_it_out():
    haystacks = generate_haystacks(0, 15)

    assert [len(each.questions) for each in haystacks] == [12, 3]
    for haystack in haystacks:
        for question in haystack.questions:
            (holder,) = [each["content"] for each in haystack.history if question.answer in each["content"]]
            service = question.text.split()[-2]
            assert (f"the {service} service go to vault {question.answer}" in holder) == (question.hops == 1)
            assert question.is_answered_by(f"It is #{question.answer}.")
            assert not question.is_answered_by(f"{question.answer}1")
            assert not question.is_answered_by(f"{question.answer} or {question.rivals[0]}")


def test_research_and_one_search_are_marked_apart_at_equal_tokens():
    questions = generate_haystacks(0, 4)[0].questions

    def reply(body):
        prompt = body["messages"][0]["content"]
        asked = next((each for each in questions if each.text in prompt), None)
        if prompt.startswith("Answer a question"):
            text = json.dumps({"answer": asked.answer})
        elif prompt.startswith("These passages"):
            assert len(prompt) < 6 * 900
            text = asked.answer if asked.hops == 1 else "I do not know."
        else:
            text = json.dumps({"enough": True, "keywords": ["vault"]})
        status, answer = completion(text)
        return status, answer | {"usage": {"prompt_tokens": 290, "completion_tokens": 10}}

    with scripted_endpoint(reply) as (url, _):
        results = json.loads(run(url, "--json", measure="research").stdout)
        printed = run(url, measure="research").stdout

    assert results["all"]["research"] == {"right": 1, "tokens": 900}
    assert (results["one_hop"]["search"]["right"], results["two_hop"]["search"]["right"]) == (1, 0)
    assert results["all"]["lead"]["mean"] == 0.5
    assert "+100%" in printed
