"""Whether a line of old tool output comes back word for word, and how long searching and indexing take."""

import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from remory.evaluation.embeddings import CachedEmbedder
from remory.evaluation.intervals import Tally, share_of
from remory.history.messages import Message, calls_of, text_of, valid_unicode
from remory.history.turns import origin_of
from remory.search.archive import Archive
from remory.search.ranking import DEFAULT_METHOD
from remory.search.stored import further_segments
from remory.settings import DEFAULT_QUANTILE
from remory.training.conversations import Conversation

_BUDGET = 2000
_LINES_A_RUN = 20
_TIMED_LINES = 100
_FEWEST_WORDS = 4
_LONGEST_LINE = 1500
"""A longer one may not fit the budget at all."""
_FRACTIONS = (8, 4, 2, 1)
_TIMED_CHUNKS, _CHUNKS_A_CALL = 64, 4


def recall_lines(runs: Sequence[Conversation], embedder: CachedEmbedder | None) -> dict[str, Any]:
    """By method and kind of query. A line counts only if one hit holds all of it."""
    tallies: defaultdict[tuple[str, str], list[Tally]] = defaultdict(list)
    for run in runs:
        if not (cases := list(_cases(run, _LINES_A_RUN))):
            continue
        archive, index = Archive(run.messages), embedder.index(run.messages) if embedder else None
        for line, kind, query in cases:
            meanings = {"bm25": None} | ({DEFAULT_METHOD: embedder.meaning(index, query)} if embedder else {})
            for name, meaning in meanings.items():
                hits = archive.search(query, _BUDGET, DEFAULT_METHOD, meaning)
                tallies[name, kind].append(Tally(run.task, any(line in hit.text for hit in hits), 1))
    results: dict[str, Any] = {}
    for (name, kind), each in tallies.items():
        results.setdefault(name, {})[kind] = share_of(each)
    return {"runs": len(runs), "budget": _BUDGET, "methods": results}


def time_longest(runs: Sequence[Conversation], embedder: CachedEmbedder) -> dict[str, Any]:
    """In this process, so without the requests to S3 and Redis. Each is timed by the CPU and by the clock."""
    run = max(runs, key=lambda each: sum(len(text_of(message)) for message in each.messages))
    archive, index = Archive(run.messages), embedder.index(run.messages)

    def search(query: str) -> None:
        archive.search(query, _BUDGET, DEFAULT_METHOD, embedder.meaning(index, query))

    def build(messages: Sequence[Message]) -> int:
        segments = list(further_segments(messages, [], embedder.documents, DEFAULT_QUANTILE))
        return sum(len(segment.places) for segment in segments if segment.to_bytes())

    search("the first search loads the index")
    queries = [query for _, _, query in _cases(run, _TIMED_LINES)] or ["error"]
    searches = [_timed(partial(search, query)) for query in queries]
    growth = []
    for messages in (run.messages[: max(1, len(run.messages) // fraction)] for fraction in _FRACTIONS):
        # The first pass fills the cache, so the second times all but the embedder.
        num_chunks = build(messages)
        growth.append({"messages": len(messages), "chunks": num_chunks, **_timed(partial(build, messages))})
    texts = random.Random(0).choices([each.readable for each in archive.chunks.values()] or [""], k=_TIMED_CHUNKS)
    calls = [texts[at : at + _CHUNKS_A_CALL] for at in range(0, len(texts), _CHUNKS_A_CALL)]
    embedding = _timed(lambda: [embedder.embed(each, "document") for each in calls])
    return {
        "messages": len(run.messages),
        "queries": len(queries),
        "search": {
            f"p{rank}": {clock: float(np.percentile([each[clock] for each in searches], rank)) for clock in embedding}
            for rank in (50, 95)
        },
        "indexing_without_embedder": growth,
        "embedding_a_chunk": {clock: took / len(texts) for clock, took in embedding.items()},
    }


def _timed(work: Callable[[], object]) -> dict[str, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    return {"cpu_ms": 1000 * (time.process_time() - cpu), "wall_ms": 1000 * (time.perf_counter() - wall)}


def _cases(run: Conversation, most: int) -> Iterator[tuple[str, str, str]]:
    """Lines from the first half of the run. No query keeps their punctuation or the order of their words."""
    history, chance = run.messages, random.Random(run.content_hash)
    everything = "\n".join(text for each in history for text in (text_of(each), *(call[2] for call in calls_of(each))))
    old = (text_of(history[at]) for at in range(len(history) // 2) if origin_of(history, at) == "observation")
    lines = sorted({line.strip() for text in old for line in text.split("\n") if len(line) <= _LONGEST_LINE})
    chance.shuffle(lines)
    for line in lines:
        words = re.findall(r"\w+", line)
        if len(words) < _FEWEST_WORDS or everything.count(line) > 1:
            continue
        if (most := most - 1) < 0:
            return
        chance.shuffle(words)
        yield valid_unicode(line), "all_words", " ".join(words)
        yield valid_unicode(line), "half_the_words", " ".join(words[: max(_FEWEST_WORDS, len(words) // 2)])
