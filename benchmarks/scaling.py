"""How time and memory grow with a history, on the text path: `python benchmarks/scaling.py`.

Each shape is measured at a usual size and at ten times that, so linear growth gives ratios near 10.
"""

import base64
import json
import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from transformers import AutoTokenizer

from remory.context.budget import Budget
from remory.context.fold import Marker
from remory.context.render import Renderer
from remory.engine.checkpoint_names import starter_revision
from remory.history.messages import Message
from remory.settings import DEFAULT_ACTOR
from remory.summary.extractive import fold_by_rules
from remory.transcripts.files import read_transcript

Turns = list[list[Message]]

BUDGET = 8000
REPEATS = 3
OPENING: list[Message] = [
    {"role": "system", "content": "You are a coding agent."},
    {"role": "user", "content": "Fix it."},
]


def exchange(number: int, output: str | None) -> list[Message]:
    """Return a tool call and its result, or the call alone if it has no output."""
    call_id = f"c{number}"
    arguments = json.dumps({"command": f"python check.py --part {number}"})
    call: Message = {
        "role": "assistant",
        "content": "Next.",
        "tool_calls": [{"id": call_id, "function": {"name": "bash", "arguments": arguments}}],
    }
    if output is None:
        return [call]
    return [call, {"role": "tool", "tool_call_id": call_id, "content": output}]


def log(lines: int) -> str:
    return "".join(f"row {line} of the export was checked\n" for line in range(lines))


def screenshot(number: int) -> str:
    image = random.Random(number).randbytes(250_000)
    return "data:image/png;base64," + base64.b64encode(image).decode()


def tool_calls(scale: int) -> Turns:
    return [exchange(n, f"{log(30)}[exit code {n % 2}]") for n in range(100 * scale)]


def unanswered_calls(scale: int) -> Turns:
    return [exchange(n, None) for n in range(1000 * scale)]


def user_turns(scale: int) -> Turns:
    return [[{"role": "user", "content": f"Never touch part {n}."}] for n in range(2000 * scale)]


def one_huge_message(scale: int) -> Turns:
    return [exchange(0, log(3000 * scale))]


def screenshots(scale: int) -> Turns:
    return [exchange(n, screenshot(n)) for n in range(10 * scale)]


SHAPES: dict[str, Callable[[int], Turns]] = {
    "tool calls": tool_calls,
    "unanswered calls": unanswered_calls,
    "user turns": user_turns,
    "one huge message": one_huge_message,
    "screenshots": screenshots,
}


def write_history(file: Path, turns: Turns) -> None:
    messages = [message for turn in turns for message in turn]
    file.write_text(json.dumps(OPENING + messages))


def compact(file: Path, renderer: Renderer) -> None:
    """Read a history and plan its context: a compaction without the model."""
    history = read_transcript(file).messages
    budget = Budget(BUDGET, history, [], renderer, renderer.derive_layout())
    fold_by_rules(budget, Marker.of("benchmark", "scaling", 1, ""))


def measure(file: Path, renderer: Renderer) -> tuple[float, float]:
    """Return the least CPU seconds of a few runs, and the peak of Python's allocations in MB."""
    seconds = []
    for _ in range(REPEATS):
        started = time.process_time()
        compact(file, renderer)
        seconds.append(time.process_time() - started)
    tracemalloc.start()
    compact(file, renderer)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(seconds), peak / 1e6


def main() -> None:
    renderer = Renderer(AutoTokenizer.from_pretrained(DEFAULT_ACTOR, revision=starter_revision()))
    print(f"{'Shape':<18}{'MB at 10x':>10}{'Seconds':>9}{'Ratio':>7}{'Peak MB':>9}{'Ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "history.json"
        for name, make_turns in SHAPES.items():
            write_history(file, make_turns(1))
            usual_seconds, usual_peak = measure(file, renderer)
            write_history(file, make_turns(10))
            seconds, peak = measure(file, renderer)
            file_mb = file.stat().st_size / 1e6
            print(
                f"{name:<18}{file_mb:>10.1f}{seconds:>9.2f}{seconds / usual_seconds:>7.1f}"
                f"{peak:>9.0f}{peak / usual_peak:>7.1f}"
            )


if __name__ == "__main__":
    main()
