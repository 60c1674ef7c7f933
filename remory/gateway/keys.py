"""Bearer keys, and the tenant that each belongs to."""

import hashlib
import hmac
import json
import re
import time
from pathlib import Path

import structlog

from remory.errors import ConfigError
from remory.gateway.settings import GatewaySettings

_REREAD_S = 2
_KEY = re.compile(r"[!-~]+")
_log = structlog.get_logger(__name__)


class Keys:
    """The file is read again as it changes, so a mounted secret can be rotated without a restart."""

    def __init__(self, settings: GatewaySettings) -> None:
        given, self._file = settings.api_keys, settings.api_keys_file
        self._fixed = _parse(given.get_secret_value(), "REMORY_API_KEYS") if given else {}
        self._from_file = _read(self._file) if self._file else {}
        self._read_at = time.monotonic()
        self.are_required = bool(self._fixed or self._file)
        """It never changes, so emptying the file lets nobody in."""

    def __len__(self) -> int:
        return len(self._fixed | self._from_file)

    def tenant_of(self, key: str) -> str | None:
        """Digests have one length and each is compared, so the time taken says nothing about any key."""
        self._reread()
        given, found = _digest(key), None
        for digest, tenant in (self._fixed | self._from_file).items():
            if hmac.compare_digest(given, digest):
                found = tenant
        return found

    def _reread(self) -> None:
        if not self._file or time.monotonic() - self._read_at < _REREAD_S:
            return
        self._read_at = time.monotonic()
        try:
            self._from_file = _read(self._file)
        except ConfigError as error:
            _log.error("earlier keys kept", error=str(error))


def _read(path: Path) -> dict[bytes, str]:
    try:
        return _parse(path.read_bytes(), "REMORY_API_KEYS_FILE")
    except OSError as error:
        raise ConfigError(f"REMORY_API_KEYS_FILE cannot be read: {error.strerror}") from None


def _parse(text: str | bytes, source: str) -> dict[bytes, str]:
    """No error quotes the text."""
    try:
        tenants = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{source} is not JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError):
        tenants = None
    if not isinstance(tenants, dict) or not all(isinstance(tenant, str) and tenant for tenant in tenants.values()):
        raise ConfigError(f'{source} must hold a JSON object of key to tenant, such as {{"a-long-key": "acme"}}')
    if not all(map(_KEY.fullmatch, tenants)):
        raise ConfigError(f"each key in {source} must be printable ASCII without spaces, and not empty")
    return {_digest(key): tenant for key, tenant in tenants.items()}


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
