"""A real compaction on this machine: client -> Redis -> Celery -> Triton -> S3 -> fetch -> resume."""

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
BUDGET = 1600
NEXT_STEP = (
    "The tests pass. month_bounds in billing/periods.py now takes the account's zone, so INV-2228 and INV-2229 "
    "move to April. Next I will add the Auckland case to tests/test_statements.py."
)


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


def compare(history: list[Any], tools: list[Any], memory: remory.Memory) -> None:
    """Score one next step under each prompt, then let the actor write its own."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(ACTOR)
    model: Any = AutoModelForCausalLM.from_pretrained(ACTOR, dtype="float32")
    # A history that fits its budget comes back whole, which gives the full prompt in the same rendering.
    whole = remory.Client().compact("whole", history, tools=tools, budget=8000).result(timeout=600)
    prompts = {
        "Full history": whole.apply(history).for_transformers(model, tokenizer),
        "Summary alone": memory.apply(history).for_transformers(model, tokenizer, soft_tokens=False),
        "Summary + memory": memory.apply(history).for_transformers(model, tokenizer),
    }
    targets = tokenizer.encode(NEXT_STEP, add_special_tokens=False, return_tensors="pt")
    teacher = None
    print(f"{'':<18}{'Positions':>9}{'KL to full':>12}{'Same top token':>16}")
    with torch.no_grad():
        for label, prompt in prompts.items():
            embeddings = torch.cat([prompt["inputs_embeds"], model.get_input_embeddings()(targets[:, :-1])], dim=1)
            student = model(inputs_embeds=embeddings, logits_to_keep=targets.shape[1]).logits[0].log_softmax(dim=-1)
            teacher = student if teacher is None else teacher
            kl = (student.exp() * (student - teacher)).sum(dim=-1).mean()
            same = (student.argmax(dim=-1) == teacher.argmax(dim=-1)).float().mean()
            print(f"{label:<18}{prompt['inputs_embeds'].shape[1]:>9,}{kl:>12.3f}{same:>16.0%}", flush=True)
    reply = model.generate(**prompts["Summary + memory"], max_new_tokens=24, do_sample=False)[0]
    print(f"Resumed from summary + memory, the actor writes: {tokenizer.decode(reply, skip_special_tokens=True)!r}")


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

        heading("How close is the actor's next step to the one with the full history?")
        memory = remory.Client().fetch("demo")
        if memory is None:
            sys.exit("The job ended, but the session has no memory.")
        compare(messages, sample["tools"], memory)
        print("That is one step of one history. `remory eval` measures hundreds, against harder controls.")


if __name__ == "__main__":
    main()
