"""A request's body on its way to the upstream."""

from collections.abc import AsyncIterator, Callable

_SLICE_BYTES = 1 << 20


class Body:
    """Bytes that can be sent once, and are let go of as they are.

    httpx keeps a request for as long as its reply, which may stream for minutes, and then in a
    reference cycle. It also copies whatever it is given at once, so it is given slices.
    """

    def __init__(self, *parts: bytes, when_sent: Callable[[], object] = lambda: None) -> None:
        self.num_bytes = sum(map(len, parts))
        self._parts = list(parts)
        self._when_sent = when_sent

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._parts:
            for start in range(0, len(self._parts[0]), _SLICE_BYTES):
                yield self._parts[0][start : start + _SLICE_BYTES]
            del self._parts[0]
        self.close()

    def close(self) -> None:
        """Let go of whatever is not sent yet."""
        self._parts.clear()
        self._when_sent()
