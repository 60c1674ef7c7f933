"""Agents that compact their histories through the public client, and keep their own record of what was promised."""

import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import remory
from tests.chaos.histories import BUDGET, Request, edited, first_request, grown, retooled, rewound

TENANTS = ("acme", "globex", "Initech Ltd.")
_NUM_READERS = 2
_READ_EVERY_S = 0.4
_RESULT_TIMEOUT_S = 15
# Each call of `result` polls S3, so an agent first keeps working, until few jobs are ahead of its own.
_JOBS_AHEAD_OF_WAITER = 50
_LONGEST_WORK_S = 30


class AbandonedError(Exception):
    """The run is over, though this part of it is not."""


class _DeletedError(Exception):
    pass


@dataclass(eq=False)
class Submission:
    """A job that was accepted. Going back to an old request is another submission of the same job."""

    request: Request
    job: remory.Job
    accepted_at: float = field(default_factory=time.time)
    is_cancelled: bool = False
    is_awaited: bool = False
    memory: remory.Memory | None = None


@dataclass(eq=False)
class Life:
    """A session from its first job until it is deleted."""

    tenant: str
    session: str
    submissions: list = field(default_factory=list)
    deleted_at: float | None = None

    @property
    def stored(self):
        return self.submissions[0].job._log.session

    @property
    def newest_version(self):
        return max((each.memory.version for each in self.submissions if each.memory), default=0)


class Workload:
    def __init__(self, cluster, seed, num_sessions, num_jobs):
        self.clients = {tenant: cluster.client(tenant) for tenant in TENANTS}
        self.num_jobs, self._seed = num_jobs, seed
        self.lives, self.fetched, self.complaints = [], [], []
        self.job_ids, self.end_times = set(), [time.time()]
        self.may_finish, self.abandoned = threading.Event(), threading.Event()
        self.agents = {
            name: Agent(self, TENANTS[number % len(TENANTS)], name, random.Random(f"{seed} {name}"))
            for number, name in enumerate(f"agent-{number}" for number in range(num_sessions))
        }
        self._working = [threading.Thread(target=agent.run, daemon=True) for agent in self.agents.values()]
        self._reading = [threading.Thread(target=self._read, args=[n], daemon=True) for n in range(_NUM_READERS)]

    def start(self):
        for thread in (*self._working, *self._reading):
            thread.start()

    def join(self):
        for thread in (*self._working, *self._reading):
            thread.join()

    @property
    def is_running(self):
        return any(thread.is_alive() for thread in self._working)

    @property
    def num_ended(self):
        return len(self.end_times) - 1

    @property
    def wants_more(self):
        return len(self.job_ids) < self.num_jobs or not self.may_finish.is_set()

    def begin_life(self, tenant, session):
        self.lives.append(life := Life(tenant, session))
        return life

    def accept(self, life, request, job):
        life.submissions.append(submission := Submission(request, job))
        self.job_ids.add(job.id)
        return submission

    def pause(self, seconds):
        if self.abandoned.wait(seconds):
            raise AbandonedError

    def persist(self, action):
        """Try again until the services answer."""
        while True:
            try:
                return action()
            except remory.QueueFullError as error:
                self.pause(error.retry_after_s)
            except (remory.UnavailableError, TimeoutError):
                self.pause(random.uniform(0.5, 2))

    def _read(self, number):
        rng, agents = random.Random(f"{self._seed} reader {number}"), list(self.agents.values())
        while self.is_running and not self.abandoned.wait(_READ_EVERY_S):
            life = rng.choice(agents).life
            known = life.newest_version
            version = rng.randint(1, known) if known and rng.random() < 0.25 else None
            try:
                memory = self.clients[life.tenant].fetch(life.session, version=version)
            except remory.UnavailableError:
                continue
            except Exception as error:
                self.complaints.append(f"{life.session}: fetch raised {error!r}")
                continue
            if memory:
                self.fetched.append((life.session, memory))
            got = memory.version if memory else 0
            if not life.deleted_at and (got != version if version else got < known):
                self.complaints.append(f"{life.session}: fetched version {got}, expected {version or known}")


class Agent:
    def __init__(self, workload, tenant, session, rng):
        self._workload, self._client, self._rng = workload, workload.clients[tenant], rng
        self.life = workload.begin_life(tenant, session)
        # Keeps a deletion from falling inside a submission, which would leave it unclear whose job that is.
        self._lock = threading.Lock()

    def run(self):
        try:
            while self._workload.wants_more:
                with suppress(_DeletedError):
                    self._live(self.life)
        except AbandonedError:
            pass
        except Exception as error:
            self._workload.complaints.append(f"{self.life.session}: the client raised {error!r}")

    def delete_during(self, job_id):
        """Only if that job alone is unfinished, so that the agent has seen every version before it for the audit."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            life = self.life
            if [each.job.id for each in life.submissions if not each.is_awaited] != [job_id]:
                return False
            life.deleted_at = time.time()
            self.life = self._workload.begin_life(life.tenant, life.session)
            self._workload.persist(lambda: self._client.delete(life.session))
            return True
        finally:
            self._lock.release()

    def _live(self, life):
        moves = {self._grow: 8, self._burst: 5, self._change: 4, self._repeat: 2, self._go_back: 1, self._cancel: 1}
        self._request, self._memory = first_request(self._rng), None
        while self._workload.wants_more:
            self._rng.choices(list(moves), list(moves.values()))[0](life)

    def _grow(self, life):
        self._await(life, self._submit_more(life))

    def _burst(self, life):
        self._await(life, *[self._submit_more(life) for _ in range(self._rng.randint(2, 5))])

    def _change(self, life):
        change = self._rng.choice([rewound, edited, retooled])
        self._request = change(self._request, self._rng)
        if change is not retooled:
            self._memory = None
        self._grow(life)

    def _repeat(self, life):
        submission = self._submit_more(life)
        self._submit_again(life, submission)
        self._await(life, submission)
        if submission.memory:
            self._submit_again(life, submission)

    def _go_back(self, life):
        committed = [each for each in life.submissions if not each.is_cancelled]
        if earlier := [each for each in life.submissions if committed and each.job.id != committed[-1].job.id]:
            self._request, self._memory = self._rng.choice(earlier).request, None
            self._await(life, self._submit(life, self._request.messages))

    def _cancel(self, life):
        submission = self._submit_more(life)
        self._workload.pause(self._rng.choice([0, 0.3, 3]))
        submission.is_cancelled = self._workload.persist(submission.job.cancel)
        self._await(life, submission)

    def _submit_more(self, life):
        self._request = grown(self._request, self._rng)
        messages = self._request.messages
        if self._rng.random() < 0.5 and self._memory:
            messages = self._memory.apply(messages).messages
        return self._submit(life, messages)

    def _submit(self, life, messages):
        with self._lock:
            job = self._workload.persist(lambda: self._compact(life, self._request, messages))
            return self._workload.accept(life, self._request, job)

    def _submit_again(self, life, submission):
        """One try, and never while waiting: a later one could put a lost job back, and so hide the loss."""
        with self._lock, suppress(remory.UnavailableError):
            if self._compact(life, submission.request, submission.request.messages).id != submission.job.id:
                self._workload.complaints.append(f"{life.session}: the request of {submission.job} got another id")

    def _compact(self, life, request, messages):
        if life.deleted_at:
            raise _DeletedError
        return self._client.compact(life.session, messages, tools=request.tools, summary=request.summary, budget=BUDGET)

    def _await(self, life, *submissions):
        workload = self._workload
        turn, deadline = len(workload.job_ids) - _JOBS_AHEAD_OF_WAITER, time.monotonic() + _LONGEST_WORK_S
        while workload.num_ended < turn and time.monotonic() < deadline:
            workload.pause(0.5)
        for each in submissions:
            # The audit judges how it ended.
            with suppress(remory.JobFailedError, remory.InvalidInputError):
                self._memory = each.memory = workload.persist(lambda job=each.job: job.result(_RESULT_TIMEOUT_S))
            each.is_awaited = True
            workload.end_times.append(time.time())
