"""A call in shadow mode: it goes out as it came, and is compacted only to measure the saving."""

import asyncio

from remory.autocompact.call import ModelCall, ModelRequest, Prompt
from remory.autocompact.compactor import Compactor


class ShadowCall(ModelCall):
    _is_shadow = True

    def __init__(self, compactor: Compactor, request: ModelRequest) -> None:
        super().__init__(compactor, request)
        self._planning: asyncio.Task[Prompt] | None = None
        self._uncompacted_count: int | None = None

    async def first(self) -> Prompt:
        self._planning = asyncio.create_task(super().first())
        return Prompt()

    async def shorter(self, complaint: str) -> Prompt | None:
        return None

    def was_counted(self, prompt_tokens: int) -> None:
        self._uncompacted_count = prompt_tokens

    async def record(self) -> None:
        assert self._planning is not None
        await self._planning
        if self.history.memory is not None:
            # The server has not counted the context, so there is nothing to learn of its size.
            self._counted_tokens = self._uncompacted_count
        elif self._uncompacted_count:
            super().was_counted(self._uncompacted_count)
        await super().record()

    def _with_and_without_memory(self) -> tuple[int, int]:
        """Scale our two lengths to the server's count, whose tokenizer may be another."""
        compacted = self._size.likely
        whole = max(1, compacted + self._folded_tokens)
        counted = self._counted_tokens or whole
        return round(counted * compacted / whole), counted

    @property
    def _may_fit(self) -> bool:
        """Nothing waits for a compaction."""
        return True
