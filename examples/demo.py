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
from typing import Any

import remory

ACTOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = Path(__file__).with_name("transcript.json")
BUDGET = 1600  # The compacted context must fit in this many tokens.

# What the agent might say after the sample. The actor's predictions are compared on this text.
NEXT_STEP = (
    "The tests pass. month_bounds in billing/periods.py now takes the account's zone, "
    "so INV-2228 and INV-2229 move to April. "
    "Next I will add the Auckland case to tests/test_statements.py."
)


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

        heading("How close is the actor's next step to the one with the full history?")
        memory = client.fetch("demo")
        if memory is None:
            sys.exit("The job ended, but the session has no memory.")
        # A history that fits its budget comes back whole. That gives the full prompt, rendered
        # in the same way as the compacted one.
        whole = client.compact("whole", history, tools=tools, budget=8000).result(timeout=600)
        compare_and_resume(whole.apply(history), memory.apply(history))
        print(
            "That is one step of one history. "
            "`remory eval` measures hundreds, against harder controls."
        )


def compare_and_resume(full: remory.Context, compacted: remory.Context) -> None:
    """Score the same next step under three prompts, and then let the actor write its own."""
    # This import takes seconds, so it waits until the demo has something on the screen.
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(ACTOR)
    model: Any = AutoModelForCausalLM.from_pretrained(ACTOR, dtype="float32")
    prompts = {
        "Full history": full.for_transformers(model, tokenizer),
        "Summary alone": compacted.for_transformers(model, tokenizer, soft_tokens=False),
        "Summary + memory": compacted.for_transformers(model, tokenizer),
    }
    next_step_ids = tokenizer.encode(NEXT_STEP, add_special_tokens=False, return_tensors="pt")

    print(f"{'':<18}{'Positions':>9}{'KL to full':>12}{'Same top token':>16}")
    reference = None
    for label, prompt in prompts.items():
        log_probs = predict(model, prompt, next_step_ids)
        if reference is None:
            reference = log_probs  # The first prompt is the full history.
        positions = prompt["inputs_embeds"].shape[1]
        kl = (log_probs.exp() * (log_probs - reference)).sum(dim=-1).mean()
        same_top_token = (log_probs.argmax(dim=-1) == reference.argmax(dim=-1)).float().mean()
        print(f"{label:<18}{positions:>9,}{kl:>12.3f}{same_top_token:>16.0%}", flush=True)

    reply_ids = model.generate(**prompts["Summary + memory"], max_new_tokens=24, do_sample=False)
    reply = tokenizer.decode(reply_ids[0], skip_special_tokens=True)
    print(f"Resumed from summary + memory, the actor writes: {reply!r}")


def predict(model: Any, prompt: dict[str, Any], next_step_ids: Any) -> Any:
    """Return the actor's log-probabilities over its vocabulary, for each token of the next step."""
    import torch

    with torch.no_grad():
        # Each token is predicted from those before it, so the last one is not an input.
        next_step = model.get_input_embeddings()(next_step_ids[:, :-1])
        embeddings = torch.cat([prompt["inputs_embeds"], next_step], dim=1)
        output = model(inputs_embeds=embeddings, logits_to_keep=next_step_ids.shape[1])
    return output.logits[0].log_softmax(dim=-1)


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
