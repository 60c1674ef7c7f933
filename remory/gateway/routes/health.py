"""Probes and metrics. They need no key."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from remory.gateway.metrics import REGISTRY
from remory.gateway.responses import Json
from remory.store.keys import ROOT_PREFIX
from remory.tenant import Backend

_PATIENCE_S = 2

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: str


class Readiness(BaseModel):
    status: str = Field(description="ok, degraded (only the proxy works) or unavailable.")
    s3: bool
    redis: bool
    redis_has_room: bool = Field(
        default=True, description="Present only at its maxmemory, when new jobs are refused."
    )


class Probes:
    """Checks S3 and Redis. Each has one thread, so a check that hangs cannot use up any more."""

    def __init__(self, backend: Backend) -> None:
        self._checks: dict[str, Callable[[], object]] = {
            "s3": lambda: backend.bucket.first_key(ROOT_PREFIX),
            "redis": backend.queue.redis.ping,
            "redis_has_room": backend.queue.has_room,
        }
        self._threads = ThreadPoolExecutor(len(self._checks), "remory-probe")
        self._latest: dict[str, Future[object]] = {}

    async def answers(self) -> dict[str, bool]:
        for name, check in self._checks.items():
            if name not in self._latest or self._latest[name].done():
                self._latest[name] = self._threads.submit(check)
        results = await asyncio.gather(*(_succeeds(check) for check in self._latest.values()))
        return dict(zip(self._latest, results, strict=True))


async def _succeeds(check: Future[object]) -> bool:
    try:
        async with asyncio.timeout(_PATIENCE_S):
            answer = await asyncio.shield(asyncio.wrap_future(check))
    except Exception:
        return False
    return answer is not False


@router.get("/healthz", response_model=Health)
async def healthz() -> Json:
    """The process is alive."""
    return Json({"status": "ok"})


@router.get("/readyz", response_model=Readiness, responses={503: {"model": Readiness}})
async def readyz(request: Request) -> Json:
    """Whether S3 and Redis answer, and Redis has room for new jobs.

    A replica with an upstream stays ready without them, since it can still forward.
    """
    answers = await request.app.state.probes.answers()
    if answers["redis_has_room"] or not answers["redis"]:
        del answers["redis_has_room"]
    if all(answers.values()):
        return Json({"status": "ok", **answers})
    if request.app.state.proxy:
        return Json({"status": "degraded", **answers})
    return Json({"status": "unavailable", **answers}, 503)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics() -> Response:
    """This replica's metrics, in Prometheus's format."""
    return Response(generate_latest(REGISTRY), media_type=CONTENT_TYPE_LATEST)
