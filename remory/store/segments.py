"""Storing a raw history as a chain of segments, and mending those that are damaged."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

from remory.caching import SharedCache
from remory.errors import CorruptDataError, NewerFormatError
from remory.history.chain import hash_chain
from remory.history.messages import Message
from remory.store.bucket import Bucket
from remory.store.keys import GenerationKeys
from remory.store.records import Segment, Span

# Only the last, unfinished segment is uploaded again as a history grows.
SEGMENT_BYTES = 32 * 1024

_SOUND_STARTS: SharedCache[int] = SharedCache(20_000)
"""Where each stored segment that was found sound starts, by its key and ETag."""


def write_segments(
    bucket: Bucket, keys: GenerationKeys, messages: Sequence[Message], chain: list[str]
) -> None:
    """Upload the segments that are missing or damaged. One listing shows which those may be."""
    starts = _segment_starts(messages)
    if messages and not any(0 < start < len(messages) for start in starts):
        # A lone segment is nearly always new, and trying costs no more than asking.
        whole = Segment(after=Span(count=0, chain=chain[0]), messages=list(messages))
        if bucket.create(keys.history_segment(chain[-1]), whole.to_bytes()):
            return
    etags = bucket.etags(keys.history)
    needed: list[tuple[Callable[[str, bytes], object], str, bytes]] = []
    stop = len(messages)
    while stop:
        key = keys.history_segment(chain[stop])
        known_start = _SOUND_STARTS.get((key, etags.get(key)))
        if known_start is not None:
            stop = known_start
            continue
        start = starts[bisect_left(starts, stop) - 1]
        before = Span(count=start, chain=chain[start])
        data = Segment(after=before, messages=list(messages[start:stop])).to_bytes()
        if key not in etags:
            needed.append((bucket.create, key, data))
            stop = start
            continue
        # An ETag is the content's MD5, except under some kinds of encryption.
        is_ours = hashlib.md5(data, usedforsecurity=False).hexdigest() == etags[key]
        sound_start = start if is_ours else _start_if_sound(bucket, key, chain, stop)
        if sound_start is None:
            needed.append((bucket.mend, key, data))
        else:
            # An earlier submission may have cut the history elsewhere, and readers follow its cuts.
            start = sound_start
            _SOUND_STARTS.put((key, etags[key]), start)
        stop = start
    # The oldest goes first, since earlier releases take one stored segment as proof of all before.
    for write, key, data in reversed(needed):
        write(key, data)


def read_segments(bucket: Bucket, keys: GenerationKeys, span: Span) -> list[Message]:
    newest_first = []
    while span.count:
        segment = _read_segment(bucket, keys.history_segment(span.chain), span.chain)
        newest_first.append(segment.messages)
        span = segment.after
    return [message for messages in reversed(newest_first) for message in messages]


def _read_segment(bucket: Bucket, key: str, chain: str) -> Segment:
    data = bucket.get(key)
    if data is None:
        raise CorruptDataError(f"{key} is missing")
    segment = Segment.from_bytes(data, key)
    if not segment.messages or hash_chain(segment.messages, segment.after.chain)[-1] != chain:
        raise CorruptDataError(f"{key} is damaged: it fails its hash chain")
    return segment


def _start_if_sound(bucket: Bucket, key: str, chain: list[str], stop: int) -> int | None:
    with suppress(CorruptDataError):
        try:
            return stop - len(_read_segment(bucket, key, chain[stop]).messages)
        except NewerFormatError:
            # What a later release wrote is left as it is, with all before it.
            return 0
    return None


def _segment_starts(messages: Sequence[Message]) -> list[int]:
    """Cut a history into segments from its start, so that it keeps them as it grows."""
    starts = [0]
    num_bytes = 0
    for stop, message in enumerate(messages, 1):
        num_bytes += len(json.dumps(message))
        if num_bytes >= SEGMENT_BYTES:
            starts.append(stop)
            num_bytes = 0
    return starts
