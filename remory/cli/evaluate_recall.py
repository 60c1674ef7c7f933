"""The measures of `remory eval` that are about recall, and not about soft tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from remory.cli.options import needs_extra, report, say
from remory.engine.embedder import load_embedder
from remory.errors import InvalidInputError
from remory.settings import EmbedderSettings, LocalSettings, load
from remory.training.conversations import Conversation

Measure = Literal["memory", "recall", "tuning", "timings", "handover"]
_SHOWN_VARIANTS = 15


def measure_recall(measure: Measure, runs: Sequence[Conversation], haystack_files: Sequence[Path]) -> dict[str, Any]:
    if measure != "recall" and (bool(haystack_files), bool(runs)) != (measure == "tuning", measure != "tuning"):
        raise InvalidInputError(f"--measure {measure} takes {'--summhay' if measure == 'tuning' else '--data'} alone")
    with needs_extra("train"):
        from remory.evaluation.embeddings import CachedEmbedder
        from remory.evaluation.handovers import measure_notes
        from remory.evaluation.haystacks import compare_methods, read_haystack, tune
        from remory.evaluation.lines import recall_lines, time_longest
    if measure == "handover":
        return {"handover": measure_notes(runs)}
    haystacks, settings = [read_haystack(file) for file in haystack_files], load(EmbedderSettings)
    embedder, results = None, dict[str, Any](embedder=settings.embedder)
    if settings.is_on or measure != "recall":
        embedder = CachedEmbedder(load_embedder(), cache := load(LocalSettings).cache)
        report(f"Text that has not been embedded before takes minutes. Its vectors are kept in {cache}.")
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
    if haystacks := results.get("haystacks"):
        say(f"{haystacks['queries']} queries\n{'Budget':<8}{'Method':<9}{'Insights covered (95%)':<26}Precision (95%)")
        for budget, methods in haystacks["budgets"].items():
            for name, row in methods.items():
                say(f"{budget:<8}{name:<9}{_shown(row['coverage']):<26}{_shown(row['precision'])}")
    if lines := results.get("lines"):
        say(f"Lines returned verbatim within {lines['budget']:,} tokens, from {lines['runs']} runs (95%):")
        for name, kinds in lines["methods"].items():
            for kind, share in kinds.items():
                say(f"{name:<9}{kind:<16}{_shown(share)} of {share['of']:,}")
    for row in results.get("tuning", [])[:_SHOWN_VARIANTS]:
        say("  ".join(f"{key} {value:.3g}" if type(value) is float else f"{key} {value}" for key, value in row.items()))
    if timings := results.get("timings"):
        say(f"The longest run has {timings['messages']:,} messages. {timings['queries']} searches, embedding included:")
        rows = {f"Search, {rank}": times for rank, times in timings["search"].items()}
        rows |= {f"Indexing {each['chunks']:,} chunks": each for each in timings["indexing_without_embedder"]}
        for name, times in (rows | {"Embedding, a chunk more": timings["embedding_a_chunk"]}).items():
            say(f"{name:<26}{times['cpu_ms']:>9.1f} ms of CPU{times['wall_ms']:>10.1f} ms by the clock")
    if notes := results.get("handover"):
        say(f"{notes['runs']} notes of {notes['mean_characters']:,.0f} characters on average (95%):")
        for name in ("size", "edited_files_named", "diffed_files_named", "named_files_edited", "test_commands_named"):
            say(f"{name.replace('_', ' ').capitalize():<21}{_shown(notes[name])} of {notes[name]['of']:,}")


def _shown(share: dict[str, Any]) -> str:
    if share["share"] is None:
        return "none"
    return f"{share['share']:.1%}" + (" ({:.1%} to {:.1%})".format(*share["ci95"]) if share["ci95"] else "")
