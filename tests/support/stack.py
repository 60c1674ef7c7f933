"""A real local stack, driven through the command line as a user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
from typer.testing import CliRunner

import remory
from remory.cli.main import app
from remory.settings import ServiceSettings
from tests.compatibility.breaks import missing_json_keys


class Stack:
    def __init__(self, home, python=sys.executable, **settings):
        self.home, self.python, self.settings = home, python, settings

    @property
    def environment(self):
        variables = {f"REMORY_{name.upper()}": str(value) for name, value in self.settings.items()}
        return os.environ | {"REMORY_START_TIMEOUT_S": "300"} | variables | {"REMORY_HOME": str(self.home)}

    def command(self, *words):
        return [str(word) for word in (self.python, "-m", "remory", *words)]

    def run(self, *words, code=0, input=None):
        # Starting a process takes longer than most commands do. These few handle signals or start servers.
        needs_process = words[0] in ("up", "down", "compact", "proxy") or self.python != sys.executable
        done = self._run_as_process(words, input) if needs_process else self._run_here(words, input)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def _run_as_process(self, words, input):
        options = {"cwd": self.home.parent, "capture_output": True, "text": True, "timeout": 600}
        return subprocess.run(self.command(*words), env=self.environment, input=input, **options)

    def _run_here(self, words, input):
        done = CliRunner().invoke(app, list(map(str, words)), input, self.environment, catch_exceptions=False)
        return subprocess.CompletedProcess(words, done.exit_code, done.stdout, done.stderr)

    def json(self, *words, **options):
        """Each use also checks that the command prints every key that a release printed."""
        printed = json.loads(self.run(*words, "--json", **options).stdout)
        command = "compact --no-wait" if "--no-wait" in words else words[0]
        assert missing_json_keys("(failure)" if "error" in printed else command, printed) == []
        return printed

    @property
    def connection(self):
        return json.loads((self.home / "connection.json").read_text())

    @property
    def services(self):
        return ServiceSettings(**self.connection)

    def redis_url(self, database):
        return self.connection["redis_url"].removesuffix("0") + str(database)

    def client(self, **settings):
        return remory.Client(**self.connection | settings)

    def processes(self):
        """Found by folder, which owes nothing to the labels that the product finds them by."""
        every = psutil.process_iter(["cwd"])
        return [each for each in every if (each.info["cwd"] or "").startswith(f"{self.home}{os.sep}")]

    def worker_events(self):
        return [json.loads(line) for line in (self.home / "logs" / "worker.log").read_text().splitlines()]

    @contextmanager
    def stopped_afterwards(self):
        try:
            yield self
        finally:
            self.run("down")


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value
