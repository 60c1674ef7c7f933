import json


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def call(call_id, command):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "run", "arguments": json.dumps({"command": command})},
    }


def calls(*each):
    return {"role": "assistant", "content": None, "tool_calls": list(each)}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def steps(start, stop):
    return [
        message
        for step in range(start, stop)
        for message in (calls(call(f"c{step}", f"cat part{step}.py")), result(f"c{step}", f"invoice {step} ok\n" * 12))
    ]


def history(num_steps, task="Fix the statement export."):
    return [{"role": "system", "content": "You are a coding agent."}, user(task), *steps(0, num_steps)]
