"""What every request passes before its body is parsed: its key's check, and the size limits."""

import hashlib
import hmac
import ipaddress
import json
import re
import time
from pathlib import Path
from typing import NamedTuple

import structlog
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remory.errors import ConfigError, InvalidInputError
from remory.gateway import metrics
from remory.gateway.responses import refusal
from remory.history.json_size import check_values
from remory.history.limits import MAX_VALUES
from remory.settings import GatewaySettings, ServiceSettings

_REREAD_S = 2
_PRINTABLE_ASCII = re.compile(r"[!-~]+")
_OPEN_PATHS = ("/healthz", "/readyz", "/metrics", "/docs", "/openapi.json")
_CONSOLE_PATH = re.compile("/|/console(/.*)?", re.DOTALL)
_IMPORT_PATH = re.compile("/v1/sessions/[^/]+/import")
_MOST_FORM_BYTES = 64_000
_METHODS = ("GET", "POST", "DELETE")
_log = structlog.get_logger(__name__)


class Keys:
    """Bearer keys, and the tenant that each belongs to.

    The file is read again as it changes, so a mounted secret can be rotated without a restart.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        given = settings.api_keys
        self._file = settings.api_keys_file
        self._fixed = _parse(given.get_secret_value(), "REMORY_API_KEYS") if given else {}
        self._from_file = _read(self._file) if self._file else {}
        self._read_at = time.monotonic()
        self.are_required = bool(self._fixed or self._file)
        """It never changes, so emptying the file lets nobody in."""

    def __len__(self) -> int:
        return len(self._fixed | self._from_file)

    def tenant_of(self, key: str) -> str | None:
        """Return the key's tenant, or None for an unknown key."""
        self._reread()
        given = _digest(key)
        found = None
        # Digests have one length and all are compared, so the time taken reveals nothing of a key.
        for digest, tenant in (self._fixed | self._from_file).items():
            if hmac.compare_digest(given, digest):
                found = tenant
        return found

    def ticket_for(self, key: str, expires_at: int) -> str:
        """Return proof of a key, for a cookie. It is no key, and ends when its key is removed."""
        return _ticket(_digest(key), str(expires_at))

    def tenant_of_ticket(self, ticket: str) -> str | None:
        self._reread()
        expires_at = ticket.partition(".")[0]
        if not re.fullmatch("[0-9]{1,12}", expires_at) or int(expires_at) < time.time():
            return None
        for digest, tenant in (self._fixed | self._from_file).items():
            if hmac.compare_digest(ticket.encode(), _ticket(digest, expires_at).encode()):
                return tenant
        return None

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
    """Return each tenant by its key's digest. No error quotes the text, which is secret."""
    try:
        tenants = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{source} is not JSON at {where}: {error.msg}") from None
    except (ValueError, RecursionError):
        tenants = None
    if not isinstance(tenants, dict) or not all(
        isinstance(tenant, str) and tenant for tenant in tenants.values()
    ):
        raise ConfigError(
            f'{source} must hold a JSON object of key to tenant, such as {{"a-long-key": "acme"}}'
        )
    if not all(_PRINTABLE_ASCII.fullmatch(key) for key in tenants):
        raise ConfigError(
            f"each key in {source} must be printable ASCII without spaces, and not empty"
        )
    return {_digest(key): tenant for key, tenant in tenants.items()}


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _ticket(digest: bytes, expires_at: str) -> str:
    return f"{expires_at}.{hmac.digest(digest, expires_at.encode(), 'sha256').hex()}"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def callers_key(headers: Headers) -> str:
    """Return the bearer key, or else the one in the header that Anthropic's clients use."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()


class _BodyLimit(NamedTuple):
    max_bytes: int
    name: str
    is_json: bool

    @property
    def complaint(self) -> str:
        return f"the body is larger than {self.name}, which is {self.max_bytes:,}"


class Guard:
    """Checks and counts every request, so a new route needs a key by default.

    It is middleware and not a dependency, because FastAPI reads a body before it runs those.
    """

    def __init__(
        self, app: ASGIApp, keys: Keys, services: ServiceSettings, max_body_bytes: int
    ) -> None:
        self._app = app
        self._keys = keys
        self._services = services
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # Routes match the path as it was sent, so an escaped slash stays within a session's id.
        scope["path"] = scope["raw_path"].decode("latin-1")
        started = time.monotonic()
        status = 500

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with metrics.IN_FLIGHT.track_inprogress():
                limit = self._limit_at(scope["path"])
                handler = self._refusal(scope, limit) or self._app
                await handler(scope, _limited(receive, limit), send_noting_status)
        except ClientDisconnect:
            status = 499
        finally:
            _record(scope, status, time.monotonic() - started)

    def _limit_at(self, path: str) -> _BodyLimit:
        if _IMPORT_PATH.fullmatch(path):
            return _BodyLimit(self._services.max_import_bytes, "REMORY_MAX_IMPORT_BYTES", False)
        if _CONSOLE_PATH.fullmatch(path):
            return _BodyLimit(_MOST_FORM_BYTES, "a form's limit", False)
        return _BodyLimit(self._max_body_bytes, "REMORY_MAX_BODY_BYTES", True)

    def _refusal(self, scope: Scope, limit: _BodyLimit) -> ASGIApp | None:
        """Return the reply that refuses the request, or else note its tenant in the scope."""
        headers = Headers(scope=scope)
        if scope["path"] not in _OPEN_PATHS:
            if self._keys.are_required:
                tenant = self._keys.tenant_of(callers_key(headers))
            elif _is_local_request(headers):
                tenant = self._services.tenant
            else:
                message = "without REMORY_API_KEYS, only requests to and from localhost are served"
                return refusal(403, message)
            # The console also takes a cookie, and asks for a key itself.
            if tenant is not None:
                scope.setdefault("state", {})["tenant"] = tenant
            elif not _CONSOLE_PATH.fullmatch(scope["path"]):
                message = "send a valid key as `Authorization: Bearer KEY`"
                return refusal(401, message, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > limit.max_bytes:
            return refusal(413, limit.complaint)
        return None


def _limited(receive: Receive, limit: _BodyLimit) -> Receive:
    """Count a body's bytes as they come, and its values before the route gets its end."""
    num_bytes = 0
    chunks: list[bytes] = []

    async def receive_within_limit() -> Message:
        nonlocal num_bytes
        message = await receive()
        if message["type"] != "http.request":
            return message
        num_bytes += len(message.get("body", b""))
        if num_bytes > limit.max_bytes:
            raise HTTPException(413, limit.complaint)
        if not limit.is_json:
            return message
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            # A value takes at least a byte, so most bodies need no counting.
            if num_bytes > MAX_VALUES:
                await run_in_threadpool(_check_body, chunks)
            # This function lives for as long as the reply streams.
            chunks.clear()
        return message

    return receive_within_limit


def _check_body(chunks: list[bytes]) -> None:
    try:
        check_values(b"".join(chunks), "the body")
    except InvalidInputError as error:
        # FastAPI rewords any other error that is raised while it reads a body.
        raise HTTPException(413, str(error)) from error


def _is_local_request(headers: Headers) -> bool:
    # Any web page can make a browser call loopback, directly or under a name of its own.
    addresses = [headers.get("host", ""), *headers.getlist("origin")]
    return all(is_loopback(_host_in(address)) for address in addresses)


def _host_in(address: str) -> str:
    authority = address.rpartition("://")[2]
    if authority.startswith("["):
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0]


def _record(scope: Scope, status: int, seconds: float) -> None:
    # The route's pattern and not the URL, which may hold a search query.
    route = getattr(scope.get("route"), "path", "other")
    method = scope["method"] if scope["method"] in _METHODS else "other"
    metrics.REQUESTS.labels(method, route, status).inc()
    metrics.SECONDS.labels(route).observe(seconds)
    if scope["path"] not in _OPEN_PATHS:
        tenant = scope.get("state", {}).get("tenant")
        _log.info(
            "request",
            method=method,
            route=route,
            status=status,
            tenant=tenant,
            seconds=round(seconds, 3),
        )
