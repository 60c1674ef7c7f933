"""`remory eval --measure agent` beside the real service."""

import json

from remory.evaluation.agent.conditions import Conditions
from remory.evaluation.agent.families import generate_tasks
from remory.evaluation.agent.server import ModelServer
from remory.settings import WorkerSettings
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.scripted_agents import STEP_TOKENS, agent, text_in

ROOM = 500


def test_the_text_condition_is_what_the_service_makes(idle, tmp_path):
    served = idle.engine.served_model()
    client = idle.client()

    def summary(body):
        return completion(f"The steps so far took {len(text_in(body))} letters to tell.")

    with scripted_endpoint(summary) as (url, _):
        server = ModelServer(url=url, model="m", replies=tmp_path, max_tokens=999)
        for task in generate_tasks(0, 3, ROOM):
            ours = Conditions(task, ROOM, served, server, WorkerSettings()).start("text").messages
            budget = len(served.renderer.prefix(task.history[:2], task.tools).ids) + ROOM
            for length in task.compact_at:
                client.compact(task.name, task.history[:length], tools=task.tools, budget=budget, soft_tokens=False)
                idle.work(summary_source="endpoint", summary_url=url)
            theirs = client.fetch(task.name).apply(task.history).messages

            # The markers differ, and with them the room for the notes' last few tokens.
            assert ours[2]["content"].rpartition("[")[0] == theirs[2]["content"].rpartition("[")[0]
            assert ours[4:] == theirs[4:]
            lines = [set(each[3]["content"].splitlines()) for each in (ours, theirs)]
            assert len(lines[0] & lines[1]) > 0.8 * len(lines[0] | lines[1])


def test_the_memory_condition_sends_the_services_soft_tokens_and_leaves_no_session(stack, tiny, tmp_path):
    tasks = generate_tasks(0, 3, ROOM)

    def needs_soft_tokens(task, body):
        return task.scenario.right_action if "prompt_embeds" in text_in(body) else None

    with scripted_endpoint(agent(tasks, needs_soft_tokens)) as (url, _):
        words = ["eval", "--measure", "agent", "--url", url, "--model", tiny["actor"], "--soft-tokens", "--json"]
        flags = ["--room", ROOM, "--limit", 3, "--plot", tmp_path / "plot.png", "--work", tmp_path]
        conditions = json.loads(stack.run(*words, *flags).stdout)["conditions"]

    assert [name for name, row in conditions.items() if row["success"]] == ["memory"]
    assert conditions["memory"]["success"] == 1
    assert conditions["memory"]["total_tokens"] > STEP_TOKENS + ROOM
    assert not [row for row in stack.client().sessions() if row["session"].startswith("evaluation-")]
