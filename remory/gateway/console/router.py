"""All the console's routes."""

from fastapi import APIRouter, HTTPException, Response

from remory.gateway.console import access, actions, history, jobs, sessions, versions
from remory.gateway.console.rendering import ROOT

_unknown = access.page_router()


@_unknown.get(ROOT + "/{_:path}")
async def no_such_page() -> Response:
    raise HTTPException(404, "there is no such page")


ROUTERS: list[APIRouter] = [
    *(module.router for module in (access, sessions, versions, history, jobs, actions)),
    _unknown,
]
