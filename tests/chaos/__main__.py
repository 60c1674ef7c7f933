"""Runs many agents against real services while things are killed, then checks every job and every version."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401  It drops the developer's own REMORY_* settings.
from tests.chaos.faults import KINDS
from tests.chaos.run import Options, prepared

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    for name in ("seed", "jobs", "sessions", "faults", "patience_s"):
        default = getattr(Options, name)
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, default=Options.kinds, metavar="KIND", help=" ".join(KINDS)
    )
    parser.add_argument("--sweeper", choices=("on", "off"), default="on")
    arguments = parser.parse_args()
    return Options(**vars(arguments) | {"sweeper": arguments.sweeper == "on"})


def stop(number, _frame):
    # A second signal must not cut the stopping of the servers short.
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def main():
    options = parse_options()
    for each in _STOP_SIGNALS:
        signal.signal(each, stop)
    folder, is_evidence = Path(tempfile.mkdtemp(prefix="remory-chaos-")), False
    try:
        with prepared(folder, options) as run:
            summary = run.execute()
        has_failed = any(summary[name] for name in ("lost", "corrupt", "duplicated", "stalled"))
        is_evidence = has_failed and options.sweeper
    except Exception:
        is_evidence = True
        raise
    finally:
        if is_evidence:
            print(f"The logs and the bucket are kept in {folder}")
        else:
            shutil.rmtree(folder)
    print(json.dumps(summary))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
