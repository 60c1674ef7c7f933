"""Reading each prefix once."""

from collections.abc import Sequence

from remory.model.actor import Actor
from remory.model.cache import DeviceCache, read_prefix
from remory.model.state import ActorState
from remory.training.examples import Example


class PrefixCache:
    def __init__(self, actor: Actor, max_bytes: int = 2**31) -> None:
        self._actor, self._cache = actor, DeviceCache(max_bytes)

    def state_of(self, example: Example, ids: Sequence[int] | None = None) -> ActorState:
        """The actor after the prefix, or after the shortened one in `ids`. Fork it before reading on."""
        return read_prefix(self._actor, self._cache, ids or example.prefix_ids, shared_length=example.shared_length)
