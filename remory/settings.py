"""Settings, read from REMORY_* environment variables. docs/configuration.md explains each."""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self, TypeVar
from urllib.parse import parse_qsl, urlsplit

from pydantic import (
    ByteSize,
    Field,
    FilePath,
    HttpUrl,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from remory.errors import ConfigError
from remory.history.limits import MAX_BYTES

DEFAULT_ACTOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_QUEUE_LIMIT = 1000
DEFAULT_QUANTILE = 0.7


def _is_redis_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    has_database = bool(re.fullmatch(r"/?[0-9]*", parts.path))
    return parts.scheme in ("redis", "rediss") and has_address and has_database


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="REMORY_", env_ignore_empty=True, frozen=True)


class LocalSettings(Settings):
    """Where the local stack keeps its data, and how it starts."""

    home: Path = Field(default_factory=lambda: Path.home() / ".remory")
    cache: Path = Field(default_factory=lambda: Path.home() / ".cache" / "remory")
    local_engine: Literal["auto", "triton", "plain"] = "auto"
    start_timeout_s: PositiveFloat = 1800

    @field_validator("home", "cache")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @property
    def state_file(self) -> Path:
        return self.home / "stack.json"

    @property
    def connection_file(self) -> Path:
        """Holds the local stack's `ServiceSettings`, and exists only while the stack is up."""
        return self.home / "connection.json"


class ServiceSettings(Settings):
    """The tenant, the default of its requests, and how to reach Redis, S3 and Triton."""

    tenant: str = Field(default="default", min_length=1)
    queue_limit: PositiveInt | None = None
    soft_tokens: bool = True
    max_import_bytes: PositiveInt = 2_000_000_000
    redis_url: SecretStr | None = None
    redis_sentinels: str | None = Field(
        default=None, pattern=r"^[\w.-]+:\d{1,5}(, ?[\w.-]+:\d{1,5})*$"
    )
    redis_sentinel_password: SecretStr | None = None
    redis_timeout_s: PositiveFloat = 10
    s3_bucket: str | None = None
    s3_endpoint_url: str | None = None
    s3_region: str | None = None
    s3_access_key_id: str | None = None
    s3_secret_access_key: SecretStr | None = None
    s3_encryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    s3_kms_key_id: str | None = None
    s3_timeout_s: PositiveFloat = 30
    triton_url: str | None = None
    triton_timeout_s: PositiveFloat = 1800
    triton_tls: bool = False
    triton_ca_file: FilePath | None = None
    triton_cert_file: FilePath | None = None
    triton_key_file: FilePath | None = None

    @field_validator("redis_url")
    @classmethod
    def _is_redis(cls, url: SecretStr | None) -> SecretStr | None:
        if not url:
            return url
        if not _is_redis_url(url.get_secret_value()):
            raise ValueError(
                "must look like redis://[:password@]host[:port][/number], or the same with "
                "rediss://, and the password must be percent-encoded"
            )
        parts = urlsplit(url.get_secret_value())
        tls = {name: value for name, value in parse_qsl(parts.query) if name.startswith("ssl_")}
        if tls and parts.scheme != "rediss":
            raise ValueError("ssl_ options need rediss://")
        cert_reqs = tls.get("ssl_cert_reqs", "none").removeprefix("CERT_").lower()
        if cert_reqs not in ("required", "optional", "none"):
            raise ValueError("ssl_cert_reqs must be required, optional or none")
        return url

    @model_validator(mode="after")
    def _settings_come_together(self) -> Self:
        if (self.s3_access_key_id is None) != (self.s3_secret_access_key is None):
            raise ValueError(
                "set both REMORY_S3_ACCESS_KEY_ID and REMORY_S3_SECRET_ACCESS_KEY, or neither"
            )
        if (self.triton_cert_file is None) != (self.triton_key_file is None):
            raise ValueError(
                "set both REMORY_TRITON_CERT_FILE and REMORY_TRITON_KEY_FILE, or neither"
            )
        if (self.triton_ca_file or self.triton_cert_file) and not self.triton_tls:
            raise ValueError("Triton's certificate files need REMORY_TRITON_TLS=true")
        if self.s3_kms_key_id and self.s3_encryption in (None, "AES256"):
            raise ValueError("REMORY_S3_KMS_KEY_ID needs REMORY_S3_ENCRYPTION=aws:kms")
        return self

    @property
    def sentinel_addresses(self) -> list[tuple[str, int]]:
        if not self.redis_sentinels:
            return []
        addresses = (each.strip().partition(":") for each in self.redis_sentinels.split(","))
        return [(host, int(port)) for host, _, port in addresses]

    @property
    def is_configured(self) -> bool:
        """Whether any address is set. That rules out the local stack, so the two never mix."""
        return any((self.redis_url, self.s3_bucket, self.s3_endpoint_url, self.triton_url))

    def require(self, name: str) -> str:
        value = getattr(self, name)
        if value is None:
            raise ConfigError(f"REMORY_{name.upper()} is not set")
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


class ModelSettings(Settings):
    """What the engine loads, and on which device. A worker without one reads the actor's."""

    actor: str | None = None
    actor_revision: str | None = None
    checkpoint: str | None = None
    checkpoint_revision: str | None = None
    allow_other_actor: bool = False
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device_map: (
        Literal["auto", "balanced", "balanced_low_0", "sequential"] | dict[str, int | str] | None
    ) = None
    max_memory: dict[str, str] | None = None
    context_limit: int | None = Field(default=None, ge=64)
    chunk_tokens: PositiveInt = 1024
    blocks_per_batch: PositiveInt | None = None
    engine_cache_bytes: ByteSize = ByteSize(2**31)
    stall_timeout_s: PositiveFloat = 600


class WorkerSettings(Settings):
    """Retries, leases, retention, and who writes the summaries."""

    max_attempts: PositiveInt = 8
    retry_backoff_s: PositiveFloat = 2
    lease_s: float = Field(default=30, ge=1)
    job_timeout_s: PositiveInt = 7200
    drain_timeout_s: NonNegativeFloat | None = None
    sweep_interval_s: NonNegativeFloat = 15
    tidy_interval_s: NonNegativeFloat = 86_400
    keep_versions: PositiveInt | None = None
    idle_session_days: PositiveFloat | None = None
    collect_orphans: bool = True
    orphan_age_s: NonNegativeFloat = 7200
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = Field(default=None, ge=1, le=65535)
    allow_untrained: bool = False
    without_engine: bool = False
    soft_tokens: bool = True
    summary_source: Literal["auto", "endpoint", "actor", "extractive"] = "auto"
    summary_fallback: bool = True
    summary_fallback_on_error: bool = False
    summary_thinking: bool = True
    summary_max_tokens: PositiveInt = 8192
    summary_url: str | None = Field(default=None, pattern=r"^https?://")
    summary_model: str | None = None
    summary_api_key: SecretStr | None = None
    summary_context_tokens: PositiveInt | None = None
    summary_timeout_s: PositiveFloat = 600
    summary_extra_body: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _summariser_is_there(self) -> Self:
        if self.summary_source == "endpoint" and not self.summary_url:
            raise ValueError("REMORY_SUMMARY_SOURCE=endpoint needs REMORY_SUMMARY_URL")
        if self.summary_source == "actor" and self.without_engine:
            raise ValueError("REMORY_SUMMARY_SOURCE=actor cannot go with REMORY_WITHOUT_ENGINE")
        return self


class RecallSettings(Settings):
    """How search, indexing and research behave."""

    search_deadline_s: PositiveFloat = 1
    atom_quantile: float = Field(default=DEFAULT_QUANTILE, ge=0, le=1)
    index_busy_share: float = Field(default=0.02, gt=0, le=1)
    research_rounds: PositiveInt = 3
    research_memos: NonNegativeInt = 32


class EmbedderSettings(Settings):
    """Which sentence model serves search by meaning."""

    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    embedder_revision: str | None = None
    embedder_device: str = "cpu"

    @property
    def is_on(self) -> bool:
        return self.embedder.lower() not in ("off", "none", "false")


class GatewaySettings(Settings):
    """The HTTP API's keys and limits, and the proxy's upstream."""

    api_keys: SecretStr | None = None
    api_keys_file: Path | None = None
    max_body_bytes: int = Field(default=32_000_000, ge=1, le=MAX_BYTES)
    gateway_drain_s: PositiveInt = 25
    upstream_url: HttpUrl | None = None
    upstream_api_key: SecretStr | None = None
    upstream_timeout_s: PositiveFloat = 600
    upstream_context_tokens: PositiveInt | None = None
    upstream_actor_names: list[str] = Field(default_factory=list)
    upstream_chat_only: bool = False
    proxy_text_only: bool = False
    proxy_shadow: bool = False
    proxy_find_sessions: bool = False
    proxy_recall_rounds: int = Field(default=0, ge=0, le=16)
    proxy_threshold: PositiveInt | None = None
    proxy_budget: PositiveInt | None = None
    proxy_wait_s: NonNegativeFloat = 300
    proxy_cache_bytes: PositiveInt = 256_000_000

    @model_validator(mode="after")
    def _budget_is_below_threshold(self) -> Self:
        if self.proxy_budget and self.proxy_threshold and self.proxy_budget >= self.proxy_threshold:
            raise ValueError("REMORY_PROXY_BUDGET must be below REMORY_PROXY_THRESHOLD")
        return self


class IntakeSettings(Settings):
    """How long a worker takes no jobs while the engine is away."""

    engine_wait_s: NonNegativeFloat = 0


S = TypeVar("S", bound=Settings)


def load(kind: type[S], **overrides: Any) -> S:
    """Read settings from `overrides` and the environment, naming any that is wrong."""
    try:
        return kind(**overrides)
    except SettingsError as error:
        raise ConfigError(f"a REMORY_* setting is not valid JSON: {error}") from None
    except ValidationError as error:
        problems = (
            f"REMORY_{str(each['loc'][0]).upper()}: {each['msg']}" if each["loc"] else each["msg"]
            for each in error.errors()
        )
        # Not chained: pydantic's own message quotes the values, secrets included.
        raise ConfigError("; ".join(problems)) from None


def find_services(**overrides: Any) -> ServiceSettings:
    """Return the configured services, or else the running local stack's."""
    settings = load(ServiceSettings, **overrides)
    if settings.is_configured:
        return settings
    local = load(LocalSettings)
    try:
        connection = json.loads(local.connection_file.read_bytes())
    except FileNotFoundError:
        raise ConfigError(
            f"no stack is running in {local.home}: run `remory up`, "
            "or set REMORY_REDIS_URL and REMORY_S3_BUCKET"
        ) from None
    return load(ServiceSettings, **{**overrides, **connection})
