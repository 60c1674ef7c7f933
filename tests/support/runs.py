"""Coding runs, written as their commands."""

import json

from tests.support.histories import assistant, calls, result, user


def shell_run(*steps, task="Fix it."):
    """In mini-swe-agent's form. A step is a command, or a command with its exit code and perhaps its output."""
    messages = [user(task)]
    for step in steps:
        command, code, output = (step, 0, "") if isinstance(step, str) else (*step, "")[:3]
        observation = f"<returncode>{code}</returncode>\n<output>\n{output}</output>"
        messages += [assistant(f"THOUGHT: Next.\n\n```bash\n{command}\n```"), user(observation)]
    return messages


def tool_step(name, output="ok", **arguments):
    return [calls({"id": "c", "function": {"name": name, "arguments": json.dumps(arguments)}}), result("c", output)]
