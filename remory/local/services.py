"""The command and environment with which each of the local stack's services is started."""

import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from remory.local import programs
from remory.local.state import HOST, WORKER_NODE, StackState, write_private
from remory.settings import LocalSettings

_SHARED_MEMORY = Path("/dev/shm")
_NVIDIA_DEVICE = Path("/dev/nvidiactl")

Launch = tuple[list[object], dict[str, str]]
"""A command, and what it adds to the environment."""


@dataclass(frozen=True)
class Services:
    settings: LocalSettings
    state: StackState

    @property
    def _shared_memory_prefix(self) -> str:
        return f"remory_{self.state.id[:8]}_"

    def remove_leftovers(self) -> None:
        """Remove Triton's links, and the shared memory that it leaves behind if it is killed."""
        for path in _SHARED_MEMORY.glob(f"{self._shared_memory_prefix}*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def fetch_programs(self, report: Callable[[str], None]) -> None:
        for program in ("redis-server", "minio"):
            programs.fetch_unless_present(program, self.settings.cache, report)

    def launch(self, name: str) -> Launch:
        if name == "redis":
            return self._redis(programs.path_of("redis-server", self.settings.cache))
        if name == "s3":
            return self._minio(programs.path_of("minio", self.settings.cache))
        if name == "triton":
            return self._plain_engine() if self.state.without_triton else self._triton()
        return self._worker()

    def _redis(self, program: Path) -> Launch:
        data = self.settings.home / "redis"
        data.mkdir(mode=0o700, exist_ok=True)
        # In a file, since any user can read a command line.
        write_private(data / "redis.conf", f"requirepass {self.state.redis_password}\n")
        network = ["--bind", HOST, "--port", self.state.ports["redis"]]
        storage = ["--dir", data, "--save", "", "--appendonly", "yes"]
        # Redis would write its title over its environment, which holds the label we find it by.
        return [program, data / "redis.conf", *network, *storage, "--set-proc-title", "no"], {}

    def _minio(self, program: Path) -> Launch:
        data = self.settings.home / "s3"
        data.mkdir(mode=0o700, exist_ok=True)
        options = [
            "--quiet",
            "--address",
            self.state.address("s3"),
            "--certs-dir",
            self.settings.home / "certs",
        ]
        return [program, "server", *options, data], {
            "MINIO_ROOT_USER": self.state.s3_access_key_id,
            "MINIO_ROOT_PASSWORD": self.state.s3_secret_access_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def _triton(self) -> Launch:
        # Triton puts both folders into a shell command unquoted, and hangs on a space in them.
        links = Path(tempfile.mkdtemp(prefix=self._shared_memory_prefix, dir=_SHARED_MEMORY))
        ports = self.state.ports
        command: list[object] = [
            programs.prepare_triton(links),
            f"--model-repository={links}/models",
            f"--backend-directory={links}/backends",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory_prefix}",
            *(f"--{api}-address={HOST}" for api in ("grpc", "http", "metrics")),
            f"--grpc-port={ports['triton']}",
            f"--http-port={ports['triton_http']}",
            f"--metrics-port={ports['triton_metrics']}",
            f"--allow-gpu-metrics={str(_NVIDIA_DEVICE.exists()).lower()}",
            "--disable-auto-complete-config",
            "--exit-timeout-secs=5",
        ]
        libraries = [
            sysconfig.get_config_var("LIBDIR"),
            f"{sys.base_prefix}/lib",
            os.environ.get("LD_LIBRARY_PATH"),
        ]
        return command, {
            # The stub takes its packages from the first python3 on PATH.
            "PATH": os.pathsep.join(
                [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
            ),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        }

    def _plain_engine(self) -> Launch:
        return [sys.executable, "-m", "remory.local.plain_engine", self.state.address("triton")], {}

    def _worker(self) -> Launch:
        celery = [sys.executable, "-m", "celery", "--quiet", "--app", "worker.app", "worker"]
        options = ["--concurrency=2", "--loglevel=INFO", f"--hostname={WORKER_NODE}"]
        environment = {
            f"REMORY_{name.upper()}": value for name, value in self.state.connection().items()
        }
        environment["REMORY_METRICS_PORT"] = os.environ.get("REMORY_METRICS_PORT") or str(
            self.state.ports["worker"]
        )
        return [
            *celery,
            *options,
            "--without-gossip",
            "--without-mingle",
            "--without-heartbeat",
        ], environment
