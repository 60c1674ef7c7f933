"""One JSON object a line on stderr, for our own events and the libraries' alike."""

import logging
import traceback
from typing import Any

import structlog
from structlog.typing import Processor

from remory.errors import RemoryError


def configure_logging(level: int | str = logging.INFO) -> None:
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.ExceptionRenderer(_without_message),
    ]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    formatter = structlog.stdlib.ProcessorFormatter(
        processor=structlog.processors.JSONRenderer(), foreign_pre_chain=shared
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=level, force=True)
    logging.captureWarnings(True)
    # Their routine lines repeat ours, without the tenant, session and job.
    # botocore's debug lines hold session tokens.
    for name in ("celery.app.trace", "celery.worker.strategy", "httpx", "botocore"):
        logging.getLogger(name).setLevel(logging.WARNING)


def error_fields(error: Exception) -> dict[str, Any]:
    """Return the log fields for an error being handled: our own words, or else its traceback."""
    return {"error": str(error)} if isinstance(error, RemoryError) else {"exc_info": True}


def _without_message(exc_info: Any) -> str:
    """Format an exception's frames and type. Its message is left out: it may quote the history."""
    kind, _, frames = exc_info
    return "".join([*traceback.format_tb(frames), kind.__name__])
