"""`make bench`: a table, then one line of JSON. It needs Linux and an otherwise idle machine."""

import argparse
import json
import operator
import os
import time

# Before anything reads them. Your own services and models must not be reached, and their settings would skew a side.
for name in [name for name in os.environ if name.startswith("REMORY_") and name != "REMORY_CACHE"]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "REMORY_DEVICE": "cpu",
}

from benchmarks import engine, plumbing, service  # noqa: E402
from benchmarks.timing import Figure, Rounds, say  # noqa: E402

USUAL_ROUNDS = 3
# Each with the minutes that its rounds may take. What one leaves goes to the next.
PARTS = {
    "plumbing": (plumbing.with_a_tiny_actor, 3),
    "baselines": (engine.against_baselines, 6.5),
    "later": (engine.later_compaction, 2),
    "growth": (engine.growth, 4.5),
    "service": (service.whole_service, 11),
}
TARGETS = {
    "speedup_vs_plain": (">=", 1.8),
    "share_of_floor": (">=", 0.85),
    "fifth_vs_rebuild": (">=", 3),
    "time_10x": ("<=", 12),
    "memory_10x": ("<=", 1.5),
    "service_vs_engine": ("<=", 1.1),
    "fetch_vs_get": ("<=", 1.5),
}


def row_of(figure: Figure) -> str:
    verdict = ""
    if figure.key in TARGETS:
        sign, target = TARGETS[figure.key]
        is_met = (operator.ge if sign == ">=" else operator.le)(figure.value, target)
        verdict = f"{sign} {target} {'met' if is_met else 'MISSED'}"
    return f"{figure.key:<24}{figure.value:>9.3g}  {verdict:<16}{figure.detail}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    rounds_help = f"by default {USUAL_ROUNDS}, or fewer where the whole run would otherwise pass 30 minutes"
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", help=rounds_help)
    options, started = parser.parse_args(), time.monotonic()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    figures, deadline = [], started
    for name in options.parts or PARTS:
        say(f"[{time.monotonic() - started:4.0f} s] {name}")
        part, minutes = PARTS[name]
        deadline += 60 * minutes
        for figure in part(Rounds(options.rounds) if options.rounds else Rounds(USUAL_ROUNDS, deadline)):
            figures.append(figure)
            print(row_of(figure), flush=True)
    say(f"[{time.monotonic() - started:4.0f} s] done")
    print(json.dumps({figure.key: float(f"{figure.value:.4g}") for figure in figures}))


if __name__ == "__main__":
    main()
