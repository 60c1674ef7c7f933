"""`remory serve`."""


def serve() -> None:
    """Serve the HTTP API and the proxy."""
    raise NotImplementedError
