"""Whether a search brings back a line of old tool output word for word, and how long it takes."""

import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from remory.evaluation.embeddings import CachedEmbedder
from remory.evaluation.intervals import Tally, share_of
from remory.history.messages import Message, calls_of, text_of, valid_unicode
from remory.history.turns import origin_of
from remory.search.archive import Archive
from remory.search.ranking import DEFAULT_METHOD
from remory.search.stored import further_segments
from remory.search.vectors import DenseIndex, EmbeddedQuery
from remory.settings import DEFAULT_QUANTILE
from remory.training.conversations import Conversation

_WORD = re.compile(r"\w+")
_BUDGET = 2000
_LINES_A_RUN = 20
_TIMED_LINES = 100
_FEWEST_WORDS = 4
_LONGEST_LINE = 1500
"""A longer one may not fit the budget at all."""
_TIMED_DIVISORS = (8, 4, 2, 1)
"""Indexing is timed on the first eighth of a run, the first quarter, and so on."""
_TIMED_CHUNKS = 64
_CHUNKS_A_CALL = 4
_CLOCKS = ("cpu_ms", "wall_ms")


class _Case(NamedTuple):
    line: str
    kind: str
    query: str


def recall_lines(runs: Sequence[Conversation], embedder: CachedEmbedder | None) -> dict[str, Any]:
    """Return the share of lines that come back, by method and kind of query.

    A line counts only if one hit holds all of it.
    """
    tallies: defaultdict[tuple[str, str], list[Tally]] = defaultdict(list)
    for run in runs:
        cases = _draw_cases(run, _LINES_A_RUN)
        if not cases:
            continue
        archive = Archive(run.messages)
        index = embedder.index(run.messages) if embedder else None
        for line, kind, query in cases:
            # Without an embedded query, the default method is BM25.
            embedded_by_method: dict[str, EmbeddedQuery | None] = {"bm25": None}
            if embedder:
                embedded_by_method[DEFAULT_METHOD] = embedder.embed_query(index, query)
            for method, embedded in embedded_by_method.items():
                hits = archive.search(query, _BUDGET, DEFAULT_METHOD, embedded)
                is_found = any(line in hit.text for hit in hits)
                tallies[method, kind].append(Tally(run.task, is_found, 1))
    results: dict[str, Any] = {}
    for (method, kind), each in tallies.items():
        results.setdefault(method, {})[kind] = share_of(each)
    return {"runs": len(runs), "budget": _BUDGET, "methods": results}


def time_longest(runs: Sequence[Conversation], embedder: CachedEmbedder) -> dict[str, Any]:
    """Time searching, indexing and embedding on the longest run, by the CPU and by the clock.

    It all happens in this process, so the requests to S3 and Redis are left out.
    """
    run = max(runs, key=lambda each: sum(len(text_of(message)) for message in each.messages))
    archive = Archive(run.messages)
    queries = [case.query for case in _draw_cases(run, _TIMED_LINES)] or ["error"]
    return {
        "messages": len(run.messages),
        "queries": len(queries),
        "search": _time_searches(archive, embedder.index(run.messages), queries, embedder),
        "indexing_without_embedder": _time_indexing(run.messages, embedder),
        "embedding_a_chunk": _time_embedding(archive, embedder),
    }


def _time_searches(
    archive: Archive, index: DenseIndex | None, queries: Sequence[str], embedder: CachedEmbedder
) -> dict[str, dict[str, float]]:
    def search(query: str) -> None:
        archive.search(query, _BUDGET, DEFAULT_METHOD, embedder.embed_query(index, query))

    search("the first search loads the index")
    timings = [_timed(partial(search, query)) for query in queries]

    def percentile(rank: int, clock: str) -> float:
        return float(np.percentile([timing[clock] for timing in timings], rank))

    return {f"p{rank}": {clock: percentile(rank, clock) for clock in _CLOCKS} for rank in (50, 95)}


def _time_indexing(history: Sequence[Message], embedder: CachedEmbedder) -> list[dict[str, float]]:
    def build(messages: Sequence[Message]) -> int:
        """Index the messages, and return the number of chunks."""
        segments = list(further_segments(messages, [], embedder.documents, DEFAULT_QUANTILE))
        for segment in segments:
            # A worker stores each segment, so serialising is part of the time.
            segment.to_bytes()
        return sum(len(segment.places) for segment in segments)

    rows = []
    for divisor in _TIMED_DIVISORS:
        messages = history[: max(1, len(history) // divisor)]
        # The first pass fills the cache, so the second times all but the embedder.
        num_chunks = build(messages)
        timing = _timed(partial(build, messages))
        rows.append({"messages": len(messages), "chunks": num_chunks, **timing})
    return rows


def _time_embedding(archive: Archive, embedder: CachedEmbedder) -> dict[str, float]:
    all_texts = [chunk.readable for chunk in archive.chunks.values()] or [""]
    texts = random.Random(0).choices(all_texts, k=_TIMED_CHUNKS)

    def embed_all() -> None:
        for start in range(0, len(texts), _CHUNKS_A_CALL):
            embedder.embed(texts[start : start + _CHUNKS_A_CALL], "document")

    return {clock: took / len(texts) for clock, took in _timed(embed_all).items()}


def _timed(work: Callable[[], object]) -> dict[str, float]:
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    work()
    return {
        "cpu_ms": 1000 * (time.process_time() - cpu_start),
        "wall_ms": 1000 * (time.perf_counter() - wall_start),
    }


def _draw_cases(run: Conversation, max_lines: int) -> list[_Case]:
    """Draw lines of tool output from the first half of the run, and make two queries for each.

    No query keeps its line's punctuation or the order of its words.
    """
    generator = random.Random(run.content_hash)
    lines = _old_output_lines(run.messages)
    generator.shuffle(lines)
    everything = "\n".join(_all_texts(run.messages))
    usable = (
        line
        for line in lines
        if len(_WORD.findall(line)) >= _FEWEST_WORDS and everything.count(line) <= 1
    )
    cases = []
    for line in islice(usable, max_lines):
        words = _WORD.findall(line)
        generator.shuffle(words)
        half = words[: max(_FEWEST_WORDS, len(words) // 2)]
        cases.append(_Case(valid_unicode(line), "all_words", " ".join(words)))
        cases.append(_Case(valid_unicode(line), "half_the_words", " ".join(half)))
    return cases


def _old_output_lines(history: Sequence[Message]) -> list[str]:
    """Return the distinct lines of tool output in the first half of a history, sorted."""
    lines: set[str] = set()
    for at in range(len(history) // 2):
        if origin_of(history, at) == "observation":
            output = text_of(history[at]).split("\n")
            lines.update(line.strip() for line in output if len(line) <= _LONGEST_LINE)
    return sorted(lines)


def _all_texts(history: Sequence[Message]) -> Iterator[str]:
    for message in history:
        yield text_of(message)
        for call in calls_of(message):
            yield call.arguments
