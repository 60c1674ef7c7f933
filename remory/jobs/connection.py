"""Reaching Redis: its address, TLS, Sentinel and deadlines, and its faults turned into ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from redis import (
    AuthenticationError,
    Redis,
    RedisError,
    Sentinel,
    UsernamePasswordCredentialProvider,
)
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from remory.errors import ConfigError, UnavailableError
from remory.settings import ServiceSettings

_CONNECT_TIMEOUT_S = 5
_TLS_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_ACCOUNT_OPTIONS = ("username", "password", "db")


class _SentinelClient(Redis):
    def __repr__(self) -> str:
        """Errors quote this when no master is found. The default lists every option."""
        return "sentinel {host}:{port}".format_map(self.get_connection_kwargs())


def open_redis(settings: ServiceSettings) -> Redis:
    """Return a client that connects on first use, and replaces a dropped connection once."""
    url = connection_url(settings)
    tls = tls_options(url)
    for name, path in tls.items():
        if name in _TLS_FILE_OPTIONS and not Path(path).is_file():
            raise ConfigError(f"{name} in REMORY_REDIS_URL is not a file: {path}")
    options = {
        **socket_timeouts(settings),
        "decode_responses": True,
        "retry": Retry(NoBackoff(), 1),
    }
    if not settings.redis_sentinels:
        return Redis.from_url(url, **options)

    account = {key: value for key, value in parse_url(url).items() if key in _ACCOUNT_OPTIONS}
    sentinel = Sentinel([])
    sentinel.sentinels = [
        _SentinelClient(host, port, **sentinel_options(settings, url))
        for host, port in settings.sentinel_addresses
    ]
    master: Redis = sentinel.master_for(master_name(url), **account, **tls, **options)
    return master


@contextmanager
def translated_errors() -> Iterator[None]:
    """Raise Redis's faults as `ConfigError`, or as `UnavailableError` if a retry may help."""
    try:
        yield
    except AuthenticationError as error:
        raise ConfigError(f"Redis refused the password in REMORY_REDIS_URL: {error}") from None
    except RedisError as error:
        # redis-py keeps only the text of the sentinels' errors.
        if isinstance(error, MasterNotFoundError) and AuthenticationError.__name__ in str(error):
            raise ConfigError(
                f"a sentinel refused REMORY_REDIS_SENTINEL_PASSWORD: {error}"
            ) from None
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise ConfigError(f"Redis's certificate is not trusted: {error}") from None
        raise UnavailableError(f"Redis did not answer: {error}") from None


def connection_url(settings: ServiceSettings) -> str:
    """Return REMORY_REDIS_URL in a form that redis-py and Celery read alike."""
    parts = urlsplit(settings.require("redis_url"))
    account, at_sign, address = parts.netloc.rpartition("@")
    # Celery splits a URL at each `;`, and then quotes the pieces of a password in its errors.
    escaped = ":".join(quote(unquote(each), safe="") for each in account.split(":", 1))
    return _with_certificate_check(parts._replace(netloc=f"{escaped}{at_sign}{address}").geturl())


def socket_timeouts(settings: ServiceSettings) -> dict[str, Any]:
    return {
        "socket_timeout": settings.redis_timeout_s,
        "socket_connect_timeout": min(_CONNECT_TIMEOUT_S, settings.redis_timeout_s),
    }


def master_name(url: str) -> str:
    """Return the name that the sentinels know the master by, which is the URL's host."""
    # Not `hostname`, which lowers the case.
    address = urlsplit(url).netloc.rpartition("@")[2]
    return address.partition(":")[0]


def tls_options(url: str) -> dict[str, Any]:
    options = {key: value for key, value in parse_url(url).items() if key.startswith("ssl_")}
    return {"ssl": True, **options} if urlsplit(url).scheme == "rediss" else {}


def sentinel_options(settings: ServiceSettings, url: str) -> dict[str, Any]:
    """Return the options for reaching a sentinel, as opposed to the master."""
    account = None
    if settings.redis_sentinel_password:
        # Not the `password` option: Celery logs these options while no master is found.
        password = settings.redis_sentinel_password.get_secret_value()
        account = UsernamePasswordCredentialProvider(password=password)
    return {
        "credential_provider": account,
        "retry": Retry(NoBackoff(), 0),
        **socket_timeouts(settings),
        **tls_options(url),
    }


def _with_certificate_check(url: str) -> str:
    """Make a TLS address check the certificate and its host name, unless it says not to.

    Left to itself, Celery accepts any certificate. The defaults go into the URL because kombu does
    not merge: one `ssl_` parameter there replaces the whole of `broker_use_ssl`.
    """
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return url
    options = {"ssl_cert_reqs": "required", **dict(parse_qsl(parts.query))}
    # CERT_REQUIRED is Celery's spelling, which redis-py refuses.
    options["ssl_cert_reqs"] = options["ssl_cert_reqs"].removeprefix("CERT_").lower()
    if options["ssl_cert_reqs"] != "none":
        options.setdefault("ssl_check_hostname", "true")
    return parts._replace(query=urlencode(options)).geturl()
