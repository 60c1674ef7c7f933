"""`remory serve` as a process of its own, and an agent that talks through it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

from remory.client.client import tenant_of
from remory.jobs.log import JobLog, Request
from remory.store.session import Session
from tests.support.histories import assistant, user

KEYS = {"key-of-acme": "acme", "key-of-zenith": "zenith"}


@dataclass
class Gateway:
    url: str
    process: subprocess.Popen
    log: Path

    def http(self, key="key-of-acme"):
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=120)

    def openai(self, session, key="key-of-acme"):
        headers = {"X-Remory-Session": session} if session else {}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, default_headers=headers, max_retries=0)

    def count(self, event):
        lines = httpx.get(f"{self.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if f'events_total{{event="{event}"}}' in line)


def environment(**settings):
    given = {name: value for name, value in settings.items() if value is not None}
    return os.environ | {f"REMORY_{name.upper()}": str(value) for name, value in given.items()}


@contextmanager
def serving(**settings):
    command = [sys.executable, "-m", "remory", "serve", "--port", "0", "--json"]
    variables = environment(**{"api_keys": json.dumps(KEYS)} | settings)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            line = process.stdout.readline()
            assert b'"url"' in line, Path(log.name).read_text()
            yield Gateway(json.loads(line)["url"], process, Path(log.name))
        finally:
            process.kill()


@contextmanager
def dead_port(*, hangs=False):
    """It refuses connections, or takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if hangs:
            held.listen(64)
        yield held.getsockname()[1]


def unqueued_job(client, session, messages):
    """As if its submitter had died before queueing it, so it stays under way."""
    stored = Session.find_or_create(tenant_of(client).bucket, tenant_of(client).name, session)
    return JobLog.submit(stored, Request(history=stored.write_history(messages), tools=[], summary=None, budget=700))[0]


def report(step, lines=10):
    return user(f"Report {step}:\n" + f"The invoice of account {step} is in the statement.\n" * lines)


def conversation(num_steps, task="Check each report."):
    turns = [turn for step in range(num_steps) for turn in (assistant("Next."), report(step))]
    return [{"role": "system", "content": "You are an auditor."}, user(task), *turns]
