"""The gateway's settings. docs/api.md and docs/integrations.md explain each."""

from pathlib import Path
from typing import Self

from pydantic import Field, HttpUrl, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr, model_validator

from remory.history.limits import MAX_BYTES
from remory.settings import Settings


class GatewaySettings(Settings):
    api_keys: SecretStr | None = None
    api_keys_file: Path | None = None
    max_body_bytes: int = Field(default=32_000_000, ge=1, le=MAX_BYTES)
    gateway_drain_s: PositiveInt = 25
    upstream_url: HttpUrl | None = None
    upstream_api_key: SecretStr | None = None
    upstream_timeout_s: PositiveFloat = 600
    upstream_context_tokens: PositiveInt | None = None
    upstream_actor_names: list[str] = Field(default_factory=list)
    proxy_text_only: bool = False
    proxy_threshold: PositiveInt | None = None
    proxy_budget: PositiveInt | None = None
    proxy_wait_s: NonNegativeFloat = 300
    proxy_cache_bytes: PositiveInt = 256_000_000

    @model_validator(mode="after")
    def _budget_is_below_threshold(self) -> Self:
        if self.proxy_budget and self.proxy_threshold and self.proxy_budget >= self.proxy_threshold:
            raise ValueError("REMORY_PROXY_BUDGET must be below REMORY_PROXY_THRESHOLD")
        return self
