"""`remory up`, `down` and `status`."""

import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from remory.cli.options import JsonFlag, clear_errors, needs_extra, print_json, report, say
from remory.local.extras import missing_package
from remory.local.state import StackState
from remory.local.status import NOT_NEEDED, ServiceStatus, is_all_running, stack_status
from remory.settings import LocalSettings, ServiceSettings, WorkerSettings, load

if TYPE_CHECKING:
    from remory.local.stack import LocalStack


def up(as_json: JsonFlag = False) -> None:
    """Start Redis, S3, Triton and a worker on this machine."""
    with clear_errors(as_json):
        start_stack(local_stack(), restart_failing=True)
        _show_status(as_json)


def down(as_json: JsonFlag = False) -> None:
    """Stop the local stack. Stored sessions stay."""
    with clear_errors(as_json):
        stack = local_stack()
        stack.down()
        if as_json:
            _show_status(as_json)
        else:
            say(f"The stack in {stack.settings.home} is stopped.")


def status(as_json: JsonFlag = False) -> None:
    """Check the local stack. Exits with 1 unless all of it is running."""
    with clear_errors(as_json):
        is_running = _show_status(as_json)
    if not is_running:
        sys.exit(1)


def start_stack_if_needed() -> None:
    """Start the local stack, unless it is running or other services are configured."""
    if load(ServiceSettings).is_configured:
        return
    if missing_package(_extra()) and load(LocalSettings).connection_file.exists():
        # Another install started the stack. This one cannot manage it, but it can use it.
        return
    was_started = start_stack(local_stack(), restart_failing=False)
    if was_started:
        report("The local stack stays up until you run `remory down`.")


def start_stack(
    stack: "LocalStack", *, restart_failing: bool, exact_settings: bool = False
) -> bool:
    """Start the stack unless it is up, and return whether it was started."""
    with needs_extra(_extra()):
        missing = missing_package(_extra())
        if missing:
            raise ModuleNotFoundError(name=missing)
    # Exit through an exception, so that a start that is cut short still stops what it started.
    for number in (signal.SIGTERM, signal.SIGHUP):
        # `nohup` has the command ignore SIGHUP.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    return stack.up(restart_failing=restart_failing, exact_settings=exact_settings)


def _extra() -> str:
    """Return the extra that can run a stack with the present settings."""
    return "proxy" if load(WorkerSettings).without_engine else "local"


def local_stack() -> "LocalStack":
    try:
        from remory.local.stack import LocalStack
    except ModuleNotFoundError:
        # Only now are the settings read, since a wrong one must not keep a stack from stopping.
        with needs_extra(_extra()):
            raise
    return LocalStack(report)


def _show_status(as_json: bool) -> bool:
    """Print each service's status, and return whether all are running."""
    settings = load(LocalSettings)
    services = stack_status(settings)
    is_running = is_all_running(services)
    if load(ServiceSettings).is_configured:
        report(
            "REMORY_* names other services, so the other commands will use those "
            "and not this stack."
        )
    if as_json:
        print_json(
            {
                "running": is_running,
                "home": str(settings.home),
                "engine": _engine_kind(settings, services["triton"]),
                "services": {name: asdict(service) for name, service in services.items()},
            }
        )
    else:
        for name, service in services.items():
            say(f"{name:<8}{_word_for(service):<9}{service.address or '':<17}{service.detail}")
        say(f"State and logs are in {settings.home}")
    return is_running


def _engine_kind(settings: LocalSettings, engine: ServiceStatus) -> str | None:
    state = StackState.read(settings.state_file)
    if state is None or engine.address is None:
        return None
    return "plain" if state.without_triton else "triton"


def _word_for(service: ServiceStatus) -> str:
    if service.running:
        return "up"
    if service == NOT_NEEDED:
        return "off"
    return "failing" if service.address else "down"
