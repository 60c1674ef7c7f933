"""Starting, checking and stopping the local stack."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from remory.engine.client import TritonClient
from remory.errors import ConfigError, RemoryError, UnavailableError
from remory.hashing import hash_json
from remory.jobs.queue import Queue
from remory.local import processes, programs
from remory.local.services import NAMES, Services
from remory.local.state import StackState, write_private
from remory.settings import EmbedderSettings, LocalSettings, ModelSettings, RecallSettings, WorkerSettings, load

_GRACE_S = 10
_QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Settings meant for the user's own MinIO, Celery, Prometheus or AWS account would redirect ours.
_FOREIGN = ("MINIO_", "CELERY_", "PROMETHEUS_", "AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_ERROR_LINE = re.compile(r"(\w+Error|ERROR|FATAL)\b")


@dataclass(frozen=True, kw_only=True)
class ServiceStatus:
    running: bool
    detail: str
    address: str | None = None
    pid: int | None = None


class LocalStack:
    def __init__(self, report: Callable[[str], None] = lambda _: None) -> None:
        self.settings = load(LocalSettings)
        self._report = report
        self._state_file = self.settings.home / "stack.json"

    def state(self) -> StackState | None:
        return StackState.read(self._state_file)

    def log_file(self, name: str) -> Path:
        return self.settings.home / "logs" / f"{name}.log"

    def up(self, *, restart_failing: bool = True) -> bool:
        """Start the stack unless it is up, and say whether it was started. A failed start leaves nothing running."""
        with self._locked():
            state = self.state() or StackState()
            wanted = _hashed_settings()
            alive = [bool(processes.find(_label(state, name))) for name in NAMES]
            if self.settings.connection_file.exists() and any(alive):
                is_up = all(alive) and (not restart_failing or all(each.running for each in self.status().values()))
                # A restart would also drop whatever was set at the start and is not set now.
                names = wanted if is_up else wanted | state.settings
                if changed := sorted(name for name in names if wanted.get(name) != state.settings.get(name)):
                    raise ConfigError(
                        f"the stack was started with another {', '.join(changed)}; run `remory down` first"
                    )
                if is_up:
                    return False
            self._stop(state)
            state.settings, state.without_triton = wanted, self._why_without_triton()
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

    def status(self) -> dict[str, ServiceStatus]:
        state = self.state()
        return {name: self._status_of(name, state) for name in NAMES}

    def _status_of(self, name: str, state: StackState | None) -> ServiceStatus:
        if not state or not (found := processes.find(_label(state, name))):
            return ServiceStatus(running=False, detail="stopped")
        address = state.address(name) if name in state.ports else None
        try:
            running, detail = True, Services(self.settings, state).check(name)
        except RemoryError as error:
            running, detail = False, str(error)
        return ServiceStatus(running=running, detail=detail, address=address, pid=found[0].pid)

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
        write_private(self._state_file, state.model_dump_json())
        self.log_file("").parent.mkdir(mode=0o700, exist_ok=True)
        self._report("Starting Redis, S3, Triton and a worker (a model's first start also downloads it)")
        deadline = time.monotonic() + self.settings.start_timeout_s
        children: dict[str, subprocess.Popen[bytes]] = {}
        # The worker goes last, or it would spend the attempts of queued jobs while a large model loads.
        for group in (("triton", "redis", "s3"), ("worker",)):
            for name in group:
                command, extra = services.launch(name)
                if (log := self.log_file(name)).exists():
                    log.replace(log.with_suffix(".previous.log"))
                children[name] = processes.spawn(_label(state, name), command, _environment() | extra, log)
            for name in reversed(group):
                self._wait_for(name, services, children, deadline)
            if "triton" in group:
                # At once, so that a request repeated after a change of model is not answered from the old one.
                Queue(services.connection).announce(
                    model=TritonClient(services.connection).describe().model.fingerprint
                )
        write_private(self.settings.connection_file, json.dumps(state.connection()))

    def _wait_for(
        self, name: str, services: Services, children: dict[str, subprocess.Popen[bytes]], deadline: float
    ) -> None:
        while True:
            for other, child in children.items():
                if child.poll() is not None:
                    raise ConfigError(f"{other} exited while starting: {_cause_in(self.log_file(other))}")
            try:
                services.check(name, starting=True)
            except RemoryError as error:
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"{name} was not ready within REMORY_START_TIMEOUT_S ({error}); see {self.log_file(name)}"
                    ) from error
                time.sleep(0.25)
            else:
                return

    def _stop(self, state: StackState, grace_s: float = _GRACE_S) -> None:
        self.settings.connection_file.unlink(missing_ok=True)
        processes.stop((_label(state, name) for name in reversed(NAMES)), grace_s)
        Services(self.settings, state).remove_leftovers()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.settings.home / "lock"):
                yield
        except OSError as error:
            raise ConfigError(f"the stack in {self.settings.home} cannot be run: {error}") from error


def _label(state: StackState, name: str) -> str:
    return f"{state.id}:{name}"


def _hashed_settings() -> dict[str, str]:
    """Also checks them, so that a bad value is reported before anything starts."""
    kinds = (ModelSettings, WorkerSettings, EmbedderSettings, RecallSettings)
    for kind in kinds:
        load(kind)
    names = {f"REMORY_{field.upper()}" for kind in kinds for field in kind.model_fields} | {"REMORY_LOCAL_ENGINE"}
    names.remove("REMORY_SEARCH_DEADLINE_S")  # Only clients read it.
    return {name: hash_json(value) for name, value in _environment().items() if name in names and value}


def _environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)} | _QUIET
    # The services run in another folder.
    for name in ("REMORY_ACTOR", "REMORY_CHECKPOINT", "REMORY_EMBEDDER"):
        if environment.get(name) and Path(environment[name]).is_dir():
            environment[name] = str(Path(environment[name]).absolute())
    return environment


def _cause_in(log: Path) -> str:
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
    # Triton's last lines only say that a model failed; its first error says why. Python's last line does.
    ours = (
        line[found.start() :]
        for line in lines
        if (found := re.search(r"\b(Config|ModelMismatch|InvalidInput)Error: ", line))
    )
    others = (line for line in reversed(lines) if _ERROR_LINE.search(line))
    return f"{next(ours, None) or next(others, None) or ''.join(lines[-1:])}\nIts log is {log}"
