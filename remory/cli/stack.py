"""`remory up`, `down` and `status`."""

import signal
import sys
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

from remory.cli.options import JsonFlag, clear_errors, needs_extra, print_json, report, say
from remory.settings import ServiceSettings, load

if TYPE_CHECKING:
    from remory.local.stack import LocalStack


def up(as_json: JsonFlag = False) -> None:
    """Start Redis, S3, Triton and a worker on this machine."""
    with clear_errors(as_json):
        start_stack()
        _show_status(as_json)


def down(as_json: JsonFlag = False) -> None:
    """Stop the local stack. Stored sessions stay."""
    with clear_errors(as_json):
        stack = _local_stack()
        stack.down()
        if as_json:
            _show_status(as_json)
        else:
            say(f"The stack in {stack.settings.home} is stopped.")


def status(as_json: JsonFlag = False) -> None:
    """Check the local stack. Exits with 1 unless all of it is running."""
    with clear_errors(as_json):
        if not _show_status(as_json):
            sys.exit(1)


def start_stack(*, restart_failing: bool = True) -> bool:
    stack = _local_stack()
    with needs_extra("local"):
        for name in ("torch", "accelerate", "transformers", "structlog", "rattler"):
            if find_spec(name) is None:
                raise ModuleNotFoundError(name=name)
    # Through an exception, so that a start that is cut short still stops what it started.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    return stack.up(restart_failing=restart_failing)


def _local_stack() -> "LocalStack":
    with needs_extra("local"):
        from remory.local.stack import LocalStack
    return LocalStack(report)


def _show_status(as_json: bool) -> bool:
    stack = _local_stack()
    services, state = stack.status(), stack.state()
    running = all(service.running for service in services.values())
    if load(ServiceSettings).is_configured:
        report("REMORY_* names other services, so the other commands will use those and not this stack.")
    if as_json:
        print_json(
            {
                "running": running,
                "home": str(stack.settings.home),
                "engine": None
                if not (state and services["triton"].pid)
                else "plain"
                if state.without_triton
                else "triton",
                "services": {name: asdict(service) for name, service in services.items()},
            }
        )
        return running
    for name, service in services.items():
        word = "up" if service.running else "failing" if service.pid else "down"
        say(f"{name:<8}{word:<9}{service.address or '':<17}{service.detail}")
    say(f"State and logs are in {stack.settings.home}")
    return running
