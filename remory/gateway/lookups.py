"""Answering the model's calls of the archive tools, unseen by the agent."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial

from fastapi import HTTPException

from remory.autocompact.call import ModelCall
from remory.autocompact.compactor import Compactor
from remory.errors import RemoryError
from remory.gateway.answers import Answer
from remory.gateway.protocols.base import Protocol
from remory.history.estimate import estimate_tokens
from remory.history.formats.fields import Record
from remory.history.messages import Call
from remory.search.tools import DESCRIPTIONS, SMALLEST_BUDGET, archive_tools
from remory.tenant import Tenant

_LARGEST_BUDGET = 2000
_MOST_CALLS_A_ROUND = 4
_CALL_TOKENS = 100
"""Allowed for the model's own call, beside its result."""
_NO_ROOM = "There is no room for another lookup. Go on with what you have."
_UNAVAILABLE = "The raw history cannot be reached now. Go on with what you have."


def with_archive_tools(protocol: Protocol, fields: Record) -> Record:
    ours = [protocol.definition(tool) for tool in archive_tools()]
    return fields | {"tools": [*(fields.get("tools") or ()), *ours]}


class Lookups:
    """Asks the upstream again, with the results, for as long as the model only looks things up."""

    def __init__(
        self,
        *,
        protocol: Protocol,
        fields: Record,
        ask: Callable[[Record], Awaitable[Answer]],
        compactor: Compactor,
        tenant: Tenant,
        call: ModelCall,
        most_rounds: int,
    ) -> None:
        """`fields` is the request that was sent, without the archive tools."""
        self._protocol = protocol
        self._fields = fields
        self._ask = ask
        self._compactor = compactor
        self._tenant = tenant
        self._call = call
        self._rounds_left = most_rounds
        self._rounds = protocol.rounds(DESCRIPTIONS.keys())
        self._spent_tokens = 0

    async def hidden_from(self, first: Answer) -> Answer:
        """Return what the agent is to get, given the upstream's first answer."""
        if first.events is not None:
            return replace(first, events=self._events(first))
        answer: Answer | None = first
        while answer is not None:
            self._rounds.take_whole(answer.whole)
            answer = await self._next_round()
        return replace(first, whole=self._rounds.whole())

    async def _events(self, first: Answer) -> AsyncIterator[Record]:
        answer: Answer | None = first
        while answer is not None:
            if answer.events is None:
                raise HTTPException(502, "the upstream did not stream its reply")
            async for event in answer.events:
                for shown in self._rounds.take(event):
                    yield shown
            answer = await self._next_round()
        for shown in self._rounds.ending():
            yield shown

    async def _next_round(self) -> Answer | None:
        calls = self._rounds.lookups()
        if not calls or not self._rounds_left:
            return None
        self._rounds_left -= 1
        answered = []
        for number, call in enumerate(calls):
            result = await self._answer(call) if number < _MOST_CALLS_A_ROUND else _NO_ROOM
            answered.append((call, result))
        if any(result == _NO_ROOM for _, result in answered[:_MOST_CALLS_A_ROUND]):
            self._rounds_left = 0

        self._call.count_lookup_round(self._spent_tokens)
        name = self._protocol.history_field
        history = [*self._fields[name], *self._rounds.next_round(answered)]
        self._fields = self._fields | {name: history}
        # The last round has only the agent's tools, so that the model has to go on.
        if self._rounds_left:
            return await self._ask(with_archive_tools(self._protocol, self._fields))
        return await self._ask(self._fields)

    async def _answer(self, call: Call) -> str:
        spare = self._call.spare_tokens - self._spent_tokens - _CALL_TOKENS
        if spare < SMALLEST_BUDGET:
            return _NO_ROOM
        # Half, since a search is often followed by a read.
        budget = max(SMALLEST_BUDGET, min(_LARGEST_BUDGET, spare // 2))
        history = self._call.history
        assert history.memory is not None
        messages, name = history.as_archive()
        session = history.memory.session
        run = partial(self._tenant.call_tool_on, session, messages, name, call._asdict(), budget)
        try:
            result = await self._compactor.submit(run)
        except RemoryError as error:
            self._compactor.report("lookup_failed", self._call.session, error)
            return _UNAVAILABLE
        self._compactor.count_event("recalled")
        self._spent_tokens += estimate_tokens(result) + _CALL_TOKENS
        return result
