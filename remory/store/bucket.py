"""The few S3 operations that we need, with S3's faults turned into ours."""

import random
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConnectionError,
    CredentialRetrievalError,
    HTTPClientError,
    IncompleteReadError,
    NoCredentialsError,
    TokenRetrievalError,
)

from remory.errors import ConfigError, UnavailableError
from remory.settings import ServiceSettings

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ObjectTypeDef

_CONFLICT_TRIES = 5
_FIRST_CONFLICT_PAUSE_S = 0.1
_DELETES_AT_ONCE = 1000
_TEMPORARY_CODE = re.compile(
    "RequestTimeout|Throttl|KMSInternal|DependencyTimeout|IDPCommunication"
)
_CREDENTIAL_CODES = (
    *("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"),
    *("RequestTimeTooSkewed", "RequestExpired"),
)
_CREDENTIAL_ERRORS = (NoCredentialsError, CredentialRetrievalError, TokenRetrievalError)
_STILL_EXPIRED = "credentials are still expired"


class CredentialsError(UnavailableError, ConfigError):
    """Credentials are missing or have expired, or the clock is off. Any of these may pass."""


class Bucket:
    """Every method raises `UnavailableError` if a retry may help, and else `ConfigError`."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.name = settings.require("s3_bucket")
        self._settings = settings
        encryption = {
            "ServerSideEncryption": settings.s3_encryption,
            "SSEKMSKeyId": settings.s3_kms_key_id,
        }
        self._write_options: dict[str, Any] = {
            key: value for key, value in encryption.items() if value
        }
        self._lacks_credentials = False
        with self._translated_errors():
            self._s3 = _new_client(settings)

    def create_if_missing(self) -> None:
        with self._translated_errors():
            names = [bucket["Name"] for bucket in self._s3.list_buckets()["Buckets"]]
            if self.name not in names:
                self._s3.create_bucket(Bucket=self.name)

    def get(self, key: str, most_bytes: int | None = None) -> bytes | None:
        """Return an object, or only its beginning, or None if there is no such key."""
        options: dict[str, Any] = {"Range": f"bytes=0-{most_bytes - 1}"} if most_bytes else {}
        with self._translated_errors():
            try:
                return self._s3.get_object(Bucket=self.name, Key=key, **options)["Body"].read()
            except ClientError as error:
                # 416: an empty object has no beginning.
                if _status(error) == 416:
                    return b""
                if _code(error) == "NoSuchKey":
                    return None
                raise

    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless its key is taken. Of racing writers, exactly one gets True."""
        with self._translated_errors():
            for number in range(_CONFLICT_TRIES):
                if number:
                    time.sleep(_FIRST_CONFLICT_PAUSE_S * 2 ** (number - 1) * random.uniform(0.5, 1))
                try:
                    self._s3.put_object(
                        Bucket=self.name, Key=key, Body=data, IfNoneMatch="*", **self._write_options
                    )
                except ClientError as error:
                    if _status(error) == 412:
                        return False
                    # 409: another write to this key is in flight, and it may yet fail.
                    if _status(error) != 409:
                        raise
                else:
                    return True
        raise UnavailableError(f"S3 kept reporting conflicting writes to {key}")

    def mend(self, key: str, data: bytes) -> None:
        """Overwrite a damaged object with the content that its name demands.

        No other object is ever overwritten.
        """
        with self._translated_errors():
            self._s3.put_object(Bucket=self.name, Key=key, Body=data, **self._write_options)

    def delete(self, key: str) -> None:
        with self._translated_errors():
            self._s3.delete_object(Bucket=self.name, Key=key)

    def delete_all(self, keys: Iterable[str]) -> None:
        remaining = iter(keys)
        while batch := list(islice(remaining, _DELETES_AT_ONCE)):
            with self._translated_errors():
                answer = self._s3.delete_objects(
                    Bucket=self.name,
                    Delete={"Objects": [{"Key": key} for key in batch], "Quiet": True},
                )
            for failure in answer.get("Errors", ()):
                kind = ConfigError if failure["Code"] == "AccessDenied" else UnavailableError
                raise kind(f"S3 did not delete {failure['Key']}: {failure['Code']}")

    def first_key(self, prefix: str) -> str | None:
        return next(self.keys(prefix, page_size=1), None)

    def keys(self, prefix: str, page_size: int = 1000) -> Iterator[str]:
        return (key for key, _ in self.dated_keys(prefix, page_size))

    def dated_keys(self, prefix: str, page_size: int = 1000) -> Iterator[tuple[str, datetime]]:
        return ((item["Key"], item["LastModified"]) for item in self._listed(prefix, page_size))

    def etags(self, prefix: str) -> dict[str, str]:
        """Return each key's ETag, which changes with the object's content."""
        return {item["Key"]: item["ETag"].strip('"') for item in self._listed(prefix, 1000)}

    def folders(self, prefix: str, after: str = "") -> Iterator[str]:
        """List the folders under `prefix`. With `after`, the server skips those before that one."""
        options: dict[str, Any] = {"StartAfter": after} if after else {}
        with self._translated_errors():
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=prefix, Delimiter="/", **options
            )
            for page in pages:
                yield from (item["Prefix"] for item in page.get("CommonPrefixes", ()))

    def _listed(self, prefix: str, page_size: int) -> Iterator["ObjectTypeDef"]:
        with self._translated_errors():
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=prefix, PaginationConfig={"PageSize": page_size}
            )
            for page in pages:
                yield from page.get("Contents", ())

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            if self._lacks_credentials:
                # A client looks for credentials only as it is made, and they may have come since.
                self._s3 = _new_client(self._settings)
                self._lacks_credentials = False
            yield
        except (*_CREDENTIAL_ERRORS, RuntimeError) as error:
            if isinstance(error, RuntimeError) and _STILL_EXPIRED not in str(error):
                raise
            self._lacks_credentials = True
            raise CredentialsError(f"S3 bucket {self.name!r}: {error}") from error
        except ClientError as error:
            if _code(error) in _CREDENTIAL_CODES:
                self._lacks_credentials = True
                raise CredentialsError(f"S3 bucket {self.name!r}: {error}") from error
            kind = UnavailableError if _is_temporary(error) else ConfigError
            raise kind(f"S3 bucket {self.name!r}: {error}") from error
        except (ConnectionError, HTTPClientError, IncompleteReadError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigError(f"S3's certificate is not trusted: {error}") from error
            raise UnavailableError(f"S3 did not answer: {error}") from error
        except BotoCoreError as error:
            raise ConfigError(f"S3 bucket {self.name!r}: {error}") from error


def _new_client(settings: ServiceSettings) -> "S3Client":
    secret = settings.s3_secret_access_key
    try:
        return boto3.Session().client(
            "s3",
            endpoint_url=settings.s3_endpoint_url,
            region_name=settings.s3_region,
            aws_access_key_id=settings.s3_access_key_id,
            aws_secret_access_key=secret.get_secret_value() if secret else None,
            config=_client_config(settings),
        )
    except ValueError as error:
        raise ConfigError(
            f"REMORY_S3_ENDPOINT_URL or REMORY_S3_REGION is invalid: {error}"
        ) from error


def _client_config(settings: ServiceSettings) -> Config:
    endpoint = settings.s3_endpoint_url
    is_local = endpoint is not None and urlsplit(endpoint).hostname == "127.0.0.1"
    return Config(
        connect_timeout=min(5, settings.s3_timeout_s),
        read_timeout=settings.s3_timeout_s,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=32,
        # Every object is checked against a hash of our own.
        response_checksum_validation="when_required",
        s3={"addressing_style": "path" if endpoint else "auto"},
        proxies={} if is_local else None,
    )


def _is_temporary(error: ClientError) -> bool:
    status = _status(error)
    return status >= 500 or status in (408, 429) or bool(_TEMPORARY_CODE.search(_code(error)))


def _status(error: ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or ""
