"""`remory proxy`."""

import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from remory.cli.options import (
    HostOption,
    JsonFlag,
    ModelOption,
    PortOption,
    UpstreamOption,
    clear_errors,
    needs_extra,
    print_json,
    report,
    say,
)
from remory.cli.stack import local_stack, start_stack
from remory.errors import ConfigError
from remory.local.status import stack_status
from remory.settings import ServiceSettings, WorkerSettings, load

if TYPE_CHECKING:
    from remory.launch.plan import Plan


def proxy(
    upstream: UpstreamOption = None,
    model: ModelOption = None,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8080,
    shadow: Annotated[
        bool,
        typer.Option("--shadow", help="Forward prompts unchanged, and count what would be saved."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Start all that it takes to compact any agent's calls to a model, and print the URL to use."""
    with clear_errors(as_json):
        with needs_extra("proxy"):
            from remory.gateway import server
            from remory.launch.plan import gateway_settings, make_plan
        if shadow:
            os.environ["REMORY_PROXY_SHADOW"] = "true"
        settings = gateway_settings(upstream)
        _check_port(host, port)
        plan = make_plan(settings, model, report)
        # The gateway and the stack's processes all read their settings from the environment.
        os.environ.update(plan.variables)
        on_or_off = "on" if plan.soft_tokens.are_on else "off"
        report(f"Soft tokens are {on_or_off}: {plan.soft_tokens.reason}.")
        if settings.proxy_shadow:
            report("Shadow mode: prompts go unchanged. `remory stats` shows what would be saved.")
        with _services():
            _drain_on_hangup()
            server.serve(host, port, lambda url: _announce(url, plan, as_json))


def _check_port(host: str, port: int) -> None:
    """Fail now, and not after the minutes that an engine may take to start."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(
            f"cannot listen on {host}:{port} ({reason}): choose another --port or --host"
        ) from error


def _drain_on_hangup() -> None:
    """Have a closed terminal stop the server as SIGTERM does, unless `nohup` has ruled that out."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


@contextmanager
def _services() -> Iterator[None]:
    """Have Redis, S3 and a worker running within the block, and then stop what was started."""
    configured = load(ServiceSettings)
    if configured.is_configured:
        configured.require("redis_url")
        configured.require("s3_bucket")
        report("Using the services that REMORY_* names. Their workers choose who writes summaries.")
        yield
        return

    stack = local_stack()
    try:
        # A worker with other settings might send the histories to another upstream.
        if not start_stack(stack, restart_failing=True, exact_settings=True):
            report(f"Using the stack that is up in {stack.settings.home}. It will be left running.")
        report(f"The worker runs on {stack_status(stack.settings)['worker'].detail}.")
        report(f"Summaries are written by {_summariser(load(WorkerSettings))}.")
        yield
    finally:
        stack.down_if_started_here()


def _summariser(settings: WorkerSettings) -> str:
    if settings.summary_source == "actor":
        return "the engine's actor"
    if settings.summary_source == "extractive" or not settings.summary_url:
        return "rules"
    writer = settings.summary_model or "the server at REMORY_SUMMARY_URL"
    return (
        f"{writer}, or by rules when that fails" if settings.summary_fallback_on_error else writer
    )


def _announce(url: str, plan: "Plan", as_json: bool) -> None:
    if as_json:
        print_json(
            {
                "url": url,
                "base_url": f"{url}/v1",
                "model": plan.model.name if plan.model else None,
                "soft_tokens": plan.soft_tokens.are_on,
            }
        )
    else:
        say(f"Compacting calls to {plan.upstream} until Ctrl-C. Give your agent this base_url:")
        say(f"  OpenAI clients     {url}/v1")
        say(f"  Anthropic clients  {url}")
        say(f"The console is at {url}/console")
    sys.stdout.flush()
