"""Whether this install can run the local stack. A missing package would show only in the logs."""

from importlib.util import find_spec

_WITHOUT_ENGINE = ("transformers", "jinja2", "structlog", "rattler")
_PACKAGES = {
    "proxy": _WITHOUT_ENGINE,
    "local": ("torch", "accelerate", "tritonclient", *_WITHOUT_ENGINE),
}


def missing_package(extra: str) -> str | None:
    """Return a package of the extra, `proxy` or `local`, that is not installed."""
    return next((name for name in _PACKAGES[extra] if find_spec(name) is None), None)
