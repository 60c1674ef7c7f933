"""The measures of `remory eval` that are about recall, and not about soft tokens."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from remory.cli.options import needs_extra, report, say
from remory.engine.embedder import load_embedder
from remory.errors import InvalidInputError
from remory.settings import EmbedderSettings, LocalSettings, load
from remory.training.conversations import Conversation

Measure = Literal[
    "memory", "context", "agent", "research", "next-call", "recall", "tuning", "timings", "handover"
]
_SHOWN_VARIANTS = 15
_HANDOVER_SHARES = (
    "size",
    "edited_files_named",
    "diffed_files_named",
    "named_files_edited",
    "test_commands_named",
)


def measure_recall(
    measure: Measure, runs: Sequence[Conversation], haystack_files: Sequence[Path]
) -> dict[str, Any]:
    if measure == "tuning" and (runs or not haystack_files):
        raise InvalidInputError("--measure tuning takes --summhay alone")
    if measure in ("timings", "handover") and (haystack_files or not runs):
        raise InvalidInputError(f"--measure {measure} takes --data alone")
    with needs_extra("train"):
        from remory.evaluation.embeddings import CachedEmbedder
        from remory.evaluation.handovers import measure_notes
        from remory.evaluation.haystacks import compare_methods, read_haystack, tune
        from remory.evaluation.lines import recall_lines, time_longest
    if measure == "handover":
        return {"handover": measure_notes(runs)}
    haystacks = [read_haystack(file) for file in haystack_files]
    settings = load(EmbedderSettings)
    results: dict[str, Any] = {"embedder": settings.embedder}
    embedder = None
    if settings.is_on or measure != "recall":
        cache = load(LocalSettings).cache
        embedder = CachedEmbedder(load_embedder(), cache)
        report(
            f"Text that has not been embedded before takes minutes. "
            f"Its vectors are kept in {cache}."
        )
        if measure == "tuning":
            return results | {"tuning": tune(haystacks, embedder)}
        if measure == "timings":
            return results | {"timings": time_longest(runs, embedder)}
    if haystacks:
        results["haystacks"] = compare_methods(haystacks, embedder)
    if runs:
        results["lines"] = recall_lines(runs, embedder)
    return results


def show_recall(results: dict[str, Any]) -> None:
    sections: dict[str, Callable[[Any], None]] = {
        "haystacks": _show_haystacks,
        "lines": _show_lines,
        "tuning": _show_tuning,
        "timings": _show_timings,
        "handover": _show_handover,
    }
    for name, show in sections.items():
        if results.get(name):
            show(results[name])


def _show_haystacks(haystacks: dict[str, Any]) -> None:
    say(f"{haystacks['queries']} queries")
    say(f"{'Budget':<8}{'Method':<9}{'Insights covered (95%)':<26}Precision (95%)")
    for budget, methods in haystacks["budgets"].items():
        for name, row in methods.items():
            say(f"{budget:<8}{name:<9}{percent(row['coverage']):<26}{percent(row['precision'])}")


def _show_lines(lines: dict[str, Any]) -> None:
    limit = f"within {lines['budget']:,} tokens"
    say(f"Lines returned verbatim {limit}, from {lines['runs']} runs (95%):")
    for name, kinds in lines["methods"].items():
        for kind, share in kinds.items():
            say(f"{name:<9}{kind:<16}{percent(share)} of {share['of']:,}")


def _show_tuning(variants: list[dict[str, Any]]) -> None:
    for variant in variants[:_SHOWN_VARIANTS]:
        cells = [
            f"{key} {value:.3g}" if type(value) is float else f"{key} {value}"
            for key, value in variant.items()
        ]
        say("  ".join(cells))


def _show_timings(timings: dict[str, Any]) -> None:
    say(
        f"The longest run has {timings['messages']:,} messages. "
        f"{timings['queries']} searches, embedding included:"
    )
    rows = {f"Search, {rank}": times for rank, times in timings["search"].items()}
    for times in timings["indexing_without_embedder"]:
        rows[f"Indexing {times['chunks']:,} chunks"] = times
    rows["Embedding, a chunk more"] = timings["embedding_a_chunk"]
    for name, times in rows.items():
        say(f"{name:<26}{times['cpu_ms']:>9.1f} ms of CPU{times['wall_ms']:>10.1f} ms by the clock")


def _show_handover(notes: dict[str, Any]) -> None:
    say(f"{notes['runs']} notes of {notes['mean_characters']:,.0f} characters on average (95%):")
    for name in _HANDOVER_SHARES:
        label = name.replace("_", " ").capitalize()
        say(f"{label:<21}{percent(notes[name])} of {notes[name]['of']:,}")


def percent(share: dict[str, Any]) -> str:
    if share["share"] is None:
        return "none"
    if not share["ci95"]:
        return f"{share['share']:.1%}"
    low, high = share["ci95"]
    return f"{share['share']:.1%} ({low:.1%} to {high:.1%})"
