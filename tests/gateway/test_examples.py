import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("name", ["agent_loop", "proxy", "langchain_agent"])
def test_each_example_runs_to_its_end_on_soft_tokens(stack, gateway, upstream, name):
    arguments = [f"{gateway.url}/v1", "key-of-acme"] if name == "proxy" else [upstream.url]
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    done = subprocess.run(command, env=stack.environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == len(upstream.answered) == 20
    assert upstream.answered[-1]["num_rows"] > 0
