"""One JSON object a line on stderr, for our own events and the libraries' alike."""

import logging
import traceback
from typing import Any

import structlog
from structlog.typing import Processor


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
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=structlog.processors.JSONRenderer(), foreign_pre_chain=shared)
    )
    logging.basicConfig(handlers=[handler], level=level, force=True)
    logging.captureWarnings(True)
    # Their routine lines repeat ours, without the tenant, session and job.
    # botocore's debug lines hold session tokens.
    for name in ("celery.app.trace", "celery.worker.strategy", "httpx", "botocore"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _without_message(exc_info: Any) -> str:
    """An exception's message may quote the history. Its type and its frames cannot."""
    kind, _, frames = exc_info
    return "".join([*traceback.format_tb(frames), kind.__name__])
