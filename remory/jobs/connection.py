"""Reaching Redis, directly and through Celery, with the same address, TLS and deadlines."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from redis import AuthenticationError, Redis, RedisError, Sentinel, UsernamePasswordCredentialProvider
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from remory.errors import ConfigError, UnavailableError
from remory.settings import ServiceSettings

if TYPE_CHECKING:
    pass

_CONNECT_TIMEOUT_S = 5


class _OneSentinel(Redis):
    def __repr__(self) -> str:
        """Quoted when no master is found. Redis's own lists every option of the connection."""
        return "sentinel {host}:{port}".format_map(self.get_connection_kwargs())


def open_redis(settings: ServiceSettings) -> Redis:
    """Connects on first use. A connection that the server has dropped is replaced once."""
    url = connection_url(settings)
    for name, path in tls_options(url).items():
        if name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile") and not Path(path).is_file():
            raise ConfigError(f"{name} in REMORY_REDIS_URL is not a file: {path}")
    options = {**socket_timeouts(settings), "decode_responses": True, "retry": Retry(NoBackoff(), 1)}
    if not settings.redis_sentinels:
        return Redis.from_url(url, **options)
    account = {key: value for key, value in parse_url(url).items() if key in ("username", "password", "db")}
    sentinel = Sentinel([])
    sentinel.sentinels = [
        _OneSentinel(host, port, **sentinel_options(settings, url)) for host, port in settings.sentinel_addresses
    ]
    master: Redis = sentinel.master_for(master_name(url), **account, **tls_options(url), **options)
    return master


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except AuthenticationError as error:
        raise ConfigError(f"Redis refused the password in REMORY_REDIS_URL: {error}") from None
    except RedisError as error:
        # Of the sentinels' errors, only the text is kept.
        if isinstance(error, MasterNotFoundError) and AuthenticationError.__name__ in str(error):
            raise ConfigError(f"a sentinel refused REMORY_REDIS_SENTINEL_PASSWORD: {error}") from None
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise ConfigError(f"Redis's certificate is not trusted: {error}") from None
        raise UnavailableError(f"Redis did not answer: {error}") from None


def socket_timeouts(settings: ServiceSettings) -> dict[str, Any]:
    timeout_s = settings.redis_timeout_s
    return {"socket_timeout": timeout_s, "socket_connect_timeout": min(_CONNECT_TIMEOUT_S, timeout_s)}


def master_name(url: str) -> str:
    # Not `hostname`, which lowers the case.
    return urlsplit(url).netloc.rpartition("@")[2].partition(":")[0]


def tls_options(url: str) -> dict[str, Any]:
    options = {key: value for key, value in parse_url(url).items() if key.startswith("ssl_")}
    return {"ssl": True, **options} if urlsplit(url).scheme == "rediss" else {}


def sentinel_options(settings: ServiceSettings, url: str) -> dict[str, Any]:
    secret = settings.redis_sentinel_password
    # Not `password`: Celery logs these options while no master is found, and redis-py need not mask them.
    account = UsernamePasswordCredentialProvider(password=secret.get_secret_value()) if secret else None
    return {
        "credential_provider": account,
        "retry": Retry(NoBackoff(), 0),
        **socket_timeouts(settings),
        **tls_options(url),
    }


def connection_url(settings: ServiceSettings) -> str:
    """With the account escaped, since Celery splits a URL at each `;` and then quotes the pieces in its errors."""
    parts = urlsplit(settings.require("redis_url"))
    account, at, address = parts.netloc.rpartition("@")
    account = ":".join(quote(unquote(each), safe="") for each in account.split(":", 1))
    return _verifying(parts._replace(netloc=f"{account}{at}{address}").geturl())


def _verifying(redis_url: str) -> str:
    """A TLS address that checks the certificate and its host name, unless it says outright not to.

    Left to itself, Celery accepts any certificate. The defaults go into the URL because kombu does not merge:
    one `ssl_` parameter there replaces the whole of `broker_use_ssl`.
    """
    parts = urlsplit(redis_url)
    if parts.scheme != "rediss":
        return redis_url
    options = {"ssl_cert_reqs": "required", **dict(parse_qsl(parts.query))}
    # Celery's spelling, which redis-py refuses.
    options["ssl_cert_reqs"] = options["ssl_cert_reqs"].removeprefix("CERT_").lower()
    if options["ssl_cert_reqs"] != "none":
        options.setdefault("ssl_check_hostname", "true")
    return parts._replace(query=urlencode(options)).geturl()
