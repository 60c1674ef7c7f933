"""Run the benchmarks (`make bench`), and print a table and then one line of JSON.

They need Linux and an otherwise idle machine.
"""

import argparse
import json
import math
import operator
import os
import time

# The environment is set before the imports below read it. Your own services and models must not be
# reached, and their settings would skew one side of a comparison.
for name in list(os.environ):
    if name.startswith("REMORY_") and name != "REMORY_CACHE":
        del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "REMORY_DEVICE": "cpu",
    # The baselines must agree closely with the engine. Only `bf16_vs_fp32` chooses for itself.
    "REMORY_DTYPE": "float32",
}

from benchmarks import engine, gateway, plumbing, service, worker  # noqa: E402
from benchmarks.timing import Figure, Rounds, say  # noqa: E402

USUAL_ROUNDS = 3
# Each part, with the minutes that its rounds may take. Time that one leaves goes to the next.
PARTS = {
    "plumbing": (plumbing.with_a_tiny_actor, 3),
    "worker": (worker.cost_of_a_job, 3),
    "gateway": (gateway.cost_of_the_proxy, 2),
    "baselines": (engine.against_baselines, 5),
    "later": (engine.later_compaction, 2),
    "bfloat16": (engine.in_bfloat16, 1),
    "growth": (engine.growth, 3.5),
    "service": (service.whole_service, 7.5),
}
TARGETS = {
    "speedup_vs_plain": (">=", 1.8),
    "share_of_floor": (">=", 0.93),
    "fifth_vs_rebuild": (">=", 3),
    "time_10x": ("<=", 12),
    "memory_10x": ("<=", 1.5),
    "service_vs_engine": ("<=", 1.05),
    "fetch_vs_get": ("<=", 1.5),
    "s3_requests_per_job": ("<=", 20),
    "late_vs_early_job": ("<=", 2),
    "worker_bytes_per_byte": ("<=", 20),
    "proxy_vs_passthrough": ("<=", 2),
    "held_per_stream_mb": ("<=", 10),
    "bf16_vs_fp32": (">=", 2),
}
COMPARISONS = {">=": operator.ge, "<=": operator.le}


def main() -> None:
    options = _parse_options()
    started = time.monotonic()
    deadline = started
    figures = []
    for name in options.parts or PARTS:
        say(f"[{time.monotonic() - started:4.0f} s] {name}")
        part, minutes = PARTS[name]
        deadline += 60 * minutes
        rounds = Rounds(options.rounds) if options.rounds else Rounds(USUAL_ROUNDS, deadline)
        for figure in part(rounds):
            figures.append(figure)
            print(_table_row(figure), flush=True)
    say(f"[{time.monotonic() - started:4.0f} s] done")
    print(json.dumps({figure.key: _rounded(figure.value) for figure in figures}))


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else float(f"{value:.4g}")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, 100),
        metavar="N",
        help=f"by default {USUAL_ROUNDS}, or fewer where the whole run would otherwise pass "
        "30 minutes",
    )
    options = parser.parse_args()
    unknown = set(options.parts) - set(PARTS)
    if unknown:
        parser.error(f"there is no part {unknown.pop()!r}")
    return options


def _table_row(figure: Figure) -> str:
    verdict = ""
    if figure.key in TARGETS and not math.isnan(figure.value):
        sign, target = TARGETS[figure.key]
        is_met = COMPARISONS[sign](figure.value, target)
        verdict = f"{sign} {target} {'met' if is_met else 'MISSED'}"
    return f"{figure.key:<24}{figure.value:>9.3g}  {verdict:<16}{figure.detail}"


if __name__ == "__main__":
    main()
