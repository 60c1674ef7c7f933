"""One call to the model: what to send, and what to do if the model's server finds it too long."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from remory.autocompact.compactor import Compactor
from remory.autocompact.model_server import UpstreamModel, stated_limit
from remory.autocompact.sizes import Count, Size, estimate, fixed_tokens
from remory.autocompact.versions import History
from remory.client.client import Client
from remory.client.handles import AsyncJob, Job
from remory.context.vllm import escape_reserved
from remory.errors import InvalidInputError, JobFailedError, QueueFullError, RemoryError, UnavailableError
from remory.history.checks import check_messages, check_tools
from remory.history.messages import Message, Tool
from remory.jobs import control
from remory.jobs.log import JobLog, JobState
from remory.store.records import now
from remory.store.session import Session

_PAUSE_AFTER_FAILURE = timedelta(seconds=60)
# The server's tokenizer and template may make more of a context than the actor's do.
_BUDGET_SHARES = (1, 1 / 2, 1 / 4)


@dataclass(frozen=True, kw_only=True)
class Call:
    client: Client
    session: str
    messages: Any
    tools: Any
    reply_tokens: int
    model: UpstreamModel


@dataclass(frozen=True)
class Prompt:
    messages: list[Message] | None = None
    """None to send the agent's own."""
    version: int | None = None
    num_soft_tokens: int = 0


class ModelCall:
    """Send `await first()`. While the server answers that it is too long, send `await shorter(its error)`."""

    def __init__(self, policy: Compactor, call: Call) -> None:
        self._policy, self._call = policy, call
        self._hints = policy.hints(call.client, call.session, call.model.names)
        self._context_tokens = call.model.context_tokens or self._hints.context_tokens
        self._given = self._history = History.of([])
        self._tools: list[Tool] = []
        self._prompt, self._size, self._fixed_tokens = Prompt(), Size(0, 0), 0
        self._remedies = self._remedies_in_order()
        self._deadline: float | None = None
        self._outage: UnavailableError | None = None

    async def first(self) -> Prompt:
        """Never raises for a fault of compaction's, since the prompt may well fit."""
        policy, client, session = self._policy, self._call.client, self._call.session
        try:
            await policy.compute(self._read)
        except InvalidInputError as error:
            policy.report("unreadable", session, error)
            return self._prompt
        found = await policy.look_up_briefly(client, session, self._given)
        await policy.compute(partial(self._use, found or policy.versions.recall(client, session, self._given)))
        if not self._may_fit:
            with suppress(UnavailableError):
                await self._make_room()
                return self._prompt
        if found and self._size.most > self._threshold_and_budget[0]:
            policy.submit_in_background(client, session, partial(self._begin, found, self._threshold_and_budget[1]))
        return self._prompt

    async def shorter(self, complaint: str) -> Prompt | None:
        """None if no compaction can help. Raises `UnavailableError` if one might, but is not to be had in time."""
        self._policy.note("overflow")
        if stated := stated_limit(complaint):
            self._hints.context_tokens = stated
            self._context_tokens = min(stated, self._context_tokens or stated)
        elif not self._context_tokens:
            self._context_tokens = sum(self._size) // 2 + self._call.reply_tokens
        is_the_replys_fault = self._size.most < self._context_tokens <= self._call.reply_tokens
        return self._prompt if self._given.messages and not is_the_replys_fault and await self._make_room() else None

    def was_counted(self, prompt_tokens: int) -> None:
        """By the server. A count far below the text's length is of a truncated prompt, or of its uncached part."""
        if prompt_tokens >= self._size.least // 2:
            self._hints.count = Count(self._history.span, self._prompt.version, prompt_tokens)

    @property
    def _may_fit(self) -> bool:
        """Some servers cut the reply short instead of refusing, so whether it fits too is left to them."""
        return not self._context_tokens or self._size.least < self._context_tokens

    @property
    def _threshold_and_budget(self) -> tuple[int, int]:
        limits = self._policy.limits
        return limits.threshold_and_budget(
            limits.room(self._context_tokens, self._call.reply_tokens), self._fixed_tokens
        )

    def _read(self) -> None:
        self._tools, self._given = check_tools(self._call.tools), History.of(check_messages(self._call.messages))
        self._fixed_tokens = fixed_tokens(self._given.messages, self._tools)

    def _use(self, history: History) -> None:
        """Sets the prompt, and its size from the latest count that still holds."""
        self._history, counts = history, [self._hints.count]
        self._prompt, texts = Prompt(), history.messages
        if memory := history.memory:
            context, model = memory._context_of(history.messages), self._call.model
            texts, manifest, num_rows = context.messages, memory._manifest, len(memory.soft_tokens)
            if model.takes_embeddings and (model.is_actor or any(map(memory._is_for, model.names))):
                self._prompt = Prompt(context._for_vllm(self._tools, num_rows > 0), memory.version, num_rows)
            else:
                self._prompt = Prompt(escape_reserved(texts) if model.takes_embeddings else texts, memory.version)
                if model.takes_embeddings and num_rows:
                    self._policy.note("other_model")
            unsent_rows = num_rows - self._prompt.num_soft_tokens
            counts.append(Count(manifest.history, memory.version, manifest.context_tokens - unsent_rows))
        elif history.fitted:
            counts.append(Count(history.fitted.history, None, history.fitted.history_tokens))
        holding = (c for c in counts if c and c.version == self._prompt.version and history.begins_with(c.history))
        if count := next(holding, None):
            self._size = estimate(history.messages[count.history.count :]).plus(count.tokens)
        else:
            self._size = estimate(texts, self._tools).plus(self._prompt.num_soft_tokens)

    def _begin(self, history: History, budget: int) -> None:
        """One job at a time: a job for each call would overtake the one before, and none might finish."""
        if latest := self._latest_job():
            state = latest[1]
            if state.status == "failed" and now() - state.at < _PAUSE_AFTER_FAILURE:
                raise JobFailedError(f"job {latest[0].id} failed with {state.error_type}")
            if not state.has_ended or (state.version or 0) > history.newest_version:
                return
        self._compact(history, budget)

    async def _make_room(self) -> bool:
        """Whether there is a new prompt that may fit."""
        if self._outage:
            raise self._outage
        if self._deadline is None:
            self._deadline = time.monotonic() + self._policy.limits.wait_s
            self._policy.note("waited")
        try:
            return await asyncio.wait_for(self._try_remedies(), self._deadline - time.monotonic())
        except (RemoryError, TimeoutError) as error:
            self._policy.report("compaction_failed", self._call.session, error)
            if isinstance(error, InvalidInputError):
                self._remedies = iter(())
                return False
            cause = f"is not ready after {self._policy.limits.wait_s:g} s"
            cause = cause if isinstance(error, TimeoutError) else f"failed: {error}"
            message = f"the prompt is too long for the model, and its compaction {cause}"
            self._outage = error if isinstance(error, QueueFullError) else UnavailableError(message)
            raise self._outage from None

    async def _try_remedies(self) -> bool:
        policy, refused = self._policy, self._prompt.version
        for remedy in self._remedies:
            await remedy()
            found = await policy.look_up(self._call.client, self._call.session, self._given)
            if found.memory and found.memory.version != refused:
                await policy.compute(partial(self._use, found))
                if self._may_fit:
                    return True
        return False

    def _remedies_in_order(self) -> Iterator[Callable[[], Awaitable[object]]]:
        """A version that has come meanwhile, then a job that is under way, then jobs for this very history."""
        yield partial(asyncio.sleep, 0)
        yield self._await_job_under_way
        for share in _BUDGET_SHARES:
            yield partial(self._await_own_job, share)

    async def _await_job_under_way(self) -> None:
        if job := await self._policy.submit(self._job_under_way):
            with suppress(InvalidInputError, JobFailedError):
                await AsyncJob(job).result()

    async def _await_own_job(self, share: float) -> None:
        budget = self._threshold_and_budget[1]
        budget -= int(max(0, budget - self._fixed_tokens) * (1 - share))
        await AsyncJob(await self._policy.submit(partial(self._compact, self._history, budget))).result()

    def _job_under_way(self) -> Job | None:
        client, latest = self._call.client, self._latest_job()
        if not latest or latest[1].has_ended or not self._history.begins_with(latest[0].request().history):
            return None
        # Its submitter may have died before queueing it.
        control.publish(client._queue, *latest)
        return Job(latest[0], client._queue, client._listener)

    def _latest_job(self) -> tuple[JobLog, JobState] | None:
        client = self._call.client
        stored = Session.find(client._bucket, client._settings.tenant, self._call.session)
        job = JobLog.latest(stored) if stored else None
        return (job, state) if job and (state := job.find_state()) else None

    def _compact(self, history: History, budget: int) -> Job:
        job = self._call.client.compact(self._call.session, history.messages, tools=self._tools, budget=max(1, budget))
        self._policy.note("submitted")
        return job
