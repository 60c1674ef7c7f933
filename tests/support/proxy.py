"""`remory proxy` as a process of its own, and an agent that talks through it."""

import json
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.histories import user
from tests.support.terminal import as_on_a_terminal


@dataclass
class Proxy:
    printed: dict
    process: subprocess.Popen
    log: Path

    def stop(self, number=signal.SIGTERM):
        """Return the exit code."""
        self.process.send_signal(number)
        return self.process.wait(120)

    def converse(self, model, num_steps, session=None):
        """Have a conversation of about 150 tokens a step. Every call must succeed."""
        headers = {"X-Remory-Session": session} if session else {}
        messages = [{"role": "system", "content": "You are an auditor."}, user(f"Check each report of {session}.")]
        with httpx.Client(base_url=self.printed["base_url"], headers=headers, timeout=120, trust_env=False) as http:
            for step in range(num_steps):
                reply = http.post("/chat/completions", json={"model": model, "messages": messages})
                assert reply.status_code == 200, f"{reply.text}\n{self.log.read_text()}"
                report = f"Report {step}:\n" + f"The invoice of account {step} is in the statement.\n" * 12
                messages += [reply.json()["choices"][0]["message"], user(report)]


@contextmanager
def running_proxy(stack, upstream_url, *flags):
    command = as_on_a_terminal(stack.command("proxy", "--upstream", upstream_url, "--port", 0, "--json", *flags))
    options = {"env": stack.environment, "cwd": stack.home.parent, "stdout": subprocess.PIPE}
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log, **options) as process:
        try:
            line = process.stdout.readline()
            assert b'"base_url"' in line, Path(log.name).read_text()
            yield Proxy(json.loads(line), process, Path(log.name))
        finally:
            process.terminate()
