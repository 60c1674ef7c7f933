"""`remory doctor`."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from remory.cli.options import (
    JsonFlag,
    ModelOption,
    UpstreamOption,
    clear_errors,
    needs_extra,
    print_json,
    say,
)
from remory.doctor.findings import Finding
from remory.settings import LocalSettings, ServiceSettings, find_services, load

_NO_STACK_FIX = "Run `remory proxy` or `remory up`, or set REMORY_REDIS_URL and REMORY_S3_BUCKET."


def doctor(
    upstream: UpstreamOption = None,
    model: ModelOption = None,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds to wait for a compaction, or for a summary.")
    ] = 180,
    as_json: JsonFlag = False,
) -> None:
    """Check each link with a real request, and say what to change. Exits with 1 if one fails."""
    findings = []
    with clear_errors(as_json):
        for finding in _run_checks(upstream, model, timeout):
            findings.append(finding)
            if not as_json:
                _show(finding)
    is_well = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": is_well, "checks": [asdict(finding) for finding in findings]})
    if not is_well:
        sys.exit(1)


def _run_checks(upstream: str | None, model: str | None, timeout_s: float) -> Iterator[Finding]:
    with needs_extra("proxy"):
        from remory.doctor.services import check_services
        from remory.doctor.upstream import check_upstream
        from remory.launch.plan import gateway_settings
    gateway = gateway_settings(upstream)

    local = load(LocalSettings)
    if load(ServiceSettings).is_configured or local.connection_file.exists():
        yield from check_services(find_services(), timeout_s)
    else:
        detail = f"no stack is running in {local.home}"
        # An upstream is worth checking before `remory proxy` has started anything.
        yield Finding(
            "services", "warning" if gateway.upstream_url else "failed", detail, _NO_STACK_FIX
        )

    if gateway.upstream_url:
        yield from check_upstream(gateway, model, timeout_s)
    else:
        yield Finding("upstream", "skipped", "name one with --upstream")


def _show(finding: Finding) -> None:
    say(f"{finding.status:<9}{finding.name:<16}{finding.detail}")
    if finding.fix:
        say(f"{'':<25}{finding.fix}")
    sys.stdout.flush()
