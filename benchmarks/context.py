"""Reproduce the manual's table of what contexts keep: `python -m benchmarks.context CORPUS`.

It prints a table for each kind of run, and then one line of JSON.
"""

import argparse
import hashlib
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.headroom_peer import headroom_peer
from remory.cli.evaluate_context import load_renderer, show_context
from remory.cli.options import report, say, stderr
from remory.errors import InvalidInputError, RemoryError
from remory.evaluation.context_plot import plot_rooms
from remory.evaluation.contexts import Condition, installed_conditions, measure_contexts
from remory.evaluation.logs import read_runs
from remory.evaluation.peers import peer_context
from remory.settings import DEFAULT_ACTOR
from remory.training.reporting import Reporter


class Kind(NamedTuple):
    files: tuple[str, ...]
    room: int


KINDS = {
    "swe-bench": Kind(("mini-swe-agent-swebench",), 4000),
    "long": Kind(("claude-code-long", "pi-long"), 8000),
    "airline": Kind(("tau-airline", "tau2-airline-qwen"), 1200),
}
# The hash would put five of the six long tasks in the reporting half.
_LONG_TUNING_TASKS = ("spotter/8463c716", "spotter/258c7280")


def main() -> None:
    options = _parse_options()
    try:
        with ExitStack() as stack:
            conditions = _conditions(options, stack)
            results = {name: _measure(name, conditions, options) for name in options.kinds}
    except (RemoryError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
    print(json.dumps({"half": options.half, "kinds": results}))


def half_of(task: str) -> str:
    if task in _LONG_TUNING_TASKS:
        return "tuning"
    is_even = int(hashlib.sha256(task.encode()).hexdigest(), 16) % 2 == 0
    return "tuning" if is_even else "reporting"


def _conditions(options: argparse.Namespace, stack: ExitStack) -> dict[str, Condition]:
    conditions = installed_conditions()
    if options.headroom:
        peer = stack.enter_context(headroom_peer(options.headroom))
        conditions["headroom"] = partial(peer_context, peer)
    for name in options.conditions or ():
        if name not in conditions:
            raise InvalidInputError(f"the condition {name} is not among {', '.join(conditions)}")
    return {name: conditions[name] for name in options.conditions or conditions}


def _measure(
    name: str, conditions: dict[str, Condition], options: argparse.Namespace
) -> dict[str, Any]:
    kind = KINDS[name]
    runs = read_runs([options.corpus / f"{file}.jsonl.gz" for file in kind.files], warn=report)
    results = measure_contexts(
        [run for run in runs if half_of(run.task) == options.half],
        load_renderer(DEFAULT_ACTOR),
        conditions,
        room=kind.room,
        reporter=Reporter(stderr),
        limit=options.limit,
        fifth=not options.quick,
        other_rooms=[kind.room // 2, kind.room * 2] if options.plots else [],
    )
    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)
        plot_rooms(results, options.plots / f"context-{name}.png")
    say(f"{name}, on the {options.half} half")
    show_context(results)
    return results


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.context", description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder of the corpus's .jsonl.gz files")
    parser.add_argument("--half", choices=("reporting", "tuning"), default="reporting")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument(
        "--conditions", nargs="+", help="of ours, newest, masked, langchain and headroom"
    )
    parser.add_argument(
        "--headroom", type=Path, metavar="PYTHON", help="a Python that has headroom-ai installed"
    )
    parser.add_argument("--limit", type=int, help="most runs of each kind")
    parser.add_argument("--quick", action="store_true", help="leave out fifth compactions")
    parser.add_argument(
        "--plots", type=Path, metavar="FOLDER", help="also try half and twice the room, and plot"
    )
    return parser.parse_args()


if __name__ == "__main__":
    main()
