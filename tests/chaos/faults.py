"""What goes wrong, and when. Faults of different processes may overlap."""

import json
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta

import remory
from remory.client.memory import stored_memory_of
from remory.jobs.pending import Pending
from remory.store.removal import retire_versions, unneeded_tensors
from tests.chaos import dying_client
from tests.chaos.cluster import POOL_SIZE, WORKERS, ClusterClosedError
from tests.chaos.histories import BUDGET, first_request, grown
from tests.chaos.workload import TENANTS, AbandonedError

# Each kind's target, and its weight once every kind has been drawn. Triton is slow to start again.
KINDS = {
    "worker_killed": ("worker", 2),
    "pool_child_killed": ("worker", 4),
    "frozen_then_killed": ("worker", 1),
    "frozen_then_resumed": ("worker", 3),
    "redis_restarted": ("redis", 2),
    "redis_emptied": ("redis", 3),
    "redis_full": ("redis", 2),
    "triton_killed": ("triton", 0.2),
    "stub_killed": ("triton", 0.2),
    "s3_stopped": ("s3", 2),
    "credentials_expired": ("s3", 1),
    "s3_refuses_some": ("s3", 2),
    "s3_replies_lost": ("s3", 2),
    "segment_damaged": ("history", 0),
    "collection_delayed": ("retention", 0),
    "client_died": ("client", 2),
    "session_deleted": ("session", 4),
}
# By this share of the jobs ended, the last ones have been submitted.
_LAST_FAULT_AT = 0.65
_LONGEST_WAIT_FOR_JOB_S = 5
_LONGEST_FREEZE_S = 45
_PASSING_ERRORS = [
    (400, "KMS.ThrottlingException"),
    (403, "RequestTimeTooSkewed"),
    (409, "ConditionalRequestConflict"),
    (503, "SlowDown"),
]


@dataclass(eq=False)
class Fault:
    kind: str
    target: str
    after_jobs: int
    rng: random.Random
    struck_at: float | None = None
    ended_at: float | None = None
    """When the server answered again, or the worker or client died or woke."""


def plan(seed, num_faults, num_jobs, kinds):
    rng = random.Random(f"{seed} faults")
    extra = rng.choices(kinds, [KINDS[kind][1] for kind in kinds], k=max(0, num_faults - len(kinds)))
    chosen = rng.sample([*kinds, *extra], num_faults)
    return [
        Fault(
            kind=kind,
            target=rng.choice(WORKERS) if KINDS[kind][0] == "worker" else KINDS[kind][0],
            after_jobs=1 + int((index + rng.random()) / num_faults * num_jobs * _LAST_FAULT_AT),
            rng=random.Random(rng.random()),
        )
        for index, kind in enumerate(chosen)
    ]


class Injector:
    """Has a method for each of `KINDS`. The workload goes on until every fault has struck."""

    def __init__(self, cluster, workload, faults, report):
        self._cluster, self._workload, self._faults, self._report = cluster, workload, faults, report
        self._turns = {fault.target: threading.Lock() for fault in faults}
        self._threads = [threading.Thread(target=self._inject, args=[each], daemon=True) for each in faults]
        self.errors = []

    def start(self):
        self._release_workload_if_done()
        for thread in self._threads:
            thread.start()

    def join(self):
        for thread in self._threads:
            thread.join()

    @property
    def calm_since(self):
        return max((fault.ended_at or time.time() for fault in self._faults if fault.struck_at), default=0)

    def worker_killed(self, fault):
        self._wait_for_job(fault.target)
        self._strike(fault)
        self._replace_worker(fault)

    def pool_child_killed(self, fault):
        while len(children := self._cluster.processes(fault.target)[1:]) < POOL_SIZE:
            self._workload.pause(0.1)
        self._wait_for_job(fault.target)
        self._strike(fault)
        fault.rng.choice(children).kill()
        # So that the next fault finds the replacement, and not this child half dead.
        fault.ended_at = time.time()
        self._workload.pause(1)

    def frozen_then_killed(self, fault):
        self._freeze(fault)
        self._workload.pause(self._cluster.settings["lease_s"] * fault.rng.uniform(0.3, 1.5))
        self._replace_worker(fault)

    def frozen_then_resumed(self, fault):
        """It wakes just after another worker has taken one of its sessions, so that the two race to commit."""
        held = self._freeze(fault)
        since, deadline = datetime.now(UTC), time.monotonic() + _LONGEST_FREEZE_S

        def is_taken_over():
            events = (event for worker in WORKERS for event in self._cluster.recent_events(worker))
            return any(
                event.get("session") in held and datetime.fromisoformat(event["timestamp"]) > since for event in events
            )

        self._workload.pause(self._cluster.settings["lease_s"] + 0.1)
        while held and not (was_taken := is_taken_over()) and time.monotonic() < deadline:
            self._workload.pause(0.2)
        self._workload.pause(fault.rng.uniform(0, 0.5))
        self._cluster.signal(fault.target, signal.SIGCONT)
        self._report(f"{fault.target} wakes {'after' if held and was_taken else 'without'} a takeover")

    def redis_emptied(self, fault):
        self._strike(fault)
        self._cluster.redis.flushall()

    def redis_restarted(self, fault):
        self._strike(fault)
        self._restart(fault.target, after_s=fault.rng.uniform(0.5, 3))

    s3_stopped = redis_restarted

    def redis_full(self, fault):
        self._strike(fault)
        self._cluster.redis.config_set("maxmemory", 1)
        self._workload.pause(fault.rng.uniform(4, 10))
        self._cluster.redis.config_set("maxmemory", 0)

    def credentials_expired(self, fault):
        self._misbehave(fault, "error", lambda *_: (400, "ExpiredToken"))

    def s3_refuses_some(self, fault):
        def error(method, _path):
            status, code = fault.rng.choice(_PASSING_ERRORS)
            return (status, code) if fault.rng.random() < 0.3 and (status != 409 or method == "PUT") else None

        self._misbehave(fault, "error", error)

    def s3_replies_lost(self, fault):
        """The retry of a conditional write then finds its own object in the way."""
        self._misbehave(fault, "loses_reply", lambda method, _path: method == "PUT" and fault.rng.random() < 0.3)

    def segment_damaged(self, fault):
        """In a session of its own, since any job that read the segment meanwhile would rightly fail."""
        life, request = self._own_session(fault, "damaged")
        self._compact(life, request)
        for key in self._workload.persist(lambda: list(life.stored.bucket.keys(life.stored.keys.history))):
            self._workload.persist(lambda key=key: life.stored.bucket.mend(key, b"damaged"))
        self._strike(fault)
        self._compact(life, replace(request, summary="Sent again, to mend it."))

    def collection_delayed(self, fault):
        """Retention chooses what to delete, and does so only once the first request has been made again."""
        tenant, session = fault.rng.choice(TENANTS), f"collected-{self._faults.index(fault)}"
        client, persist = self._workload.clients[tenant], self._workload.persist
        first = grown(first_request(fault.rng), fault.rng)

        def compact(request):
            job = persist(lambda: client.compact(session, request.messages, budget=BUDGET))
            return persist(lambda: job.result(15))

        stored = stored_memory_of(compact(first)).session
        compact(grown(first_request(fault.rng), fault.rng))
        persist(lambda: retire_versions(stored, keep=1))
        chosen = persist(lambda: unneeded_tensors(stored, datetime.now(UTC) + timedelta(days=1)))
        self._strike(fault)
        newest = compact(first).version
        persist(lambda: stored.bucket.delete_all(chosen))
        try:
            if not chosen or persist(lambda: client.fetch(session)).version != newest:
                self._workload.complaints.append(f"{session}: retention chose {chosen}, or the newest is gone")
        except remory.CorruptDataError as error:
            self._workload.complaints.append(f"{session}: fetch raised {error!r}")
        persist(lambda: client.delete(session))

    def triton_killed(self, fault):
        self._strike(fault)
        self._restart("triton")

    def stub_killed(self, fault):
        # The probe would never notice the embedder's.
        stubs = [each for each in self._cluster.processes("triton") if "compactor" in str(each.cmdline())]
        self._strike(fault)
        stubs[0].kill()
        while self._cluster.passes_probe():
            self._workload.pause(1)
        self._restart("triton")

    def client_died(self, fault):
        tenant, session = fault.rng.choice(TENANTS), f"orphan-{self._faults.index(fault)}"
        request = grown(first_request(fault.rng), fault.rng)
        request_file, last_words = (self._cluster.folder / f"{session}.{kind}.json" for kind in ("request", "pending"))
        request_file.write_text(json.dumps(asdict(request) | {"session": session, "budget": BUDGET}))
        command = [sys.executable, dying_client.__file__, request_file, last_words]
        if (code := self._cluster.spawn("client", command, {"REMORY_TENANT": tenant}).wait()) != -signal.SIGKILL:
            raise RuntimeError(f"the client that was to die exited with {code}")
        job = remory.Job(Pending.from_bytes(last_words.read_bytes(), last_words.name).log(self._cluster.bucket))
        self._workload.accept(self._workload.begin_life(tenant, session), request, job)
        self._strike(fault)

    def session_deleted(self, fault):
        agents = self._workload.agents
        while not any(
            agents[event["session"]].delete_during(event["job"])
            for worker in WORKERS
            for event in self._cluster.running_jobs(worker)[:1]
            if event["session"] in agents
        ):
            self._workload.pause(0.1)
        self._strike(fault)

    def _misbehave(self, fault, hook, behaviour):
        s3 = self._cluster.workers_s3
        usual = getattr(s3, hook)
        self._wait_for_job(WORKERS[0])
        self._strike(fault)
        setattr(s3, hook, behaviour)
        try:
            self._workload.pause(fault.rng.uniform(4, 10))
        finally:
            setattr(s3, hook, usual)

    def _own_session(self, fault, name):
        life = self._workload.begin_life(fault.rng.choice(TENANTS), f"{name}-{self._faults.index(fault)}")
        return life, grown(first_request(fault.rng), fault.rng)

    def _compact(self, life, request):
        workload, client = self._workload, self._workload.clients[life.tenant]
        options = {"tools": request.tools, "summary": request.summary, "budget": BUDGET}
        job = workload.persist(lambda: client.compact(life.session, request.messages, **options))
        submission = workload.accept(life, request, job)
        # The audit judges how it ended.
        with suppress(remory.JobFailedError):
            submission.memory = workload.persist(lambda: job.result(15))
        submission.is_awaited = True

    def _inject(self, fault):
        try:
            while self._workload.num_ended < fault.after_jobs:
                self._workload.pause(0.2)
            with self._turns[fault.target]:
                self._workload.pause(0)
                getattr(self, fault.kind)(fault)
        except (AbandonedError, ClusterClosedError):
            pass
        except Exception as error:
            self.errors.append(error)
        finally:
            fault.ended_at = fault.ended_at or time.time()

    def _strike(self, fault):
        fault.struck_at = time.time()
        self._report(f"{fault.kind} ({fault.target})")
        self._release_workload_if_done()

    def _release_workload_if_done(self):
        if all(fault.struck_at for fault in self._faults):
            self._workload.may_finish.set()

    def _wait_for_job(self, worker):
        deadline = time.monotonic() + _LONGEST_WAIT_FOR_JOB_S
        while not self._cluster.running_jobs(worker) and time.monotonic() < deadline:
            self._workload.pause(0.05)

    def _freeze(self, fault):
        """Returns the sessions that the worker was caught with."""
        self._wait_for_job(fault.target)
        self._cluster.signal(fault.target, signal.SIGSTOP)
        self._strike(fault)
        return {event["session"] for event in self._cluster.running_jobs(fault.target)}

    def _replace_worker(self, fault):
        self._cluster.kill(fault.target)
        # The other workers need not wait for the replacement.
        fault.ended_at = time.time()
        self._cluster.start(fault.target)
        self._cluster.wait_until_ready(fault.target)

    def _restart(self, name, after_s=0):
        self._cluster.kill(name)
        time.sleep(after_s)
        self._cluster.start(name)
        self._cluster.wait_until_ready(name)
