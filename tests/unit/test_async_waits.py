import asyncio
from contextlib import contextmanager

import pytest

from remory.client.aio import AsyncJob
from remory.client.handles import Handle


class Unending(Handle):
    status = cancel = None

    def _poll(self):
        return None


class Bell:
    """Stands in for the listener, so that the test chooses when the waiter is woken."""

    is_connected = True

    @contextmanager
    def watching(self, channel, wake):
        self.ring = wake
        yield


@pytest.mark.parametrize("turns_of_the_loop", range(6))
def test_a_wait_that_is_cancelled_just_as_it_is_woken_ends(turns_of_the_loop):
    bell = Bell()

    async def wake_and_cancel():
        waiting = asyncio.create_task(AsyncJob(Unending("job", "channel", None, bell)).result(timeout=2))
        await asyncio.sleep(0.05)
        bell.ring(None)
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        waiting.cancel()
        await waiting

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(wake_and_cancel())
