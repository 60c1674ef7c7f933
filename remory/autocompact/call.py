"""One call to the model: what to send, and what to do if the model's server finds it too long."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from remory.autocompact.compactor import Compactor
from remory.autocompact.hints import Hints
from remory.autocompact.history import History
from remory.autocompact.model_server import UpstreamModel, stated_limit
from remory.autocompact.rows import PLACEHOLDER
from remory.autocompact.sizes import Count, Size, believed_fixed, estimate, fixed_tokens
from remory.client.aio import AsyncJob
from remory.client.handles import Job
from remory.context.vllm import escape_reserved
from remory.errors import (
    BudgetError,
    InvalidInputError,
    JobFailedError,
    QueueFullError,
    RemoryError,
    UnavailableError,
)
from remory.history.checks import check_tools
from remory.history.messages import Message, Tool, map_strings
from remory.jobs import control
from remory.jobs.log import JobLog, JobState
from remory.savings.calls import ObservedCall
from remory.store.records import now
from remory.store.version import StoredVersion
from remory.tenant import Tenant

_PAUSE_AFTER_FAILURE = timedelta(seconds=60)
# The server's tokenizer and template may make more of a context than the actor's do, so a refused
# context is followed by smaller ones.
_BUDGET_SHARES = (1, 1 / 2, 1 / 4)
_LEAST_GROWTH_SHARE = 1 / 2
"""Of the gap between the budget and the threshold."""
_LEAST_ROOM_ON_REQUEST = 1024
_LARGEST_DRIFT_SHARE = 1 / 10
"""Of the budget. A system prompt whose length changed by more is stored anew."""


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """What the agent wants to send. Its messages and tools are not checked yet."""

    tenant: Tenant
    session: str
    """If it is empty, the session is found by the history."""
    messages: Any
    tools: Any
    reply_tokens: int
    model: UpstreamModel
    archive_tools_tokens: int = 0
    """Of the `tools`, what is ours and is sent only with a memory."""


@dataclass(frozen=True)
class Prompt:
    """What is sent in the end."""

    messages: list[Message] | None = None
    """None to send the agent's own. Any soft tokens in them are `rows.PLACEHOLDER`."""
    version: int | None = None
    num_soft_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class _SinceVersion:
    """A prompt as a worker's count of its beginning, and an estimate of what was added to that."""

    budget: int
    counted_tokens: int
    added: Size


class ModelCall:
    """Send `await first()`. While the server finds it too long, send `await shorter(its error)`.

    Once the model has answered, `await record()`.
    """

    _is_shadow = False

    def __init__(self, compactor: Compactor, request: ModelRequest) -> None:
        self._compactor = compactor
        self._request = request
        self._tenant = request.tenant
        self.session = request.session

        # `_begin` sets these.
        self._hints = Hints()
        self._context_tokens = request.model.context_tokens
        self._given = History.of([])
        self._tools: list[Tool] = []
        self._fixed_size = Size(0, 0)

        # `_use` sets these.
        self.history = self._given
        self._drift = 0
        """How much longer the agent's system prompt is than the stored one."""
        self._prompt = Prompt()
        self._size = Size(0, 0)
        self._least_compactable = 0
        self._since_version: _SinceVersion | None = None

        # `_make_room` keeps these from one refusal to the next.
        self._num_remedies_tried = 0
        self._deadline: float | None = None
        self._outage: UnavailableError | None = None

        # These are for `record`.
        self._counted_tokens: int | None = None
        self._lookups_added: list[int] = []

    async def first(self) -> Prompt:
        """Return the prompt to try first, and begin a compaction if one is due.

        A fault of compaction's is never raised here, since the prompt may well fit.
        """
        compactor = self._compactor
        try:
            found = await self._begin()
        except InvalidInputError as error:
            compactor.report("unreadable", self.session, error)
            return self._prompt

        if not self._may_fit:
            with suppress(UnavailableError):
                await self._make_room()
                return self._prompt

        if found and self._is_compaction_due():
            begin = partial(self._compact_unless_busy, found)
            compactor.submit_in_background(self._tenant, self.session, begin)
        return self._prompt

    async def compact_now(self) -> None:
        """Instead of `first`: compact to about half of the prompt, or less, and wait for that."""
        await self._begin()
        _, budget = self._threshold_and_budget()
        fixed = self._hints.fixed_tokens(self._fixed_size)
        wanted = max(_LEAST_ROOM_ON_REQUEST, (self._size.likely - fixed) / 2)
        share = min(1, wanted / max(1, budget - fixed))
        wait_s = self._compactor.limits.wait_s
        try:
            async with asyncio.timeout(wait_s):
                await self._await_own_job(share)
        except TimeoutError:
            raise UnavailableError(f"the compaction is not ready after {wait_s:g} s") from None
        found = await self._compactor.look_up(self._tenant, self.session, self._given)
        await self._compactor.compute(partial(self._use, found))

    async def shorter(self, complaint: str) -> Prompt | None:
        """Return a shorter prompt after the server's refusal, or None if no compaction can help.

        Raises `UnavailableError` if one might help, but is not to be had in time.
        """
        self._compactor.count_event("overflow")
        reply_tokens = self._request.reply_tokens
        stated = stated_limit(complaint)
        if stated:
            self._hints.context_tokens = stated
            self._context_tokens = min(stated, self._context_tokens or stated)
        elif not self._context_tokens:
            self._context_tokens = self._size.likely + reply_tokens

        is_the_replys_fault = self._size.most < self._context_tokens <= reply_tokens
        if not self._given.messages or is_the_replys_fault:
            return None
        has_room = await self._make_room()
        return self._prompt if has_room else None

    async def encoded_rows(self) -> bytes | None:
        """Return what the prompt's placeholder stands for, or None if S3 does not give it."""
        assert self.history.memory is not None
        return await self._compactor.encoded_rows(self.history.memory)

    async def with_rows_in_place(self, prompt: Prompt) -> Prompt:
        """Return a prompt without the placeholder, for a caller that cannot send it in parts."""
        if not prompt.num_soft_tokens:
            return prompt
        rows = await self.encoded_rows()
        if rows is None:
            return await self.without_soft_tokens()
        messages = map_strings(
            prompt.messages, lambda text: rows.decode() if text == PLACEHOLDER else text
        )
        return replace(prompt, messages=messages)

    async def without_soft_tokens(self) -> Prompt:
        """Return the prompt as text, since its soft tokens were refused or cannot be read."""
        model = replace(self._request.model, takes_embeddings=False)
        self._request = replace(self._request, model=model)
        await self._compactor.compute(partial(self._use, self.history))
        return self._prompt

    def was_counted(self, prompt_tokens: int) -> None:
        """Remember the server's own count of the prompt, for the session's next call."""
        # A count far below the text's length is of a truncated prompt, or of its uncached part.
        if prompt_tokens < self._size.least // 2:
            return
        self._counted_tokens = prompt_tokens
        hints = self._hints
        version = self._prompt.version
        since = self._since_version
        # A version's first prompt has the least text whose length is only estimated.
        is_first_of_version = hints.count is None or hints.count.version != version
        as_stored = prompt_tokens - self._drift
        if since and is_first_of_version:
            hints.note_context(as_stored, since.counted_tokens, since.added)
        hints.note_prompt(prompt_tokens, self._fixed_size, self._least_compactable)
        hints.count = Count(self.history.span, version, as_stored)

    def count_lookup_round(self, added_tokens: int) -> None:
        """Note that the prompt is sent once more, with the archive's answers added to it."""
        self._lookups_added.append(added_tokens)

    async def record(self) -> None:
        """Add the call to the session's savings. This neither waits nor fails."""
        if not self.session or not self._given.messages:
            return
        tokens, uncompacted_tokens = self._with_and_without_memory()
        call = ObservedCall(
            tokens=tokens,
            uncompacted_tokens=uncompacted_tokens,
            lookup_tokens=sum(tokens + added for added in self._lookups_added),
            version=self._prompt.version,
            has_waited=self._deadline is not None,
            is_estimated=self._counted_tokens is None,
            is_shadow=self._is_shadow,
        )
        self._compactor.recorder.add(self._tenant, self.session, call, self.history)

    def _with_and_without_memory(self) -> tuple[int, int]:
        """Return the prompt's two lengths. Their difference is by a worker's count."""
        tokens = self._counted_tokens or self._size.likely
        return tokens, tokens + self._folded_tokens

    @property
    def _folded_tokens(self) -> int:
        if self.history.memory is None:
            return 0
        manifest = self.history.memory.manifest
        unsent_rows = manifest.soft_tokens.count - self._prompt.num_soft_tokens
        folded = manifest.history_tokens - manifest.context_tokens + unsent_rows
        return folded - self._request.archive_tools_tokens

    @property
    def spare_tokens(self) -> int:
        """What may be added to the prompt, and still leave the reply its room."""
        count = self._hints.count
        is_counted = count is not None and count.history == self.history.span
        tokens = count.tokens + self._drift if count and is_counted else self._size.most
        left = self._compactor.limits.room(self._context_tokens, 0) - tokens
        reply_tokens = self._request.reply_tokens
        # A server that took this prompt with less left does not hold the whole reply's room back.
        is_held_back = 0 < reply_tokens <= left
        return left - (reply_tokens if is_held_back else left // 4)

    @property
    def _may_fit(self) -> bool:
        # Some servers cut the reply short instead of refusing, so its room is left to them.
        return not self._context_tokens or self._size.least < self._context_tokens

    def _is_compaction_due(self) -> bool:
        threshold, budget = self._threshold_and_budget()
        if self._size.most <= threshold:
            return False
        since = self._since_version
        if since is None or since.budget > self._workers_budget(1):
            return True
        # A new context would fill the same budget again, so it would shed only what was added.
        return since.added.most + self._drift >= (threshold - budget) * _LEAST_GROWTH_SHARE

    def _workers_budget(self, share: float) -> int:
        """Return the budget in the actor's tokens, with `share` of the part that can shrink."""
        _, budget = self._threshold_and_budget()
        limits = self._compactor.limits
        room = limits.room(self._context_tokens, self._request.reply_tokens)
        fixed = believed_fixed(self._hints.fixed_tokens(self._fixed_size), room)
        return self._hints.workers_budget(budget, fixed, share)

    def _threshold_and_budget(self) -> tuple[int, int]:
        limits = self._compactor.limits
        room = limits.room(self._context_tokens, self._request.reply_tokens)
        return limits.threshold_and_budget(room, self._hints.fixed_tokens(self._fixed_size))

    async def _begin(self) -> History | None:
        """Set the prompt from what is stored. Return what S3 found, or None if it failed."""
        compactor = self._compactor
        await compactor.compute(self._read_request)
        if not self.session:
            self.session = await compactor.find_session(self._tenant, self._given)
        self._hints = compactor.hints(self._tenant, self.session, self._request.model.names)
        self._hints.note_fixed(self._fixed_size)
        self._context_tokens = self._context_tokens or self._hints.context_tokens

        found = await compactor.look_up_briefly(self._tenant, self.session, self._given)
        history = found or compactor.versions.last_used(self._tenant, self.session, self._given)
        await compactor.compute(partial(self._use, history))
        return found

    def _read_request(self) -> None:
        tools = check_tools(self._request.tools)
        given = self._compactor.histories.read(
            self._tenant.name, self.session, self._request.messages
        )
        self._tools = tools
        self._given = given
        self._fixed_size = fixed_tokens(given.messages, tools)

    def _use(self, history: History) -> None:
        """Set the prompt for this history, and its size from the latest count that still holds."""
        self.history = history
        self._drift = 0
        if history.own_system is not None:
            own = fixed_tokens(history.own_system, ())
            self._drift = own.likely - fixed_tokens(history.messages, ()).likely

        memory = history.memory
        if memory is None:
            texts = history.with_own_system(history.messages)
            self._prompt = Prompt()
            manifest = history.fitted
        else:
            texts = history.context()
            self._prompt = self._prompt_with(memory, texts)
            manifest = memory.manifest
        estimated = estimate(texts, self._tools).plus(self._prompt.num_soft_tokens)
        self._least_compactable = estimated.least - self._fixed_size.least
        self._size = estimated

        self._since_version = None
        if manifest and history.begins_with(manifest.history):
            unsent_rows = manifest.soft_tokens.count - self._prompt.num_soft_tokens
            tokens = manifest.context_tokens - unsent_rows
            added = estimate(history.messages[manifest.history.count :])
            self._since_version = _SinceVersion(
                budget=manifest.budget, counted_tokens=tokens, added=added
            )
            self._size = added.plus(tokens + self._drift)
            if not self._request.model.is_named(manifest.model.actor):
                # Another tokenizer may need far fewer tokens, so that count is no lower bound.
                least = min(estimated.least, self._size.least)
                self._size = Size(least, max(least, self._size.most - self._hints.overcount))

        count = self._hints.count
        if count and count.version == self._prompt.version and history.begins_with(count.history):
            uncounted = history.messages[count.history.count :]
            self._size = estimate(uncounted).plus(count.tokens + self._drift)

    def _prompt_with(self, memory: StoredVersion, context: list[Message]) -> Prompt:
        """Add the soft tokens to a context, if the model is their actor and can be sent them."""
        model = self._request.model
        if not model.takes_embeddings:
            return Prompt(context, memory.version)
        num_rows = memory.manifest.soft_tokens.count
        if model.takes_rows_of(memory.manifest.model.actor):
            messages = memory.for_vllm(context, self._tools, PLACEHOLDER if num_rows else None)
            return Prompt(messages, memory.version, num_rows)
        if num_rows:
            self._compactor.count_event("other_model")
        return Prompt(escape_reserved(context), memory.version)

    def _compact_unless_busy(self, history: History) -> None:
        # One job at a time: a job for each call would overtake the last, and none might finish.
        latest = self._latest_job()
        if latest is not None:
            job, state = latest
            is_of_budget = state.error_type == BudgetError.__name__
            may_do_better = is_of_budget and self._hints.note_budget_error(state.error or "")
            has_just_failed = state.status == "failed" and now() - state.at < _PAUSE_AFTER_FAILURE
            if has_just_failed and not may_do_better:
                raise JobFailedError(f"job {job.id} failed with {state.error_type}")
            if not state.has_ended or (state.version or 0) > history.newest_version:
                return
        self._compact(history)

    async def _make_room(self) -> bool:
        """Wait for a compaction. Return whether there is now a new prompt that may fit."""
        if self._outage:
            raise self._outage
        wait_s = self._compactor.limits.wait_s
        if self._deadline is None:
            self._deadline = time.monotonic() + wait_s
            self._compactor.count_event("waited")
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                return await self._try_remedies()
        except (RemoryError, TimeoutError) as error:
            self._compactor.report("compaction_failed", self.session, error)
            if isinstance(error, InvalidInputError):
                self._num_remedies_tried = len(self._remedies())
                return False
            self._outage = _as_outage(error, wait_s)
            raise self._outage from None

    async def _try_remedies(self) -> bool:
        refused_version = self._prompt.version
        for remedy in self._remedies()[self._num_remedies_tried :]:
            self._num_remedies_tried += 1
            await remedy()
            found = await self._compactor.look_up(self._tenant, self.session, self._given)
            if found.memory and found.memory.version != refused_version:
                await self._compactor.compute(partial(self._use, found))
                if self._may_fit:
                    return True
        return False

    def _remedies(self) -> list[Callable[[], Awaitable[object]]]:
        """Return what to wait for before each new look at the session's versions."""
        return [
            # First nothing, since a version may have come meanwhile.
            partial(asyncio.sleep, 0),
            self._await_job_under_way,
            *(partial(self._await_own_job, share) for share in _BUDGET_SHARES),
        ]

    async def _await_job_under_way(self) -> None:
        job = await self._compactor.submit(self._job_under_way)
        if job is not None:
            with suppress(InvalidInputError, JobFailedError):
                await self._await(job)

    async def _await_own_job(self, share: float) -> None:
        job = await self._compactor.submit(partial(self._compact, self.history, share))
        try:
            await self._await(job)
        except BudgetError as error:
            if not self._hints.note_budget_error(str(error)):
                raise
            await self._await_own_job(share)

    async def _await(self, job: JobLog) -> None:
        await AsyncJob(Job(job, self._tenant.queue, self._tenant.listener)).result()

    def _job_under_way(self) -> JobLog | None:
        """Return the session's unfinished job, if it is for a beginning of this history."""
        latest = self._latest_job()
        if latest is None:
            return None
        job, state = latest
        if state.has_ended or not self.history.begins_with(job.request().history):
            return None
        # Its submitter may have died before queueing it.
        control.publish(self._tenant.queue, job, state)
        return job

    def _latest_job(self) -> tuple[JobLog, JobState] | None:
        job = self._tenant.latest_job(self.session)
        state = job.find_state() if job else None
        return (job, state) if job and state else None

    def _compact(self, history: History, share: float = 1) -> JobLog:
        can_send_rows = self._request.model.takes_rows_of(self._tenant.queue.served_actor())
        budget = self._workers_budget(share)
        if abs(self._drift) <= budget * _LARGEST_DRIFT_SHARE:
            # With the stored system prompt, the new version can build on the last one.
            messages = history.messages
            budget -= self._drift
        else:
            messages = history.with_own_system(history.messages)
        job = self._tenant.submit(
            self.session,
            messages,
            tools=self._tools,
            budget=budget,
            # None leaves the choice to REMORY_SOFT_TOKENS.
            soft_tokens=None if can_send_rows else False,
        )
        self._compactor.count_event("submitted")
        return job


def _as_outage(error: RemoryError | TimeoutError, wait_s: float) -> UnavailableError:
    if isinstance(error, QueueFullError):
        return error
    if isinstance(error, TimeoutError):
        cause = f"is not ready after {wait_s:g} s"
    else:
        cause = f"failed: {error}"
    return UnavailableError(f"the prompt is too long for the model, and its compaction {cause}")
