"""Signing in with one of the API's keys, and keeping other sites from acting for a visitor."""

import re
import time
from functools import cache
from importlib.resources import files
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from remory.gateway.console.rendering import (
    ROOT,
    NotSignedInError,
    PageRoute,
    render,
    see_other,
)
from remory.gateway.guard import Keys, callers_key
from remory.store.keys import is_safe_name, subfolder
from remory.store.session import Session
from remory.tenant import Tenant

_COOKIE = "remory_console"
_SIGNED_IN_S = 12 * 3600
_OWN_PAGE = re.compile(rf"{ROOT}(?:/[\w.@=~-]+)*", re.ASCII)
_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


async def refuse_other_sites(request: Request) -> None:
    """A page on another port of this host is another site too, though it is sent our cookie."""
    if request.method == "GET":
        return
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_ours = headers["sec-fetch-site"] == "same-origin"
    elif "origin" in headers:
        is_ours = urlsplit(headers["origin"]).netloc == headers.get("host")
    else:
        # No browser sent this. Such a caller can show a key, which no other site could make it do.
        is_ours = _COOKIE not in request.cookies or bool(callers_key(headers))
    if not is_ours:
        raise HTTPException(403, "this action was not started from the console's own pages")


async def signed_in_tenant(request: Request) -> Tenant:
    """The guard has already named the tenant if there are no keys, or if a header holds one."""
    if not hasattr(request.state, "tenant"):
        keys: Keys = request.app.state.keys
        name = keys.tenant_of_ticket(request.cookies.get(_COOKIE, ""))
        if name is None:
            raise NotSignedInError
        request.state.tenant = name
    return Tenant(request.state.tenant, request.app.state.backend)


Visitor = Annotated[Tenant, Depends(signed_in_tenant)]


def _named_session(tenant: Visitor, name: str) -> Session:
    folder = subfolder(tenant.folder, name)
    session = Session.at(tenant.bucket, tenant.name, folder) if is_safe_name(name) else None
    if session is None:
        raise HTTPException(404, "there is no such session. It may have been deleted")
    return session


async def _form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


NamedSession = Annotated[Session, Depends(_named_session)]
Form = Annotated[dict[str, str], Depends(_form)]


def page_router(*, is_open: bool = False) -> APIRouter:
    checks = [refuse_other_sites] if is_open else [refuse_other_sites, signed_in_tenant]
    dependencies = [Depends(check) for check in checks]
    return APIRouter(route_class=PageRoute, include_in_schema=False, dependencies=dependencies)


router = page_router(is_open=True)


@router.get("/")
@router.get(f"{ROOT}/")
async def to_console() -> Response:
    return see_other(ROOT)


@router.post(f"{ROOT}/sign-in")
async def sign_in(request: Request, form: Form) -> Response:
    keys: Keys = request.app.state.keys
    key = form.get("key", "").strip()
    wanted = form.get("wanted", "")
    wanted = wanted if _OWN_PAGE.fullmatch(wanted) else ROOT
    if keys.tenant_of(key) is None:
        return render(request, "sign_in.html", 401, error="That key is not valid.", wanted=wanted)
    response = see_other(wanted)
    response.set_cookie(
        _COOKIE,
        keys.ticket_for(key, expires_at=int(time.time()) + _SIGNED_IN_S),
        path=ROOT,
        httponly=True,
        samesite="strict",
        # TLS usually ends before the gateway, so only the browser knows the scheme.
        secure=request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.post(f"{ROOT}/sign-out")
async def sign_out() -> Response:
    response = see_other(ROOT)
    response.delete_cookie(_COOKIE, path=ROOT)
    return response


@router.get(ROOT + "/static/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404, "there is no such file")
    return Response(_read(name), media_type=_ASSETS[name], headers={"Cache-Control": "max-age=300"})


@cache
def _read(name: str) -> bytes:
    return files("remory.gateway.console").joinpath("static", name).read_bytes()
