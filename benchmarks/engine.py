"""Time the engine in this process, against the baselines and against itself.

Against a baseline, the engine's cache is emptied before each job.
"""

import ctypes
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.checkpoint import reading_checkpoint
from benchmarks.histories import first_run
from benchmarks.plain import compact_plainly, read_to_layer
from benchmarks.stack import peak_bytes
from benchmarks.timing import Figure, Rounds, ratio, ratio_of, seconds
from remory.context.render import Renderer
from remory.engine import protocol
from remory.engine.checkpoint_names import starter_revision
from remory.engine.service import Engine
from remory.model.encoder import Encoder
from remory.model.loading import fastest_dtype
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
SUMMARY = (
    "The agent read the failing test and the module behind it, and reproduced the error. "
    "It has not yet fixed it."
)


class Encoding(NamedTuple):
    soft_tokens: Array
    node_depths: list[int]


class LocalEngine:
    """The engine with the default actor on the CPU, called without Triton."""

    def __init__(self, **settings: Any) -> None:
        self.engine = Engine(
            ModelSettings(checkpoint=reading_checkpoint(), device="cpu", **settings)
        )
        self.fingerprint = self.engine.description.model.fingerprint

    def call(self, request: protocol.EngineRequest, kind: type[R]) -> tuple[R, dict[str, Array]]:
        """Serve a request, and return its result and its tensors."""
        outputs = self.engine.serve(request.to_inputs(), lambda: False)
        result = kind.model_validate_json(outputs["RESULT"].item())
        return result, load_tensors(outputs["RESULT_TENSORS"].data)

    def encode(
        self,
        prefix: list[int],
        history: list[int],
        summary: list[int],
        earlier: Encoding | None = None,
    ) -> Encoding:
        """Encode a history, going on from an earlier memory if one is given."""
        previous = None
        earlier_tensors = {}
        if earlier:
            previous = protocol.EarlierMemory(
                tensor=SOFT_TOKENS, summary_ids=summary, node_depths=earlier.node_depths
            )
            earlier_tensors[SOFT_TOKENS] = earlier.soft_tokens
        request = protocol.EngineRequest(
            protocol.Encode(fingerprint=self.fingerprint, previous=previous),
            {"PREFIX_IDS": prefix, "HISTORY_IDS": history, "SUMMARY_IDS": summary},
            earlier_tensors,
        )
        encoded, tensors = self.call(request, protocol.Encoded)
        return Encoding(tensors[SOFT_TOKENS], encoded.node_depths)

    def cold_seconds(self, prefix: list[int], history: list[int], summary: list[int]) -> float:
        """Return how long an encoding takes with nothing cached."""
        self.engine.cache.clear()
        return seconds(lambda: self.encode(prefix, history, summary))


def default_renderer() -> Renderer:
    return Renderer(AutoTokenizer.from_pretrained(DEFAULT_ACTOR, revision=starter_revision()))


def against_baselines(rounds: Rounds) -> Iterator[Figure]:
    """Compare the engine with a compaction on stock Transformers, and with one bare pass."""
    ours = LocalEngine()
    encoder = ours.engine.encoder
    assert isinstance(encoder, Encoder)
    renderer = default_renderer()
    stock = AutoModelForCausalLM.from_pretrained(
        DEFAULT_ACTOR, revision=encoder.config.target_revision, dtype=encoder.actor.dtype
    )
    run = first_run(renderer, RUNS, SOURCE_TOKENS)
    prefix = run.prefix_ids
    history = run.history_ids[:SOURCE_TOKENS]
    request = _summary_request(renderer)
    results: list[tuple[list[int], Array]] = []

    def plainly(prefix: list[int], history: list[int]) -> None:
        summary, rows = compact_plainly(stock, encoder, prefix, history, request, SUMMARY_TOKENS)
        results.append((summary, to_array(rows)))

    def in_one_pass(prefix: list[int], history: list[int]) -> None:
        ours.engine.cache.clear()
        call = protocol.Summarise(fingerprint=ours.fingerprint, max_new_tokens=SUMMARY_TOKENS)
        ids = {"PREFIX_IDS": prefix, "HISTORY_IDS": history, "PROMPT_IDS": request}
        generated, _ = ours.call(protocol.EngineRequest(call, ids), protocol.Generated)
        summary = generated.token_ids
        results.append((summary, ours.encode(prefix, history, summary).soft_tokens))

    for warm_up in (plainly, in_one_pass):
        warm_up(prefix[:16], history[:16])
    results.clear()
    yield ratio(
        "speedup_vs_plain",
        lambda: seconds(lambda: plainly(prefix, history)),
        lambda: seconds(lambda: in_one_pass(prefix, history)),
        rounds,
    )

    difference = _check_agreement(results)
    detail = f"largest, in any soft token; {len(prefix)} tokens of prefix"
    yield Figure("difference_from_plain", difference, detail)

    summary, _ = results[0]
    deepest_tap = max(encoder.network.config.taps)
    yield ratio(
        "share_of_floor",
        lambda: seconds(lambda: read_to_layer(stock, prefix + history, deepest_tap)),
        lambda: ours.cold_seconds(prefix, history, summary),
        rounds,
    )


def later_compaction(rounds: Rounds) -> Iterator[Figure]:
    """Compare encoding a whole history again with adding its fifth part to the memory of four.

    Both sides have the prefix cached, as they would after four compactions.
    """
    ours = LocalEngine()
    renderer = default_renderer()
    length = 5 * TOKENS_PER_COMPACTION
    run = first_run(renderer, RUNS, length)
    summary = renderer.encode(SUMMARY)
    history = run.history_ids[:length]
    starts = range(0, length, TOKENS_PER_COMPACTION)
    parts = [history[start : start + TOKENS_PER_COMPACTION] for start in starts]

    earlier = None
    for part in parts[:4]:
        earlier = ours.encode(run.prefix_ids, part, summary, earlier)
    yield ratio(
        "fifth_vs_rebuild",
        lambda: seconds(lambda: ours.encode(run.prefix_ids, history, summary)),
        lambda: seconds(lambda: ours.encode(run.prefix_ids, parts[4], summary, earlier)),
        rounds,
    )


def in_bfloat16(rounds: Rounds) -> Iterator[Figure]:
    """Compare float32 with what the engine chooses by itself, on a CPU that has bfloat16."""
    if fastest_dtype("auto", torch.device("cpu")) != torch.bfloat16:
        yield Figure("bf16_vs_fp32", math.nan, "this CPU has no bfloat16")
        return
    renderer = default_renderer()
    run = first_run(renderer, RUNS, SOURCE_TOKENS)
    source = (run.prefix_ids, run.history_ids[:SOURCE_TOKENS], renderer.encode(SUMMARY))
    plain = LocalEngine(dtype="float32")
    fast = LocalEngine(dtype="auto")
    for each in (plain, fast):
        each.encode([1], [1], [1])
    yield ratio(
        "bf16_vs_fp32",
        lambda: plain.cold_seconds(*source),
        lambda: fast.cold_seconds(*source),
        rounds,
    )


def growth(rounds: Rounds) -> Iterator[Figure]:
    """Compare the time and memory of a usual history with those of one ten times as long.

    Memory is what a job adds to the resident size of a process that has its models loaded.
    """
    usual = 2 * WINDOW_TOKENS
    tenfold = 10 * usual
    renderer = default_renderer()
    run = first_run(renderer, "claude-code-long", tenfold)
    summary = renderer.encode(SUMMARY)
    prefix = run.prefix_ids[:256]
    ours = LocalEngine(context_limit=len(prefix) + WINDOW_TOKENS)

    def seconds_to_encode(length: int) -> float:
        return seconds(lambda: ours.encode(prefix, run.history_ids[:length], summary))

    ours.encode(prefix, run.history_ids[:16], summary)  # Warm up.
    times: dict[int, list[float]] = {usual: [], tenfold: []}
    peaks: dict[int, list[float]] = {usual: [], tenfold: []}
    for _ in rounds:
        for length in (usual, tenfold):
            _reset_peak_memory()
            before = _peak_memory_mb()
            times[length].append(seconds_to_encode(length))
            peaks[length].append(_peak_memory_mb() - before)
    yield ratio_of("time_10x", times[tenfold], times[usual], unit="s")
    yield ratio_of("memory_10x", peaks[tenfold], peaks[usual], unit="MB")


def _summary_request(renderer: Renderer) -> list[int]:
    """Return the tokens that follow a history to ask the actor for its summary."""
    opening = renderer.prefix([], [])
    task = SummaryTask(prefix=opening, history=[], start=0, end=0, previous=None, target_tokens=512)
    return opening.ids_after([{"role": "user", "content": task.prompt}], for_reply=True)


def _check_agreement(results: list[tuple[list[int], Array]]) -> float:
    """Exit unless all summaries and soft tokens agree, and return the largest difference."""
    summary, rows = results[0]
    difference = max(float(np.abs(other - rows).max()) for _, other in results)
    summaries_differ = any(other != summary for other, _ in results)
    if len(summary) != SUMMARY_TOKENS or summaries_differ or difference > TOLERANCE:
        raise SystemExit(
            f"The two sides differ by {difference}, "
            f"or did not write the same {SUMMARY_TOKENS} tokens."
        )
    return difference


def _reset_peak_memory() -> None:
    """Give freed memory back to Linux, and have it count the peak resident size from now."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _peak_memory_mb() -> float:
    return peak_bytes(psutil.Process()) / 1024 / 1000
