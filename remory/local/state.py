"""What the local stack keeps in REMORY_HOME between commands."""

import os
import secrets
import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from remory.errors import ConfigError
from remory.settings import ServiceSettings, load

HOST = "127.0.0.1"
SERVICES = ("redis", "s3", "triton", "worker")
WORKER_NODE = "remory@local"
_PORTS = ("redis", "s3", "triton", "triton_http", "triton_metrics", "worker")
_secret = partial(secrets.token_hex, 16)


class StackState(BaseModel):
    id: str = Field(default_factory=_secret)
    """Labels the stack's processes."""
    redis_password: str = Field(default_factory=_secret)
    s3_access_key_id: str = Field(default_factory=partial(secrets.token_hex, 8))
    s3_secret_access_key: str = Field(default_factory=_secret)
    ports: dict[str, int] = Field(default_factory=dict)
    without_triton: str | None = None
    """Why the engine runs in the plain server, if it does."""
    without_engine: bool = False
    """Whether the stack has no engine at all, and so makes text-only memories."""
    start_id: str = ""
    """Differs from one start to the next."""
    settings: dict[str, str] = Field(default_factory=dict)
    """A hash of each model and worker setting that was set at the start, to notice a change."""

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValidationError:
            raise ConfigError(
                f"{path} is damaged; delete it, which keeps the stored sessions"
            ) from None

    def choose_ports(self) -> None:
        """Take the last run's ports where they are free, so that a client outlives a restart."""
        with ExitStack() as held:
            for name in _PORTS:
                probe = held.enter_context(socket.socket())
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind((HOST, self.ports.get(name, 0)))
                except OSError:
                    probe.bind((HOST, 0))
                probe.listen()
                self.ports[name] = probe.getsockname()[1]

    @property
    def running_services(self) -> tuple[str, ...]:
        """The names of the services that this stack runs while it is up."""
        return tuple(name for name in SERVICES if name != "triton" or not self.without_engine)

    def label(self, name: str) -> str:
        """Return the label that a service's processes carry."""
        return f"{self.id}:{name}"

    @property
    def services(self) -> ServiceSettings:
        return load(ServiceSettings, **self.connection())

    def address(self, name: str) -> str:
        return f"{HOST}:{self.ports[name]}"

    def connection(self) -> dict[str, Any]:
        """Return the values of the `ServiceSettings` that reach this stack."""
        engine = {} if self.without_engine else {"triton_url": self.address("triton")}
        return {
            "redis_url": f"redis://:{self.redis_password}@{self.address('redis')}/0",
            "s3_bucket": "remory",
            "s3_endpoint_url": f"http://{self.address('s3')}",
            "s3_region": "us-east-1",
            "s3_access_key_id": self.s3_access_key_id,
            "s3_secret_access_key": self.s3_secret_access_key,
            **engine,
        }


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, and that is never seen half written."""
    partial_file = path.with_suffix(".partial")
    with open(partial_file, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    partial_file.replace(path)
