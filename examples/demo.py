"""A real compaction on this machine: client -> Redis -> Celery -> Triton -> S3 -> fetch -> resume."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import remory

ACTOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = 1600
QUESTION = "Which file did you change to fix the month's bounds?"


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def command(*words: str) -> None:
    if code := subprocess.call([sys.executable, "-m", "remory", *words]):
        sys.exit(code)


@contextmanager
def own_stack() -> Iterator[None]:
    """In a folder of its own, so that a stack or settings of yours are left alone."""
    for name in [name for name in os.environ if name.startswith("REMORY_") and name != "REMORY_CACHE"]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="remory-demo-") as home:
        os.environ |= {"REMORY_HOME": home, "AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
        try:
            command("up")
            yield
        finally:
            heading("Stopping the stack")
            command("down")


def resume(context: remory.Context) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(ACTOR)
    model: Any = AutoModelForCausalLM.from_pretrained(ACTOR, dtype="float32")
    warnings.filterwarnings("ignore", "these soft tokens come from an untrained")  # The demo says so itself.
    for label, soft_tokens in (("Summary + soft tokens", True), ("Summary alone", False)):
        inputs = context.for_transformers(model, tokenizer, soft_tokens=soft_tokens)
        reply = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0]
        text = tokenizer.decode(reply, skip_special_tokens=True)
        print(f"{label} ({inputs['inputs_embeds'].shape[1]:,} positions): {text!r}", flush=True)


def main() -> None:
    sample = json.loads(Path(__file__).with_name("transcript.json").read_text())
    messages = sample["messages"]
    heading("Starting the stack")
    with own_stack():
        heading(f"Compacting {len(messages)} messages to a budget of {BUDGET:,} tokens")
        started = time.monotonic()
        job = remory.Client().compact("demo", messages, tools=sample["tools"], budget=BUDGET)
        print(f"Job {job.id} is {job.status()}", flush=True)
        job.result(timeout=600)
        print(f"Job {job.id} is {job.status()} after {time.monotonic() - started:.1f} s")

        heading("Fetching by session id, from another process: remory fetch demo")
        command("fetch", "demo")

        heading(f"Resuming the actor with: {QUESTION}")
        memory = remory.Client().fetch("demo")
        if memory is None:
            sys.exit("The job ended, but the session has no memory.")
        resume(memory.apply([*messages, {"role": "user", "content": QUESTION}]))
        if not memory.trained:
            print("The memory network is untrained: this shows the path that soft tokens take, not what they add.")


if __name__ == "__main__":
    main()
