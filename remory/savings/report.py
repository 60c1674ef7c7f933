"""The savings as the commands, the HTTP API and the console show them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from remory.jobs.queue import Queue
from remory.ledger.repeats import Repeats
from remory.savings.calls import CallLog
from remory.savings.totals import read_totals
from remory.store.records import Manifest
from remory.store.session import Session

LISTED_VERSIONS = 50


def tenant_stats(queue: Queue, tenant: str) -> dict[str, Any]:
    counts, since = read_totals(queue, tenant)
    return {"tenant": tenant, "since": since, **_described(counts)}


def session_stats(session: Session, versions: Sequence[Manifest], log: CallLog) -> dict[str, Any]:
    """`versions` are the newest ones, newest first. The totals also cover those before them."""
    counts = Counter(log.counts)
    counts.update(next((each.tally.totals for each in versions if each.tally), {}))
    after = None
    if versions and log.newest_version == versions[0].version and log.since_newest:
        after = log.since_newest
        counts.update({f"after_{name}": count for name, count in after.model_dump().items()})

    by_version = []
    for manifest in versions:
        tally = manifest.tally
        if manifest.fold is not None:
            by_version.append(
                {
                    "version": manifest.version,
                    "history_tokens": manifest.history_tokens,
                    "context_tokens": manifest.context_tokens,
                    "summary_tokens": tally.summary_tokens if tally else None,
                    "encoder_tokens": tally.encoder_tokens if tally else None,
                    "before": tally.repeats.model_dump() if tally else None,
                    "after": after.model_dump() if after else None,
                }
            )
        after = tally.repeats if tally else None
    stats = {"session": session.id, **_described(counts), "by_version": by_version}
    if stats["shadow"]:
        stats["shadow"]["lacked"] = [each.model_dump() for each in log.lacked]
    return stats


def _described(given: Mapping[str, int]) -> dict[str, Any]:
    counts = Counter(given)
    cost = counts["summary_tokens"] + counts["encoder_tokens"]

    def of_calls(prefix: str) -> dict[str, Any]:
        names = ("calls", "estimated_calls", "prompt_tokens", "uncompacted_tokens")
        figures = {name: counts[prefix + name] for name in names}
        saved = figures["uncompacted_tokens"] - figures["prompt_tokens"] - cost
        # An agent that calls its model itself shows us no calls, so its saving is unknown.
        return figures | {"saved_tokens": saved if figures["calls"] else None}

    def repeats(phase: str) -> dict[str, int]:
        return {name: counts[f"{phase}_{name}"] for name in Repeats.model_fields}

    shadow = None
    if counts["shadow_calls"]:
        values = {name: counts[f"shadow_{name}"] for name in ("needed_values", "lacked_values")}
        shadow = of_calls("shadow_") | values
    of_jobs = ("waited_calls", "compactions", "summary_tokens", "encoder_tokens")
    return {
        **of_calls(""),
        **{name: counts[name] for name in of_jobs},
        "before": repeats("before"),
        "after": repeats("after"),
        "shadow": shadow,
    }
