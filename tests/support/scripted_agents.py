"""Agents for `remory eval --measure agent` whose right scores are known."""

import json

from tests.support.endpoint import completion

SUMMARY = "Logs were checked, and all were healthy."
STEP_TOKENS = 110
SUMMARY_TOKENS = 1010


def text_in(body):
    return json.dumps(body["messages"])


def agent(tasks, decide, as_text=False):
    """`decide` takes a task and the request, and returns an action or None."""

    def reply(body):
        if "tools" not in body:
            status, answer = completion(SUMMARY)
            return status, answer | {"usage": {"prompt_tokens": 1000, "completion_tokens": 10}}
        seen = text_in(body)
        (task,) = [each for each in tasks if each.scenario.brief in seen and each.scenario.request in seen]
        action = decide(task, body)
        status, answer = completion("I cannot do that." if action is None else None)
        if action and as_text:
            answer["choices"][0]["message"]["content"] = f"<tool_call>[{json.dumps(action._asdict())}]</tool_call>"
        elif action:
            answer["choices"][0]["message"]["tool_calls"] = [action.as_call("anything")]
        return status, answer | {"usage": {"prompt_tokens": 100, "completion_tokens": 10}}

    return reply


def knows_all(task, _):
    return task.scenario.right_action


def gives_up(*_):
    return None


def repeats_itself(task, _):
    return task.scenario.key_step.action
