"""One run: start the cluster, work it under faults until nothing is left or nothing moves, and audit it."""

import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.chaos import recovery
from tests.chaos.audit import Audit, unfinished_records
from tests.chaos.cluster import NO_SWEEPER, SHORT_SETTINGS, Cluster
from tests.chaos.faults import KINDS, Injector, plan
from tests.chaos.reference import Reference
from tests.chaos.workload import Workload
from tests.support.models import raw_config, write_actor, write_checkpoint

_FINDINGS_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class Options:
    seed: int = 1
    jobs: int = 1000
    sessions: int = 200
    faults: int = 26
    kinds: tuple = tuple(KINDS)
    sweeper: bool = True
    patience_s: float = 75
    """With no fault under way and no job ending for this long, the rest are lost. The longest backoff is 60 s."""


class Run:
    def __init__(self, options, cluster, reference, started):
        self.options, self.cluster, self.reference, self._started = options, cluster, reference, started
        self.workload = Workload(cluster, options.seed, options.sessions, options.jobs)
        self.faults = plan(options.seed, options.faults, options.jobs, options.kinds)
        self.audit, self._is_complete = Audit(reference), False

    def execute(self):
        """Returns the figures of the last line."""
        self._report("the cluster is up")
        self._work()
        self._report("auditing")
        self.audit.check_run(self.cluster, self.workload)
        return self._summarise()

    def _work(self):
        workload, injector = self.workload, Injector(self.cluster, self.workload, self.faults, self._report)
        try:
            workload.start()
            injector.start()
            while workload.is_running and not injector.errors:
                if time.time() - max(workload.end_times[-1], injector.calm_since) > self.options.patience_s:
                    self._report(f"no job has ended for {self.options.patience_s:.0f} s")
                    break
                time.sleep(0.5)
            self._is_complete = not workload.is_running and workload.may_finish.is_set()
            if self._is_complete:
                injector.join()
        finally:
            workload.abandoned.set()
        injector.join()
        if injector.errors:
            raise injector.errors[0]
        workload.join()
        if self._is_complete:
            self._let_workers_finish()

    def _let_workers_finish(self):
        """Nobody waits for a dead client's job, or for the clearing up after a job."""
        deadline = time.monotonic() + self.options.patience_s
        while unfinished_records(self.cluster) and time.monotonic() < deadline:
            time.sleep(0.5)
        for life in filter(lambda life: life.deleted_at, self.workload.lives):
            while life.stored.bucket.first_key(life.stored.prefix) and time.monotonic() < deadline:
                time.sleep(0.5)

    def _summarise(self):
        audit, struck = self.audit, [fault for fault in self.faults if fault.struck_at]
        findings = {"lost": audit.lost, "corrupt": audit.corrupt, "duplicated": audit.duplicated}
        for name, sentences in findings.items():
            for sentence in sentences[:_FINDINGS_SHOWN]:
                print(f"{name}: {sentence}")
        print(recovery.table(struck, audit.spans))
        return {
            "seed": self.options.seed,
            "jobs": len(self.workload.job_ids),
            "sessions": len(self.workload.agents),
            "faults": len(struck),
            **{name: len(sentences) for name, sentences in findings.items()},
            "recovery_p95_s": recovery.percentile(recovery.recoveries_s(struck, audit.spans), 95),
            "job_p95_s": recovery.percentile([end - start for start, end in audit.spans], 95),
            "fewest_jobs_at_a_fault": recovery.fewest_in_flight(struck, audit.spans),
            "versions_checked": audit.num_versions,
            "reads_checked": audit.num_reads,
            "outcomes": dict(audit.outcomes.most_common()),
            "stalled": not self._is_complete,
            "seconds": round(time.monotonic() - self._started),
        }

    def _report(self, text):
        counts = f"{len(self.workload.job_ids):5} accepted {self.workload.num_ended:5} ended"
        print(f"{time.monotonic() - self._started:6.1f} s {counts}  {text}\n", end="", flush=True)


@contextmanager
def prepared(folder, options):
    """A run whose cluster is up until the block ends."""
    started = time.monotonic()
    settings = SHORT_SETTINGS | ({} if options.sweeper else NO_SWEEPER)
    print(" ".join(f"REMORY_{name.upper()}={value}" for name, value in settings.items()), flush=True)
    model = {
        "actor": str(write_actor(folder / "actor")),
        "checkpoint": str(write_checkpoint(folder / "checkpoint", raw_config(num_hidden_layers=1))),
        "dtype": "float32",
        "device": "cpu",
    }
    with Cluster(folder, settings | model | {"summary_source": "extractive"}) as cluster:
        reference = Reference(model)
        cluster.wait_until_ready()
        yield Run(options, cluster, reference, started)
