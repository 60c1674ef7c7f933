"""Compact a sample history on this machine, and resume from its memory: `make demo`.

The history takes the real path: client -> Redis -> Celery -> Triton -> S3 -> fetch -> resume.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import remory

SAMPLE = Path(__file__).with_name("transcript.json")
BUDGET = 1600  # The compacted context must fit in this many tokens.


def main() -> None:
    sample = json.loads(SAMPLE.read_text())
    history = sample["messages"]
    tools = sample["tools"]

    heading("Starting the stack")
    with temporary_stack():
        heading(f"Compacting {len(history)} messages to a budget of {BUDGET:,} tokens")
        started = time.monotonic()
        client = remory.Client()
        job = client.compact("demo", history, tools=tools, budget=BUDGET)
        print(f"Job {job.id} is {job.status()}", flush=True)
        job.result(timeout=600)
        print(f"Job {job.id} is {job.status()} after {time.monotonic() - started:.1f} s")

        heading("Fetching by session id, from another process: remory fetch demo")
        run_remory("fetch", "demo")

        heading("What do the soft tokens add to the text?")
        memory = client.fetch("demo")
        if memory is None:
            sys.exit("The job ended, but the session has no memory.")
        # A history that fits its budget comes back whole. That gives the full prompt, rendered
        # in the same way as the compacted one.
        whole = client.compact("whole", history, tools=tools, budget=8000).result(timeout=600)
        # This import takes seconds, so it waits until the demo has something on the screen.
        from demo_comparison import compare

        compare(whole.apply(history), memory.apply(history))
        print("\nThat is one history, and the text alone leaves the soft tokens' room empty.")
        print("`remory eval` measures hundreds, against text that fills the same budget.")


@contextmanager
def temporary_stack() -> Iterator[None]:
    """Run the services in a temporary folder, apart from any stack or settings of yours."""
    for name in list(os.environ):
        if name.startswith("REMORY_") and name != "REMORY_CACHE":
            del os.environ[name]
    # By default SIGTERM would skip the `finally` below, and leave the services running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="remory-demo-") as home:
        os.environ |= {
            "REMORY_HOME": home,
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        try:
            run_remory("up")
            yield
        finally:
            heading("Stopping the stack")
            run_remory("down")


def run_remory(*arguments: str) -> None:
    """Run a `remory` command in another process, and exit if it fails."""
    exit_code = subprocess.call([sys.executable, "-m", "remory", *arguments])
    if exit_code:
        sys.exit(exit_code)


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


if __name__ == "__main__":
    main()
