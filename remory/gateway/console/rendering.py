"""Turning templates into pages. Histories hold web pages and scripts, so all text is escaped."""

import re
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import cache
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import structlog
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from markupsafe import Markup, escape
from starlette.exceptions import HTTPException

from remory.errors import RemoryError
from remory.gateway.responses import problems_in, status_of
from remory.history.messages import valid_unicode
from remory.store.keys import safe_name

if TYPE_CHECKING:
    from jinja2 import Environment

ROOT = "/console"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With no referrer at all, a browser would also hide the origin of our own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_POSITION = re.compile(r"(?:\bmessage #?|(?<![\w&#])#)([0-9]{1,12})\b")
_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_log = structlog.get_logger(__name__)


class NotSignedInError(Exception):
    """The request has neither a valid key nor a valid cookie."""


def url(*segments: object, **query: object) -> str:
    """Return a page's address. Segments must be safe in a path. Empty values are left out."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    path = "/".join([ROOT, *map(str, segments)])
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def session_url(session_id: str, *segments: object, **query: object) -> str:
    """A session goes by its folder's name, since a browser would rewrite an id such as `..`."""
    return url("sessions", safe_name(session_id), *segments, **query)


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    tenant = getattr(request.state, "tenant", None)
    has_keys = request.app.state.keys.are_required
    text = _templates().get_template(template).render(tenant=tenant, has_keys=has_keys, **values)
    # A parser would turn a carriage return into a line feed.
    return HTMLResponse(valid_unicode(text).replace("\r", "&#13;"), status)


def see_other(address: str) -> Response:
    return RedirectResponse(address, HTTPStatus.SEE_OTHER)


def linked(
    text: str, session_id: str, version: int | None, exists: Callable[[int], bool]
) -> Markup:
    """Escape a text, and make each "message 23" or "#23" in it a link into the raw history."""
    pieces = []
    done = 0
    for found in _POSITION.finditer(text):
        position = int(found[1])
        if exists(position):
            address = session_url(session_id, "messages", position, version=version)
            link = Markup('<a href="{}">{}</a>').format(address, found[0])
            pieces += [escape(text[done : found.start()]), link]
            done = found.end()
    return Markup().join([*pieces, escape(text[done:])])


class PageRoute(APIRoute):
    """Answers each failure with a page, and gives every reply the console's headers."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_page(request: Request) -> Response:
            try:
                response = await handle(request)
            except Exception as error:
                response = _error_page(request, error)
            response.headers.update(_HEADERS)
            response.headers.setdefault("Cache-Control", "no-store")
            return response

        return handle_as_page


def _error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, NotSignedInError):
        wanted = request.scope["path"] if request.method == "GET" else ROOT
        return render(request, "sign_in.html", 401, error=None, wanted=wanted)
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, RequestValidationError):
        status = 422
        message = problems_in(error)
    elif isinstance(error, RemoryError):
        status = status_of(error)
        message = str(error)
    else:
        _log.error("page failed", exc_info=error)
        status = 500
        message = f"the page failed with {type(error).__name__}; the gateway's log has the details"
    title = HTTPStatus(status).phrase
    can_reload = status >= 500 and request.method == "GET"
    return render(
        request, "error.html", status, title=title, message=message, can_reload=can_reload
    )


def _number(count: int | None) -> str:
    return "\N{EN DASH}" if count is None else f"{count:,}".replace("-", "\N{MINUS SIGN}")


def _marked(text: str, query: str) -> Markup:
    """Escape a text, and highlight the query in it."""
    pieces = re.split(f"({re.escape(query)})", text, flags=re.IGNORECASE)
    mark = Markup("<mark>{}</mark>")
    return Markup().join(mark.format(each) if at % 2 else each for at, each in enumerate(pieces))


def _ago(moment: str | datetime | None) -> Markup:
    if moment is None:
        return Markup("\N{EN DASH}")
    then = (datetime.fromisoformat(moment) if isinstance(moment, str) else moment).astimezone(UTC)
    seconds = (datetime.now(UTC) - then).total_seconds()
    ages = (f"{seconds // length:.0f} {unit} ago" for length, unit in _UNITS if seconds >= length)
    return Markup(
        '<time datetime="{0:%Y-%m-%dT%H:%M:%SZ}" title="{0:%F %T} UTC">{1}</time>'
    ).format(then, next(ages, "just now"))


@cache
def _templates() -> "Environment":
    # A gateway whose console is never opened need not load Jinja.
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("remory.gateway.console"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(url=url, session_url=session_url)
    templates.filters.update(number=_number, ago=_ago, marked=_marked)
    return templates
