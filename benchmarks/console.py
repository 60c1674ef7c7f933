"""How the console's pages slow down as a tenant grows: `python -m benchmarks.console`.

Each page is timed for a tenant with 10,000 sessions and a history of 10,000 messages, and for one
with 100 of each. It prints one line of JSON.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx

from benchmarks.stack import environment_of, running_stack
from benchmarks.timing import Rounds, ratio, say, seconds
from remory import Client
from remory.client.client import tenant_of
from remory.history.messages import Message
from remory.store.keys import head_key, session_prefix
from remory.store.records import SessionHead

_SIZES = {"large": 10_000, "small": 100}
_PAGES = {
    "sessions": "",
    "filter_without_match": "?q=nothing",
    "jobs": "/jobs",
    "session": "/sessions/long",
    "context": "/sessions/long/versions/1",
    "ledger": "/sessions/long/versions/1/ledger",
    "history": "/sessions/long/history?start=50",
    "search": "/sessions/long/history?q=part17.py",
}


def main() -> None:
    with running_stack(without_engine=True, embedder="off") as stack:
        for tenant, size in _SIZES.items():
            say(f"Filling the {tenant} tenant.")
            _fill(Client(tenant=tenant), size)
        results = {}
        with _gateway(environment_of(stack)) as url:
            for name, path in _PAGES.items():
                large, small = (partial(_load, f"{url}/console{path}", key) for key in _SIZES)
                first_s = large()
                small()
                figure = ratio(name, large, small, Rounds(5))
                say(f"{name}: {figure.value:.1f} ({figure.detail}), and {first_s:.2f} s at first")
                results[name] = {"large_vs_small": figure.value, "first_s": first_s}
    print(json.dumps(results))


def _fill(client: Client, size: int) -> None:
    """Only the first pages' sessions have a version. Of the others, a list reads just the names."""
    tenant = tenant_of(client)

    def add_head(number: int) -> None:
        head = SessionHead(tenant=tenant.name, session=f"s{number:05d}", generation="0" * 16)
        tenant.bucket.create(head_key(session_prefix(tenant.name, head.session)), head.to_bytes())

    jobs = [client.compact("long", _history(size), budget=2000)]
    jobs += [client.compact(f"a{number}", _history(2)) for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_head, range(size - len(jobs))))
    for job in jobs:
        job.result(1800)


def _history(num_messages: int) -> list[Message]:
    history: list[Message] = [{"role": "user", "content": "Check each part."}]
    for step in range(num_messages // 2):
        function = {"name": "run", "arguments": json.dumps({"command": f"python part{step}.py"})}
        call = {"id": f"c{step}", "type": "function", "function": function}
        history.append({"role": "assistant", "content": "", "tool_calls": [call]})
        output = f"the invoice of account {step} is in the statement\n" * 12
        history.append({"role": "tool", "tool_call_id": f"c{step}", "content": output})
    return history


@contextmanager
def _gateway(services: dict[str, str]) -> Iterator[str]:
    keys = {"REMORY_API_KEYS": json.dumps({tenant: tenant for tenant in _SIZES})}
    command = [sys.executable, "-m", "remory", "serve", "--port=0", "--json"]
    with subprocess.Popen(
        command, env=os.environ | services | keys, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


def _load(url: str, key: str) -> float:
    with httpx.Client(headers={"Authorization": f"Bearer {key}"}, timeout=300) as http:
        return seconds(lambda: http.get(url).raise_for_status())


if __name__ == "__main__":
    main()
