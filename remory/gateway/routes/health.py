"""Probes and metrics. They need no key."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from remory.client.client import Client
from remory.gateway.metrics import REGISTRY
from remory.gateway.responses import Json
from remory.store.keys import ROOT_PREFIX

_PATIENCE_S = 2

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: str


class Readiness(BaseModel):
    status: str = Field(description="ok, degraded (only the proxy works) or unavailable.")
    s3: bool
    redis: bool


class Probes:
    """One check of a service at a time, in a thread of its own, so that one that hangs cannot use up the others."""

    def __init__(self, client: Client) -> None:
        self._checks: dict[str, Callable[[], object]] = {
            "s3": lambda: client._bucket.first_key(ROOT_PREFIX),
            "redis": client._queue.redis.ping,
        }
        self._threads = ThreadPoolExecutor(len(self._checks), "remory-probe")
        self._latest: dict[str, Future[object]] = {}

    async def answers(self) -> dict[str, bool]:
        for name, check in self._checks.items():
            if name not in self._latest or self._latest[name].done():
                self._latest[name] = self._threads.submit(check)
        return dict(zip(self._latest, await asyncio.gather(*map(_succeeds, self._latest.values())), strict=True))


async def _succeeds(check: Future[object]) -> bool:
    try:
        await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(check)), _PATIENCE_S)
    except Exception:
        return False
    return True


@router.get("/healthz", response_model=Health)
async def healthz() -> Json:
    """The process is alive."""
    return Json({"status": "ok"})


@router.get("/readyz", response_model=Readiness, responses={503: {"model": Readiness}})
async def readyz(request: Request) -> Json:
    """Whether S3 and Redis answer. A replica with an upstream stays ready without them, since it can still forward."""
    answers = await request.app.state.probes.answers()
    status = "ok" if all(answers.values()) else "degraded" if request.app.state.proxy else "unavailable"
    return Json({"status": status, **answers}, 503 if status == "unavailable" else 200)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics() -> Response:
    """This replica's, in Prometheus's format."""
    return Response(generate_latest(REGISTRY), media_type=CONTENT_TYPE_LATEST)
