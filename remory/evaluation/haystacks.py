"""Which documents each way of searching packs for SummHay's queries. The labels come with the data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from remory.errors import InvalidInputError
from remory.evaluation.embeddings import CachedEmbedder
from remory.evaluation.intervals import Tally, share_of
from remory.search.archive import Archive
from remory.search.ranking import DEFAULT_METHOD, METHODS, NEEDS_MEANING, Method, Tuning
from remory.settings import DEFAULT_QUANTILE
from remory.transcripts.files import read_json_values

BUDGETS = (2000, 4000)


class _Document(BaseModel):
    document_text: str
    insights_included: set[str]


class _Insight(BaseModel):
    insight_id: str


class _Subtopic(BaseModel):
    query: str
    insights: list[_Insight]


class Haystack(BaseModel):
    documents: list[_Document]
    subtopics: list[_Subtopic]


class Variant(NamedTuple):
    method: Method
    quantile: float = DEFAULT_QUANTILE
    tuning: Tuning = Tuning()


def read_haystack(file: Path) -> Haystack:
    try:
        haystack = Haystack.model_validate(next(iter(read_json_values(file)), None))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or "its top"
        raise InvalidInputError(f"{file} is not a SummHay haystack: at {where}, {error.errors()[0]['msg']}") from None
    if not haystack.documents or not any(each.insights for each in haystack.subtopics):
        raise InvalidInputError(f"{file} has no documents, or no query with an insight")
    return haystack


def compare_methods(haystacks: Sequence[Haystack], embedder: CachedEmbedder | None) -> dict[str, Any]:
    """By budget and method. `lead` is the default's over that method, query by query."""
    variants = {name: Variant(name) for name in METHODS if embedder or name not in NEEDS_MEANING}
    tallies, results = _tallies(haystacks, variants, embedder), dict[str, Any]()
    for (name, budget, measure), each in tallies.items():
        row = results.setdefault(str(budget), {}).setdefault(name, {})
        row[measure] = share_of(each)
        if name != DEFAULT_METHOD and (default := tallies.get((DEFAULT_METHOD, budget, measure))):
            leads = [own._replace(part=best.part - own.part) for own, best in zip(each, default, strict=True)]
            row[measure]["lead"] = share_of(leads)
    return {"queries": sum(len(each.subtopics) for each in haystacks), "budgets": results}


def tune(haystacks: Sequence[Haystack], embedder: CachedEmbedder) -> list[dict[str, Any]]:
    """Best first, by the harmonic mean of coverage and precision over both budgets."""
    variants = {str(number): variant for number, variant in enumerate(_grid())}
    tallies, rows = _tallies(haystacks, variants, embedder), []
    for name, (method, quantile, tuning) in variants.items():
        coverage, precision = (
            sum(each.part for each in both) / sum(each.whole for each in both)
            for measure in ("coverage", "precision")
            for both in [[each for budget in BUDGETS for each in tallies[name, budget, measure]]]
        )
        score = 2 * coverage * precision / (coverage + precision or 1)
        measured = {"coverage": coverage, "precision": precision, "score": score}
        rows.append({"method": method, "quantile": quantile, **asdict(tuning), **measured})
    return sorted(rows, key=lambda row: -row["score"])


def _grid() -> Iterator[Variant]:
    yield from (Variant("recency"), Variant("bm25"), Variant("dense"))
    for quantile in (0.3, 0.5, 0.7, 0.9):
        yield from (Variant("rsm", quantile, Tuning(singular=singular)) for singular in (False, True))
        for fuses_atoms, constant, weight in product((True, False), (10, 60), (0.25, 0.5, 1, 2)):
            yield Variant(
                "fusion", quantile, Tuning(fuses_atoms=fuses_atoms, rank_constant=constant, keyword_weight=weight)
            )


def _tallies(
    haystacks: Sequence[Haystack], variants: Mapping[Any, Variant], embedder: CachedEmbedder | None
) -> dict[tuple[str, int, str], list[Tally]]:
    """Coverage counts an insight if a document that holds it is packed, in whole or in part. Precision is by query."""
    tallies = defaultdict(list)
    for number, haystack in enumerate(haystacks):
        archive = Archive([{"role": "user", "content": each.document_text} for each in haystack.documents])
        quantiles = {variant.quantile for variant in variants.values()}
        indexes = {each: embedder.index(archive.messages, each) if embedder else None for each in quantiles}
        for at, subtopic in enumerate(each for each in haystack.subtopics if each.insights):
            wanted, cluster = {each.insight_id for each in subtopic.insights}, f"{number}/{at}"
            meanings = {
                key: embedder.meaning(index, subtopic.query) if embedder else None for key, index in indexes.items()
            }
            for (name, variant), budget in product(variants.items(), BUDGETS):
                hits = archive.search(
                    subtopic.query, budget, variant.method, meanings[variant.quantile], tuning=variant.tuning
                )
                held = [wanted & haystack.documents[at].insights_included for at in {hit.position for hit in hits}]
                tallies[name, budget, "coverage"].append(Tally(cluster, len(set().union(*held)), len(wanted)))
                tallies[name, budget, "precision"].append(Tally(cluster, sum(map(bool, held)) / (len(held) or 1), 1))
    return tallies
