"""`headroom-ai` as a peer in the context benchmark, in a process and an environment of its own."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from remory.errors import ConfigError
from remory.evaluation.cuts import Run
from remory.evaluation.peers import Peer
from remory.history.messages import Message

_RUNNER = Path(__file__).with_name("headroom_runner.py")
# By default it reports its use, looks for updates and downloads models.
_NO_NETWORK = {
    "HEADROOM_OFFLINE": "1",
    "HEADROOM_TELEMETRY": "off",
    "HEADROOM_BEACON": "off",
    "HEADROOM_UPDATE_CHECK": "off",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


@contextmanager
def headroom_peer(python: Path) -> Iterator[Peer]:
    """Yield a peer that compresses with the `headroom-ai` that `python` has installed."""
    with (
        tempfile.TemporaryDirectory() as workspace,
        subprocess.Popen(
            [python, "-I", _RUNNER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _NO_NETWORK | {"HEADROOM_WORKSPACE_DIR": workspace},
            text=True,
        ) as process,
    ):

        def compress(run: Run, messages: list[Message], room: int) -> list[Message]:
            assert process.stdin is not None
            assert process.stdout is not None
            request = {
                "messages": run.opening + messages,
                "prefix": run.start,
                "budget": run.prefix_tokens + room,
            }
            try:
                print(json.dumps(request), file=process.stdin, flush=True)
                compressed: list[Message] = json.loads(process.stdout.readline())
            except (BrokenPipeError, json.JSONDecodeError) as error:
                raise ConfigError(f"{python} could not run headroom-ai") from error
            return compressed[run.start :]

        yield compress
