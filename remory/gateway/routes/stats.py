"""What compaction has saved and cost."""

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, Field

from remory.gateway.dependencies import CallersTenant, StoredSession
from remory.gateway.responses import Json
from remory.ledger.repeats import Repeats


def flush_savings(request: Request) -> None:
    """Have this replica's latest calls count. Other replicas' follow within seconds."""
    if request.app.state.proxy:
        request.app.state.proxy.flush_savings()


router = APIRouter(prefix="/v1", tags=["savings"], dependencies=[Depends(flush_savings)])


class Stats(BaseModel, extra="allow"):
    calls: int = Field(description="Those that went through the proxy or the middleware.")
    prompt_tokens: int
    uncompacted_tokens: int
    summary_tokens: int
    encoder_tokens: int
    saved_tokens: int | None = Field(description="Less those two costs. Null without any calls.")
    waited_calls: int
    compactions: int
    before: Repeats
    after: Repeats


@router.get("/stats", response_model=Stats)
def tenant_stats(tenant: CallersTenant) -> Json:
    """The tenant's running totals, which include sessions that have been deleted."""
    return Json(tenant.stats())


@router.get("/sessions/{session}/stats", response_model=Stats)
def session_stats(tenant: CallersTenant, stored: StoredSession) -> Json:
    """The session's totals, and the repeats before and after each of its latest versions."""
    return Json(tenant.stats(stored.id))
