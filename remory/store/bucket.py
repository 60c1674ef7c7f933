"""The few S3 operations that we need, with S3's faults turned into ours."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConnectionError,
    HTTPClientError,
    IncompleteReadError,
)

from remory.errors import ConfigError, UnavailableError
from remory.settings import ServiceSettings

_CONFLICT_TRIES = 5
_DELETES_AT_ONCE = 1000


class Bucket:
    """Every method raises `UnavailableError` if a retry may help, and else `ConfigError`."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.name = settings.require("s3_bucket")
        endpoint = settings.s3_endpoint_url
        secret = settings.s3_secret_access_key
        encryption = {
            "ServerSideEncryption": settings.s3_encryption,
            "SSEKMSKeyId": settings.s3_kms_key_id,
        }
        self._write_options: dict[str, Any] = {
            key: value for key, value in encryption.items() if value
        }
        with self._translated_errors():
            try:
                self._s3 = boto3.Session().client(
                    "s3",
                    endpoint_url=endpoint,
                    region_name=settings.s3_region,
                    aws_access_key_id=settings.s3_access_key_id,
                    aws_secret_access_key=secret.get_secret_value() if secret else None,
                    config=_client_config(settings),
                )
            except ValueError as error:
                raise ConfigError(
                    f"REMORY_S3_ENDPOINT_URL or REMORY_S3_REGION is invalid: {error}"
                ) from error

    def create_if_missing(self) -> None:
        with self._translated_errors():
            names = [bucket["Name"] for bucket in self._s3.list_buckets()["Buckets"]]
            if self.name not in names:
                self._s3.create_bucket(Bucket=self.name)

    def get(self, key: str) -> bytes | None:
        with self._translated_errors():
            try:
                return self._s3.get_object(Bucket=self.name, Key=key)["Body"].read()
            except self._s3.exceptions.NoSuchKey:
                return None

    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless its key is taken. Of racing writers, exactly one gets True."""
        with self._translated_errors():
            for _ in range(_CONFLICT_TRIES):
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
        with self._translated_errors():
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=prefix, PaginationConfig={"PageSize": page_size}
            )
            for page in pages:
                yield from (
                    (item["Key"], item["LastModified"]) for item in page.get("Contents", ())
                )

    def folders(self, prefix: str) -> Iterator[str]:
        with self._translated_errors():
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=prefix, Delimiter="/"
            )
            for page in pages:
                yield from (item["Prefix"] for item in page.get("CommonPrefixes", ()))

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            kind = UnavailableError if _is_temporary(error) else ConfigError
            raise kind(f"S3 bucket {self.name!r}: {error}") from error
        except (ConnectionError, HTTPClientError, IncompleteReadError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigError(f"S3's certificate is not trusted: {error}") from error
            raise UnavailableError(f"S3 did not answer: {error}") from error
        except BotoCoreError as error:
            raise ConfigError(f"S3 bucket {self.name!r}: {error}") from error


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
    return status >= 500 or status in (408, 429) or _code(error) == "RequestTimeout"


def _status(error: ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def _code(error: ClientError) -> str | None:
    return error.response.get("Error", {}).get("Code")
