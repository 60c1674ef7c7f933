"""Which documents each way of searching returns for SummHay's queries.

The labels come with the data. Coverage is the share of a query's insights that are in a returned
document, whether that was returned whole or in part. Precision is the share of the returned
documents that hold one of the insights, and is averaged over queries.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.evaluation.embeddings import CachedEmbedder
from remory.evaluation.intervals import Tally, share_of
from remory.evaluation.summhay import Document, Haystack, load_haystack
from remory.search.archive import Archive
from remory.search.ranking import DEFAULT_METHOD, METHODS, NEEDS_MEANING, Method, Tuning
from remory.settings import DEFAULT_QUANTILE

BUDGETS = (2000, 4000)


class Variant(NamedTuple):
    """One way of searching."""

    method: Method
    quantile: float = DEFAULT_QUANTILE
    tuning: Tuning = Tuning()


def read_haystack(file: Path) -> Haystack:
    """Read one of SummHay's files, which must have something to search for."""
    haystack = load_haystack(file, needs="query")
    if not haystack.documents or not any(each.insights for each in haystack.subtopics):
        raise InvalidInputError(f"{file} has no documents, or no query with an insight")
    return haystack


def compare_methods(
    haystacks: Sequence[Haystack], embedder: CachedEmbedder | None
) -> dict[str, Any]:
    """Return each method's coverage and precision, by budget and then by method.

    A measure's `lead` is that of the default method over this one, query by query.
    """
    variants: dict[str, Variant] = {
        name: Variant(name) for name in METHODS if embedder or name not in NEEDS_MEANING
    }
    tallies = _tally_searches(haystacks, variants, embedder)
    results: dict[str, Any] = {}
    for (name, budget, measure), own in tallies.items():
        share = share_of(own)
        default = tallies.get((DEFAULT_METHOD, budget, measure))
        if name != DEFAULT_METHOD and default:
            share["lead"] = share_of(_differences(default, own))
        methods = results.setdefault(str(budget), {})
        methods.setdefault(name, {})[measure] = share
    return {"queries": sum(len(each.subtopics) for each in haystacks), "budgets": results}


def tune(haystacks: Sequence[Haystack], embedder: CachedEmbedder) -> list[dict[str, Any]]:
    """Try a grid of variants, and return a row for each, best first.

    The score is the harmonic mean of coverage and precision, over both budgets.
    """
    variants = {str(number): variant for number, variant in enumerate(_grid())}
    tallies = _tally_searches(haystacks, variants, embedder)

    def pooled_share(name: str, measure: str) -> float:
        pooled = [tally for budget in BUDGETS for tally in tallies[name, budget, measure]]
        return sum(tally.part for tally in pooled) / sum(tally.whole for tally in pooled)

    rows: list[dict[str, Any]] = []
    for name, (method, quantile, tuning) in variants.items():
        coverage = pooled_share(name, "coverage")
        precision = pooled_share(name, "precision")
        score = 2 * coverage * precision / (coverage + precision or 1)
        measured = {"coverage": coverage, "precision": precision, "score": score}
        rows.append({"method": method, "quantile": quantile, **asdict(tuning), **measured})
    return sorted(rows, key=lambda row: -row["score"])


def _grid() -> Iterator[Variant]:
    yield Variant("recency")
    yield Variant("bm25")
    yield Variant("dense")
    for quantile in (0.3, 0.5, 0.7, 0.9):
        for singular in (False, True):
            yield Variant("rsm", quantile, Tuning(singular=singular))
        for fuses_atoms, constant, weight in product((True, False), (10, 60), (0.25, 0.5, 1, 2)):
            tuning = Tuning(fuses_atoms=fuses_atoms, rank_constant=constant, keyword_weight=weight)
            yield Variant("fusion", quantile, tuning)


def _differences(these: Sequence[Tally], those: Sequence[Tally]) -> list[Tally]:
    pairs = zip(these, those, strict=True)
    return [that._replace(part=this.part - that.part) for this, that in pairs]


def _tally_searches(
    haystacks: Sequence[Haystack], variants: Mapping[str, Variant], embedder: CachedEmbedder | None
) -> dict[tuple[str, int, str], list[Tally]]:
    """Run every query, and return a tally for each by variant, budget and measure."""
    quantiles = {variant.quantile for variant in variants.values()}
    tallies = defaultdict(list)
    for haystack_number, haystack in enumerate(haystacks):
        documents = haystack.documents
        archive = Archive([{"role": "user", "content": each.document_text} for each in documents])
        indexes = {}
        if embedder:
            indexes = {each: embedder.index(archive.messages, each) for each in quantiles}
        subtopics = [subtopic for subtopic in haystack.subtopics if subtopic.insights]
        for query_number, subtopic in enumerate(subtopics):
            cluster = f"{haystack_number}/{query_number}"
            wanted = {insight.insight_id for insight in subtopic.insights}
            query = subtopic.query
            embedded = {}
            if embedder:
                embedded = {each: embedder.embed_query(indexes[each], query) for each in quantiles}
            for (name, (method, quantile, tuning)), budget in product(variants.items(), BUDGETS):
                hits = archive.search(query, budget, method, embedded.get(quantile), tuning=tuning)
                returned = [documents[position] for position in {hit.position for hit in hits}]
                coverage, precision = _tally_query(cluster, wanted, returned)
                tallies[name, budget, "coverage"].append(coverage)
                tallies[name, budget, "precision"].append(precision)
    return tallies


def _tally_query(
    cluster: str, wanted: set[str], returned: Sequence[Document]
) -> tuple[Tally, Tally]:
    """Return one query's coverage and precision."""
    held = [wanted & document.insights_included for document in returned]
    covered = {insight for insights in held for insight in insights}
    num_relevant = sum(1 for insights in held if insights)
    coverage = Tally(cluster, len(covered), len(wanted))
    precision = Tally(cluster, num_relevant / (len(returned) or 1), 1)
    return coverage, precision
