"""What `helm test` runs: one real compaction, in a session that it then deletes."""

import json
import secrets
import sys
from typing import Annotated, Any

import httpx
import numpy as np
import typer

import remory
from remory.settings import WorkerSettings, load
from remory.store.memory import StoredMemory
from remory.tenant import Tenant

_TENANT = "helm-test"
BUDGET = 1600
_NUM_STEPS = 40
_FOLDED_TEXT = "invoice-0003"


class CheckFailedError(remory.RemoryError):
    """The deployment answered, and its answer is wrong."""


def main(
    timeout_s: Annotated[float, typer.Option(help="How long to wait for the memory.")] = 600,
    gateway: Annotated[str | None, typer.Option(help="Also check the gateway at this URL.")] = None,
) -> None:
    """Compact a made-up history with the services that REMORY_* names."""
    try:
        if gateway:
            _check_gateway(gateway)
        client = remory.Client(tenant=_TENANT)
        session = secrets.token_hex(8)
        try:
            report = _check_compaction(client, session, timeout_s)
            check_summary_server(Tenant.connect(tenant=_TENANT).memory(session))
            print(json.dumps(report))
        finally:
            client.delete(session)
    except (remory.RemoryError, TimeoutError) as error:
        sys.exit(f"error: {error}")


def _check_gateway(url: str) -> None:
    try:
        httpx.get(f"{url}/readyz", timeout=30, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        raise CheckFailedError(f"the gateway at {url} is not ready: {error}") from error


def _check_compaction(client: remory.Client, session: str, timeout_s: float) -> dict[str, Any]:
    history = made_up_history()
    client.compact(session, history, budget=BUDGET).result(timeout_s)
    memory = client.fetch(session)
    if memory is None or not memory.summary:
        raise CheckFailedError("the job ended, and the session has no summary")
    context = memory.apply(history).messages
    if len(context) >= len(history):
        raise CheckFailedError("no message was folded")
    expects_rows = memory.trained and load(WorkerSettings).soft_tokens
    if expects_rows and not len(memory.soft_tokens):
        raise CheckFailedError("the model has a checkpoint, and the memory has no soft tokens")
    if not np.isfinite(memory.soft_tokens.astype(np.float32)).all():
        raise CheckFailedError("the soft tokens are not finite")
    if not any(_FOLDED_TEXT in hit.text for hit in client.search(session, _FOLDED_TEXT)):
        raise CheckFailedError("a search did not find the folded text")
    return {
        "messages": len(history),
        "messages_after": len(context),
        "num_soft_tokens": len(memory.soft_tokens),
    }


def check_summary_server(memory: StoredMemory | None) -> None:
    """Fail if a summary server is configured, and the worker had to do without it."""
    reason = memory.manifest.notes.get("summary_fallback") if memory else None
    if reason and load(WorkerSettings).summary_url:
        raise CheckFailedError(f"the server at REMORY_SUMMARY_URL wrote no summary. {reason}")


def made_up_history() -> list[dict[str, Any]]:
    """Return a history that is over the budget in any tokenizer, and short enough for a CPU."""
    history: list[dict[str, Any]] = [
        {"role": "user", "content": "Check each invoice against its order."}
    ]
    for step in range(_NUM_STEPS):
        function = {
            "name": "run",
            "arguments": json.dumps({"command": f"check invoice-{step:04d}"}),
        }
        call = {"id": f"call{step:05d}", "type": "function", "function": function}
        report = (
            f"invoice-{step:04d} has {step % 7 + 2} lines for a total of {step * 37 + 120}, "
            "and matches its order."
        )
        history.append({"role": "assistant", "content": None, "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": call["id"], "content": report})
    return history


if __name__ == "__main__":
    typer.run(main)
