"""JSON replies. Errors have OpenAI's shape or Anthropic's, which clients can already read."""

import json
import math
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from remory.errors import (
    HistoryMismatchError,
    InvalidInputError,
    ModelMismatchError,
    QueueFullError,
    RemoryError,
    SessionDeletedError,
    SessionExistsError,
    TooLateError,
    UnavailableError,
)
from remory.gateway.protocols.messages.protocol import MESSAGES
from remory.gateway.protocols.responses.protocol import RESPONSES

_STATUSES: dict[type[Exception], int] = {
    HistoryMismatchError: 409,
    ModelMismatchError: 409,
    SessionExistsError: 409,
    TooLateError: 409,
    InvalidInputError: 422,
    SessionDeletedError: 404,
    QueueFullError: 429,
    UnavailableError: 503,
}
_RETRY_AFTER_S = 5
_MOST_PROBLEMS = 5
_MEANINGS = {
    400: "The body cannot be parsed",
    401: "No key, or a wrong one",
    404: "The tenant has no such thing",
    409: "The memory is of another history or model, the id is taken, or the job has ended",
    413: "The body is past the limit",
    422: "The request is at fault",
    429: "Too many unfinished jobs. Retry-After says when to try again",
    502: "The upstream did not answer",
    503: "S3 or Redis did not answer. The request is safe to repeat",
}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Write ASCII, because a history may hold half an emoji, which UTF-8 cannot."""
        return json.dumps(content, separators=(",", ":")).encode()


class ErrorDetail(BaseModel):
    message: str
    type: str
    code: int


class Error(BaseModel):
    error: ErrorDetail


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe error statuses for a route's part of the OpenAPI document."""
    return {status: {"model": Error, "description": _MEANINGS[status]} for status in statuses}


class _Refusal(Json):
    """An error of ours, in the shape that the route's clients read."""

    def __init__(self, error: dict[str, Any], headers: Mapping[str, str] | None) -> None:
        super().__init__({"error": error}, error["code"], headers)
        self._message = error["message"]
        self._given_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"].removeprefix("/v1/").partition("/")[0]
        protocol = next((each for each in (RESPONSES, MESSAGES) if each.route == route), None)
        if protocol is None:
            await super().__call__(scope, receive, send)
            return
        # Neither protocol has 422.
        status = 400 if self.status_code == 422 else self.status_code
        response = Json(protocol.error(status, self._message), status, self._given_headers)
        await response(scope, receive, send)


def refusal(
    status: int, message: str, headers: Mapping[str, str] | None = None, kind: str | None = None
) -> Json:
    kind = kind or HTTPStatus(status).phrase.replace(" ", "")
    return _Refusal({"message": message, "type": kind, "code": status}, headers)


def status_of(error: RemoryError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def problems_in(error: RequestValidationError) -> str:
    """FastAPI's own reply repeats the input, which may be a whole history."""
    problems = []
    for each in error.errors()[:_MOST_PROBLEMS]:
        location = ".".join(str(part) for part in each["loc"])
        problems.append(f"{location}: {each['msg']}")
    return "; ".join(problems)


def explain_errors(app: FastAPI) -> None:
    @app.exception_handler(RemoryError)
    async def _ours(_: Request, error: RemoryError) -> Json:
        headers = {}
        if isinstance(error, UnavailableError):
            headers["Retry-After"] = str(math.ceil(getattr(error, "retry_after_s", _RETRY_AFTER_S)))
        return refusal(status_of(error), str(error), headers, type(error).__name__)

    @app.exception_handler(HTTPException)
    async def _of_http(_: Request, error: HTTPException) -> Json:
        return refusal(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def _of_schema(_: Request, error: RequestValidationError) -> Json:
        return refusal(422, problems_in(error), kind=InvalidInputError.__name__)

    @app.exception_handler(Exception)
    async def _unexpected(_: Request, error: Exception) -> Json:
        return refusal(
            500, f"the gateway failed with {type(error).__name__}; its log has the details"
        )
