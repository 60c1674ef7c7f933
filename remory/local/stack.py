"""Starting and stopping the local stack."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from remory.engine.client import TritonClient
from remory.errors import ConfigError, RemoryError, UnavailableError
from remory.hashing import hash_json
from remory.jobs.queue import Queue
from remory.local import processes, programs
from remory.local.logs import cause_in
from remory.local.services import Services
from remory.local.state import SERVICES, StackState, write_private
from remory.local.status import check_service, stack_status
from remory.settings import (
    EmbedderSettings,
    LocalSettings,
    ModelSettings,
    RecallSettings,
    WorkerSettings,
    load,
)

_GRACE_S = 10
_CHECK_EVERY_S = 0.25
_QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Settings meant for the user's own MinIO, Celery, Prometheus or AWS account would redirect ours.
_FOREIGN = ("MINIO_", "CELERY_", "PROMETHEUS_", "AWS_PROFILE", "AWS_DEFAULT_PROFILE")

Children = dict[str, subprocess.Popen[bytes]]


class LocalStack:
    """Redis, MinIO, Triton and a worker, as background processes with their data in REMORY_HOME."""

    def __init__(self, report: Callable[[str], None] = lambda _: None) -> None:
        self.settings = load(LocalSettings)
        self._report = report

    def state(self) -> StackState | None:
        return StackState.read(self.settings.state_file)

    def log_file(self, name: str) -> Path:
        return self.settings.home / "logs" / f"{name}.log"

    def up(self, *, restart_failing: bool = True) -> bool:
        """Start the stack unless it is up, and return whether it was started.

        A failed start leaves nothing running.
        """
        with self._locked():
            state = self.state() or StackState()
            wanted = _hashed_settings()
            if self._is_already_up(state, wanted, restart_failing):
                return False
            self._stop(state)
            state.settings = wanted
            state.without_triton = self._why_without_triton()
            try:
                self._start(state)
            except BaseException:
                self._stop(state, grace_s=1)
                raise
            return True

    def down(self) -> None:
        """Stop every process of the stack. Its data stays."""
        if self.state():
            with self._locked():
                self._stop(self.state() or StackState())

    def _is_already_up(self, state: StackState, wanted: dict[str, str], must_answer: bool) -> bool:
        """Raises if any of the stack is running with other settings than `wanted`."""
        alive = [bool(processes.find(state.label(name))) for name in SERVICES]
        if not self.settings.connection_file.exists() or not any(alive):
            return False
        is_up = all(alive)
        if is_up and must_answer:
            is_up = all(each.running for each in stack_status(self.settings).values())
        # A restart would also drop whatever was set at the start and is not set now.
        names = wanted if is_up else wanted | state.settings
        changed = sorted(name for name in names if wanted.get(name) != state.settings.get(name))
        if changed:
            raise ConfigError(
                f"the stack was started with another {', '.join(changed)}; run `remory down` first"
            )
        return is_up

    def _why_without_triton(self) -> str | None:
        if self.settings.local_engine == "plain":
            return "REMORY_LOCAL_ENGINE is plain"
        reason = programs.why_triton_cannot_run()
        if reason and self.settings.local_engine == "triton":
            raise ConfigError(f"REMORY_LOCAL_ENGINE is triton, but {reason}")
        return reason

    def _start(self, state: StackState) -> None:
        services = Services(self.settings, state)
        services.fetch_programs(self._report)
        state.choose_ports()
        write_private(self.settings.state_file, state.model_dump_json())
        (self.settings.home / "logs").mkdir(mode=0o700, exist_ok=True)
        self._report(
            "Starting Redis, S3, Triton and a worker (a model's first start also downloads it)"
        )
        deadline = time.monotonic() + self.settings.start_timeout_s

        children = {name: self._spawn(name, services) for name in ("triton", "redis", "s3")}
        for name in ("s3", "redis", "triton"):
            self._wait_for(name, state, children, deadline)
        # At once, so that a request repeated after a change of model does not get the old memory.
        served = TritonClient(state.services).describe()
        Queue(state.services).announce(model=served.model.fingerprint, actor=served.model.actor)

        # The worker goes last, or it would spend queued jobs' attempts while a large model loads.
        children["worker"] = self._spawn("worker", services)
        self._wait_for("worker", state, children, deadline)
        write_private(self.settings.connection_file, json.dumps(state.connection()))

    def _spawn(self, name: str, services: Services) -> subprocess.Popen[bytes]:
        command, variables = services.launch(name)
        log = self.log_file(name)
        if log.exists():
            log.replace(log.with_suffix(".previous.log"))
        return processes.spawn(services.state.label(name), command, _environment() | variables, log)

    def _wait_for(self, name: str, state: StackState, children: Children, deadline: float) -> None:
        while True:
            for other, child in children.items():
                if child.poll() is not None:
                    log = self.log_file(other)
                    raise ConfigError(
                        f"{other} exited while starting: {cause_in(log)}\nIts log is {log}"
                    )
            try:
                check_service(name, state, is_starting=True)
            except RemoryError as error:
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"{name} was not ready within REMORY_START_TIMEOUT_S ({error}); "
                        f"see {self.log_file(name)}"
                    ) from error
                time.sleep(_CHECK_EVERY_S)
            else:
                return

    def _stop(self, state: StackState, grace_s: float = _GRACE_S) -> None:
        self.settings.connection_file.unlink(missing_ok=True)
        processes.stop([state.label(name) for name in reversed(SERVICES)], grace_s)
        Services(self.settings, state).remove_leftovers()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        home = self.settings.home
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                yield
        except OSError as error:
            raise ConfigError(f"the stack in {home} cannot be run: {error}") from error


def _hashed_settings() -> dict[str, str]:
    """Hash each setting that the services read, to notice later that one has changed."""
    names = {"REMORY_LOCAL_ENGINE"}
    for kind in (ModelSettings, WorkerSettings, EmbedderSettings, RecallSettings):
        # Loading reports a bad value before anything starts.
        load(kind)
        names |= {f"REMORY_{field.upper()}" for field in kind.model_fields}
    names.remove("REMORY_SEARCH_DEADLINE_S")  # Only clients read it.
    given = _environment()
    return {name: hash_json(given[name]) for name in sorted(names) if given.get(name)}


def _environment() -> dict[str, str]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)
    }
    # The services run in another folder, so relative paths would break.
    for name in ("REMORY_ACTOR", "REMORY_CHECKPOINT", "REMORY_EMBEDDER"):
        if environment.get(name) and Path(environment[name]).is_dir():
            environment[name] = str(Path(environment[name]).absolute())
    return environment | _QUIET
