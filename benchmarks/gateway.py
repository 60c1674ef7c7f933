"""Measure what a memory adds to the proxy's CPU time and to its resident size."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import psutil

import remory
from benchmarks.engine import RUNS
from benchmarks.histories import long_history
from benchmarks.plumbing import LARGEST_MEMORY, store_largest_rows
from benchmarks.stack import cpu_seconds, peak_bytes, tiny_stack
from benchmarks.timing import Figure, Rounds, ratio
from benchmarks.upstream import IdleUpstream
from remory.client.memory import stored_memory_of
from remory.history.messages import Message
from remory.store.records import Manifest

HISTORY_BYTES = 400_000
BUDGET = 8000
CALLS = 100
STREAMS = 50
LARGE_SESSIONS = 10
MODEL = "house"
_STREAMS_TIMEOUT_S = 120
_SETTINGS = {
    "REMORY_UPSTREAM_CONTEXT_TOKENS": "1000000",
    "REMORY_UPSTREAM_ACTOR_NAMES": json.dumps([MODEL]),
}


class Gateway(NamedTuple):
    process: psutil.Process
    http: httpx.Client


def cost_of_the_proxy(rounds: Rounds) -> Iterator[Figure]:
    history = long_history(RUNS, HISTORY_BYTES)
    with tiny_stack(embedder="off"), IdleUpstream().running() as upstream:
        client = remory.Client(soft_tokens=False)
        memory = client.compact("text", history, budget=BUDGET).result()
        with _serving(upstream, REMORY_PROXY_TEXT_ONLY="true") as gateway:
            whole = _against_passthrough("proxy_whole_history", gateway, history, rounds)
            context = memory.apply(history).messages
            folded = _against_passthrough("proxy_own_context", gateway, context, rounds)
        yield from (whole, folded)
        yield Figure("proxy_vs_passthrough", max(whole.value, folded.value), "the worse of the two")

        sessions = [f"large-{number}" for number in range(LARGE_SESSIONS)]
        for session in sessions:
            _give_largest_rows(client.compact(session, history, budget=BUDGET).result())
        with _serving(upstream) as gateway:
            yield from _with_open_streams(gateway, upstream, sessions, history)


@contextmanager
def _serving(upstream: IdleUpstream, **variables: str) -> Iterator[Gateway]:
    command = [sys.executable, "-m", "remory", "serve", "--port", "0", "--json"]
    environment = os.environ | _SETTINGS | variables | {"REMORY_UPSTREAM_URL": upstream.url}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            assert process.stdout
            url = json.loads(process.stdout.readline())["url"]
            with httpx.Client(base_url=f"{url}/v1", timeout=_STREAMS_TIMEOUT_S) as http:
                yield Gateway(psutil.Process(process.pid), http)
        finally:
            process.kill()


def _against_passthrough(
    key: str, gateway: Gateway, messages: list[Message], rounds: Rounds
) -> Figure:
    """Each call adds a turn, as an agent's does, so that no two bodies are the same."""

    def seconds_per_call(headers: dict[str, str]) -> float:
        grown = list(messages)
        before = cpu_seconds(gateway.process)
        for number in range(CALLS):
            grown.append({"role": "assistant", "content": f"Step {number}."})
            grown.append({"role": "user", "content": "Go on."})
            body = {"model": MODEL, "messages": grown}
            reply = gateway.http.post("chat/completions", json=body, headers=headers)
            if ("X-Remory-Version" in reply.raise_for_status().headers) != bool(headers):
                raise SystemExit("The proxy did not apply the memory.")
        return (cpu_seconds(gateway.process) - before) / CALLS

    in_session = {"X-Remory-Session": "text"}
    seconds_per_call(in_session)
    return ratio(key, lambda: seconds_per_call(in_session), lambda: seconds_per_call({}), rounds)


def _give_largest_rows(memory: remory.Memory) -> None:
    """Add a version that is the same but for its soft tokens."""
    stored = stored_memory_of(memory)
    manifest: Manifest = stored.manifest
    changes = {
        "version": manifest.version + 1,
        "soft_tokens": manifest.soft_tokens.model_copy(update=store_largest_rows(stored.session)),
        "model": manifest.model.model_copy(update={"width": LARGEST_MEMORY[1]}),
    }
    stored.session.commit(manifest.model_copy(update=changes))


def _with_open_streams(
    gateway: Gateway, upstream: IdleUpstream, sessions: list[str], history: list[Message]
) -> Iterator[Figure]:
    """Open all the streams at once, over more sessions than the cache of soft tokens holds."""
    body = json.dumps({"model": MODEL, "messages": history, "stream": True})

    def stream(number: int) -> None:
        headers = {"X-Remory-Session": sessions[number % len(sessions)]}
        reply = gateway.http.post("chat/completions", content=body, headers=headers)
        if reply.raise_for_status().headers["X-Remory-Soft-Tokens"] != str(LARGEST_MEMORY[0]):
            raise SystemExit("The proxy did not send the soft tokens.")

    upstream.holds_streams = True
    upstream.body_sizes.clear()
    before = gateway.process.memory_info().rss
    deadline = time.monotonic() + _STREAMS_TIMEOUT_S
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = pool.map(stream, range(STREAMS))
        while len(upstream.body_sizes) < STREAMS and time.monotonic() < deadline:
            time.sleep(0.5)
        time.sleep(1)
        held = gateway.process.memory_info().rss - before
        upstream.may_finish.set()
        list(streams)

    detail = f"{held / 1e6:.0f} MB with the cache, over {STREAMS} streams"
    yield Figure("held_per_stream_mb", held / 1e6 / STREAMS, detail)
    detail = f"{before / 1e6:.0f} MB before the first call"
    yield Figure("gateway_peak_mb", peak_bytes(gateway.process) / 1e6, detail)
