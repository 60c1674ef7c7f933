"""Redis, MinIO, Triton and several workers, as processes that may be killed and started again one by one."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

import remory
from remory.engine.client import TritonClient
from remory.errors import RemoryError
from remory.jobs.connection import open_redis
from remory.local import processes, programs
from remory.local.services import Services
from remory.local.stack import _environment
from remory.local.state import StackState
from remory.local.status import check_service
from remory.settings import LocalSettings
from remory.store.bucket import Bucket
from tests.support.s3_faults import FaultyS3

WORKERS = ("worker-1", "worker-2", "worker-3")
POOL_SIZE = 2
SERVERS = ("triton", "redis", "s3")
SHORT_SETTINGS = {"lease_s": 4, "sweep_interval_s": 2, "retry_backoff_s": 1, "max_attempts": 20}
NO_SWEEPER = {"sweep_interval_s": 0, "tidy_interval_s": 0}
_START_TIMEOUT_S = 300
_PROBE_TIMEOUT_S = 10
_LOG_TAIL_BYTES = 32_000


class ClusterClosedError(Exception):
    pass


class Cluster:
    """Only its own children and theirs are ever signalled."""

    def __init__(self, folder, settings):
        if reason := programs.why_triton_cannot_run():
            raise remory.ConfigError(reason)
        self.folder, self.settings = folder, settings
        self._services = Services(LocalSettings(home=folder), StackState())
        self._services.fetch_programs(print)
        self._services.state.choose_ports()
        self.bucket = Bucket(self._services.state.services)
        self.redis = open_redis(self._services.state.services)
        self.workers_s3 = FaultyS3(self._services.state.services.s3_endpoint_url)
        """The first worker reaches S3 through it. Were all to, this process would be the slowest part."""
        self._relays = ExitStack()
        self._children, self._logs, self._num_starts = {}, {}, 0
        self._lock, self._is_closed = threading.Lock(), False
        for name in ("logs", "tmp"):
            (folder / name).mkdir()

    def __enter__(self):
        try:
            self._relays.enter_context(self.workers_s3.running())
            for name in (*SERVERS, *WORKERS):
                self.start(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self._lock:
            self._is_closed = True
        for name in reversed(self._children):
            self.kill(name)
        processes.stop(map(self._label, self._children), grace_s=0)
        self._services.remove_leftovers()
        self._relays.close()

    def client(self, tenant):
        return remory.Client(**self._services.state.connection(), tenant=tenant)

    def start(self, name):
        with self._lock:
            # Under the lock, since Triton's launch leaves links that closing must find.
            self._refuse_if_closed()
            command, environment = self._services.launch("worker" if name in WORKERS else name)
        if name in WORKERS:
            command += [f"--hostname={name}", f"--concurrency={POOL_SIZE}"]
            environment["REMORY_METRICS_PORT"] = ""
        if name == WORKERS[0]:
            environment["REMORY_S3_ENDPOINT_URL"] = self.workers_s3.url
        # The agents share one Python process. Were it the slowest part, the queue would be empty when faults strike.
        self.spawn(name, ["nice", "-n", 3, *command] if name in (*WORKERS, "triton") else command, environment)

    def spawn(self, name, command, environment):
        settings = self.settings | self._services.state.connection()
        shared = {f"REMORY_{key.upper()}": str(value) for key, value in settings.items()}
        # A killed worker leaves its temporary files behind.
        shared |= {"OMP_NUM_THREADS": "1", "TMPDIR": str(self.folder / "tmp"), processes._LABEL: self._label(name)}
        shared.setdefault("REMORY_EMBEDDER", "off")
        with self._lock:
            self._refuse_if_closed()
            self._num_starts += 1
            log = self.folder / "logs" / f"{self._num_starts:02d}-{name}.log"
            with log.open("wb") as output:
                self._logs[name] = log
                # A group and not a session of its own, since Linux may ignore `nice` between sessions.
                self._children[name] = subprocess.Popen(
                    [str(word) for word in command],
                    env=_environment() | shared | environment,
                    cwd=log.parent,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
            return self._children[name]

    def wait_until_ready(self, *names):
        deadline = time.monotonic() + _START_TIMEOUT_S
        for name in names or reversed((*WORKERS, *SERVERS)):
            while not self._is_ready(name):
                self._refuse_if_closed()
                if self._children[name].poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} did not start:\n{self._logs[name].read_text()[-2000:]}")
                time.sleep(0.25)

    def processes(self, name):
        """The parent comes first."""
        return processes.find(self._label(name))

    def signal(self, name, number):
        """The parent and its children in one instant. Until the parent is reaped, no stranger can have its id."""
        if (child := self._children[name]).returncode is None:
            os.killpg(child.pid, number)

    def kill(self, name):
        with suppress(ProcessLookupError):
            self.signal(name, signal.SIGKILL)
        self._children[name].wait()

    def passes_probe(self):
        """A real inference, since Triton's health checks pass with a dead stub."""
        try:
            TritonClient(self._services.state.services).describe(_PROBE_TIMEOUT_S)
        except RemoryError:
            return False
        return True

    def recent_events(self, worker):
        with self._logs[worker].open("rb") as log:
            log.seek(max(0, self._logs[worker].stat().st_size - _LOG_TAIL_BYTES))
            lines = log.readlines()
        events = []
        for line in lines:
            with suppress(ValueError):
                events.append(json.loads(line))
        return [event for event in events if isinstance(event, dict)]

    def running_jobs(self, worker):
        """The `job_started` events that nothing has followed, newest first."""
        latest = {event["job"]: event for event in self.recent_events(worker) if "job" in event}
        running = [event for event in latest.values() if event["event"] == "job_started"]
        return sorted(running, key=lambda event: event["timestamp"], reverse=True)

    def _is_ready(self, name):
        if name in WORKERS:
            return f"{name} ready." in self._logs[name].read_text()
        if name == "triton":
            return self.passes_probe()
        try:
            check_service(name, self._services.state)
        except RemoryError:
            return False
        return True

    def _refuse_if_closed(self):
        if self._is_closed:
            raise ClusterClosedError

    def _label(self, name):
        return f"{self._services.state.id}:{name}"
