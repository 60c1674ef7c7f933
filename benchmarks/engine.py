"""The engine in this process, against the baselines and against itself. Its cache is emptied before each job."""

import ctypes
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.histories import first_run
from benchmarks.plain import compact_plainly, read_to_layer
from benchmarks.timing import Figure, Rounds, ratio, ratio_of, seconds
from remory.context.render import Renderer
from remory.engine import protocol
from remory.engine.service import Engine
from remory.model.tokens import to_array
from remory.settings import DEFAULT_ACTOR, ModelSettings
from remory.summary.task import SummaryTask
from remory.tensors import SOFT_TOKENS, Array, load_tensors

R = TypeVar("R", bound=BaseModel)

RUNS = "mini-swe-agent-swebench"
SOURCE_TOKENS = 4096
SUMMARY_TOKENS = 32
TOKENS_PER_COMPACTION = 1280
# Smaller than the actor's own, so that ten times a history of two windows takes a minute or two.
WINDOW_TOKENS = 2048
TOLERANCE = 1e-4
SUMMARY = "The agent read the failing test and the module behind it, and reproduced the error. It has not yet fixed it."


class LocalEngine:
    def __init__(self, **settings: Any) -> None:
        self.engine = Engine(ModelSettings(actor=DEFAULT_ACTOR, device="cpu", **settings))
        self.fingerprint = self.engine.description.model.fingerprint

    def call(self, request: protocol.EngineRequest, kind: type[R]) -> tuple[R, dict[str, Array]]:
        outputs = self.engine.serve(request.to_inputs(), lambda: False)
        return kind.model_validate_json(outputs["RESULT"].item()), load_tensors(outputs["RESULT_TENSORS"].data)

    def encode(
        self, prefix: list[int], history: list[int], summary: list[int], earlier: tuple[Array, list[int]] | None = None
    ) -> tuple[Array, list[int]]:
        """The soft tokens and their nodes' depths."""
        previous = earlier and protocol.EarlierMemory(tensor=SOFT_TOKENS, summary_ids=summary, node_depths=earlier[1])
        request = protocol.EngineRequest(
            protocol.Encode(fingerprint=self.fingerprint, previous=previous),
            {"PREFIX_IDS": prefix, "HISTORY_IDS": history, "SUMMARY_IDS": summary},
            {SOFT_TOKENS: earlier[0]} if earlier else {},
        )
        encoded, tensors = self.call(request, protocol.Encoded)
        return tensors[SOFT_TOKENS], encoded.node_depths

    def cold_seconds(self, *job: Any) -> float:
        self.engine.cache.clear()
        return seconds(lambda: self.encode(*job))


def default_renderer() -> Renderer:
    return Renderer(AutoTokenizer.from_pretrained(DEFAULT_ACTOR))


def against_baselines(rounds: Rounds) -> Iterator[Figure]:
    ours, renderer = LocalEngine(), default_renderer()
    encoder = ours.engine.encoder
    stock = AutoModelForCausalLM.from_pretrained(DEFAULT_ACTOR, dtype=encoder.actor.dtype)
    run = first_run(renderer, RUNS, SOURCE_TOKENS)
    prefix, history = run.prefix_ids, run.history_ids[:SOURCE_TOKENS]
    opening = renderer.prefix([], [])
    task = SummaryTask(prefix=opening, history=[], start=0, end=0, previous=None, target_tokens=512)
    request = opening.ids_after([{"role": "user", "content": task.prompt}], for_reply=True)
    results: list[tuple[list[int], Array]] = []

    def plainly(prefix: list[int], history: list[int]) -> None:
        summary, rows = compact_plainly(stock, encoder, prefix, history, request, SUMMARY_TOKENS)
        results.append((summary, to_array(rows)))

    def in_one_pass(prefix: list[int], history: list[int]) -> None:
        ours.engine.cache.clear()
        call = protocol.Summarise(fingerprint=ours.fingerprint, max_new_tokens=SUMMARY_TOKENS)
        ids = {"PREFIX_IDS": prefix, "HISTORY_IDS": history, "PROMPT_IDS": request}
        summary = ours.call(protocol.EngineRequest(call, ids), protocol.Generated)[0].token_ids
        results.append((summary, ours.encode(prefix, history, summary)[0]))

    for warm_up in (plainly, in_one_pass):
        warm_up(prefix[:16], history[:16])
    results.clear()
    yield ratio(
        "speedup_vs_plain",
        lambda: seconds(lambda: plainly(prefix, history)),
        lambda: seconds(lambda: in_one_pass(prefix, history)),
        rounds,
    )
    summary, rows = results[0]
    difference = max(float(np.abs(other - rows).max()) for _, other in results)
    if len(summary) != SUMMARY_TOKENS or any(other != summary for other, _ in results) or difference > TOLERANCE:
        raise SystemExit(f"The two sides differ by {difference}, or did not write the same {SUMMARY_TOKENS} tokens.")
    yield Figure("difference_from_plain", difference, f"largest, in any soft token; {len(prefix)} tokens of prefix")

    yield ratio(
        "share_of_floor",
        lambda: seconds(lambda: read_to_layer(stock, prefix + history, max(encoder.config.network.taps))),
        lambda: ours.cold_seconds(prefix, history, summary),
        rounds,
    )


def later_compaction(rounds: Rounds) -> Iterator[Figure]:
    """Both sides have the prefix cached, as they would after four compactions."""
    ours, renderer = LocalEngine(), default_renderer()
    run, summary = first_run(renderer, RUNS, 5 * TOKENS_PER_COMPACTION), renderer.encode(SUMMARY)
    history, earlier = run.history_ids[: 5 * TOKENS_PER_COMPACTION], None
    parts = [history[at : at + TOKENS_PER_COMPACTION] for at in range(0, len(history), TOKENS_PER_COMPACTION)]
    for part in parts[:4]:
        earlier = ours.encode(run.prefix_ids, part, summary, earlier)
    yield ratio(
        "fifth_vs_rebuild",
        lambda: seconds(lambda: ours.encode(run.prefix_ids, history, summary)),
        lambda: seconds(lambda: ours.encode(run.prefix_ids, parts[4], summary, earlier)),
        rounds,
    )


def growth(rounds: Rounds) -> Iterator[Figure]:
    """Memory is what a job adds to the resident size of a process that has its models loaded."""
    renderer, usual = default_renderer(), 2 * WINDOW_TOKENS
    run, summary = first_run(renderer, "claude-code-long", 10 * usual), renderer.encode(SUMMARY)
    prefix = run.prefix_ids[:256]
    ours = LocalEngine(context_limit=len(prefix) + WINDOW_TOKENS)
    ours.encode(prefix, run.history_ids[:16], summary)
    times: dict[int, list[float]] = {10 * usual: [], usual: []}
    peaks: dict[int, list[float]] = {10 * usual: [], usual: []}
    for _ in rounds:
        for length in sorted(times):
            before = _reset_peak_memory()
            times[length].append(seconds(lambda: ours.encode(prefix, run.history_ids[:length], summary)))  # noqa: B023
            peaks[length].append(_peak_memory() - before)
    yield ratio_of("time_10x", times[10 * usual], times[usual], unit="s")
    yield ratio_of("memory_10x", peaks[10 * usual], peaks[usual], unit="MB")


def _reset_peak_memory() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _peak_memory()


def _peak_memory() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1000
