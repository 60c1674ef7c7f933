"""Starting and stopping the local stack."""

import json
import os
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from remory.errors import ConfigError, RemoryError, UnavailableError
from remory.hashing import hash_json
from remory.jobs.queue import Queue
from remory.local import processes, programs
from remory.local.logs import cause_in
from remory.local.services import Services
from remory.local.state import SERVICES, StackState, write_private
from remory.local.status import check_service, is_all_running, stack_status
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
_STARTING = "Starting Redis, S3, Triton and a worker (a model's first start also downloads it)"
_STARTING_WITHOUT_ENGINE = "Starting Redis, S3 and a worker"
_QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Transformers would say that torch is missing, in a log that otherwise holds only JSON.
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}
# Settings meant for the user's own MinIO, Celery, Prometheus or AWS account would redirect ours.
_FOREIGN = ("MINIO_", "CELERY_", "PROMETHEUS_", "AWS_PROFILE", "AWS_DEFAULT_PROFILE")

Children = dict[str, subprocess.Popen[bytes]]


class LocalStack:
    """Redis, MinIO, Triton and a worker, as background processes with their data in REMORY_HOME.

    With REMORY_WITHOUT_ENGINE there is no Triton.
    """

    def __init__(self, report: Callable[[str], None] = lambda _: None) -> None:
        self.settings = load(LocalSettings)
        self._report = report
        self._start_id = secrets.token_hex(8)

    def state(self) -> StackState | None:
        return StackState.read(self.settings.state_file)

    def log_file(self, name: str) -> Path:
        return self.settings.home / "logs" / f"{name}.log"

    def up(self, *, restart_failing: bool = True, exact_settings: bool = False) -> bool:
        """Start the stack unless it is up, and return whether it was started.

        A running stack is refused if a setting that is set now had another value at its start.
        With `exact_settings`, it is also refused for one that was set then and is not set now.
        A failed start leaves nothing running.
        """
        with self._locked():
            state = self.state() or StackState()
            wanted = _hashed_settings()
            if self._is_already_up(state, wanted, restart_failing, exact_settings):
                return False
            self._stop(state)
            state.settings = wanted
            state.start_id = self._start_id
            state.without_engine = load(WorkerSettings).without_engine
            state.without_triton = None if state.without_engine else self._why_without_triton()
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

    def down_if_started_here(self) -> None:
        """Like `down`, but leave alone a stack that another command has started."""
        state = self.state()
        if state and state.start_id == self._start_id:
            self.down()
            # Only now, since writing to a terminal that has been closed raises.
            self._report("The local stack is stopped. Stored sessions stay.")

    def _is_already_up(
        self, state: StackState, wanted: dict[str, str], must_answer: bool, exact_settings: bool
    ) -> bool:
        """Raises if any of the stack is running with other settings than `wanted`."""
        alive = [bool(processes.find(state.label(name))) for name in state.running_services]
        if not self.settings.connection_file.exists() or not any(alive):
            return False
        is_up = all(alive)
        if is_up and must_answer:
            is_up = is_all_running(stack_status(self.settings))
        # A restart would also drop whatever was set at the start and is not set now.
        names = wanted if is_up and not exact_settings else wanted | state.settings
        changed = sorted(name for name in names if wanted.get(name) != state.settings.get(name))
        if changed:
            raise ConfigError(
                f"the stack was started with another {', '.join(changed)}; run `remory down` "
                "first, or set REMORY_HOME to another folder for a second stack"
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
        self._report(_STARTING_WITHOUT_ENGINE if state.without_engine else _STARTING)
        deadline = time.monotonic() + self.settings.start_timeout_s

        servers = [name for name in ("triton", "redis", "s3") if name in state.running_services]
        children: Children = {name: self._spawn(name, services) for name in servers}
        for name in reversed(servers):
            self._wait_for(name, state, children, deadline)
        _announce_model(state)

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


def _announce_model(state: StackState) -> None:
    """Tell clients at once, or a request repeated after a change of model gets the old memory."""
    queue = Queue(state.services)
    if state.without_engine:
        # Only the worker will know its tokenizer. No stored memory has this fingerprint.
        queue.announce(model=state.start_id, actor="")
        return
    # The `proxy` extra has no Triton client.
    from remory.engine.client import TritonClient

    served = TritonClient(state.services).describe()
    queue.announce(model=served.model.fingerprint, actor=served.model.actor)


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
