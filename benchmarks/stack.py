"""A local stack for the length of one benchmark."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.timing import say
from remory.engine.checkpoint_names import starter_revision
from remory.local.stack import LocalStack
from remory.local.status import stack_status
from remory.settings import DEFAULT_ACTOR

_IDLE_PERCENT = 5
_LOG_LINES = 20


@contextmanager
def running_stack(**settings: object) -> Iterator[LocalStack]:
    """Run a stack in a temporary folder. If anything fails, show how its logs end."""
    variables = {f"REMORY_{name.upper()}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, variables, REMORY_HOME=home):
        stack = LocalStack()
        try:
            stack.up()
            yield stack
        except Exception:
            for log in Path(home).rglob("*.log"):
                last_lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                say("\n".join([f"{log.name} ends:", *last_lines]))
            raise
        finally:
            stack.down()


@contextmanager
def tiny_stack(**settings: object) -> Iterator[LocalStack]:
    """Run a stack whose actor has two narrow layers, and so takes next to no time."""
    with tempfile.TemporaryDirectory() as actor:
        _save_tiny_actor(actor)
        with running_stack(actor=actor, allow_untrained=True, **settings) as stack:
            yield stack


def _save_tiny_actor(folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_ACTOR, revision=starter_revision())
    tokenizer.save_pretrained(folder)
    sizes = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 8192,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
    }
    AutoModelForCausalLM.from_config(LlamaConfig.from_dict(sizes)).save_pretrained(folder)


def environment_of(stack: LocalStack) -> dict[str, str]:
    """Return the variables with which another process reaches the stack's services."""
    state = stack.state()
    assert state
    return {f"REMORY_{name.upper()}": value for name, value in state.connection().items()}


def stop_worker(stack: LocalStack) -> None:
    """Stop the stack's own worker, to make way for those of `celery_worker`."""
    workers = processes_of(stack, "worker")
    workers[0].terminate()
    psutil.wait_procs(workers)


@contextmanager
def celery_worker(app: str, workers: int, environment: dict[str, str]) -> Iterator[psutil.Process]:
    """Run a Celery worker with a pool of `workers` processes."""
    command = [sys.executable, "-m", "celery", "--quiet", "--app", app, "worker"]
    options = [
        f"--concurrency={workers}",
        "--without-gossip",
        "--without-mingle",
        "--without-heartbeat",
    ]
    with subprocess.Popen(
        command + options,
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of a process and its descendants."""
    times = [each.cpu_times() for each in (process, *process.children(recursive=True))]
    return sum(each.user + each.system for each in times)


def peak_bytes(process: psutil.Process) -> int:
    """Return the largest resident size that a process has had."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    assert peak
    return 1024 * int(peak[1])


def processes_of(stack: LocalStack, service: str) -> list[psutil.Process]:
    """Return a service's main process and then its descendants, or none if it is stopped."""
    pid = stack_status(stack.settings)[service].pid
    if not pid:
        return []
    main = psutil.Process(pid)
    return [main, *main.children(recursive=True)]


@contextmanager
def idle(stack: LocalStack) -> Iterator[None]:
    """Freeze the worker, whose indexing would slow a baseline, and wait for Triton to fall idle."""
    workers = processes_of(stack, "worker")
    triton = processes_of(stack, "triton")
    try:
        for each in workers:
            each.suspend()
        # Each reading takes half a second, so the loop needs no sleep.
        while sum(each.cpu_percent(0.5) for each in triton) > _IDLE_PERCENT:
            pass
        yield
    finally:
        for each in workers:
            each.resume()
