"""`python -m remory.engine.probe HOST:PORT` exits with 0 if the engine answers on that HTTP port.

Triton's own health endpoints pass with a dead Python stub, so this sends an inference. The engine
answers `describe` however busy it is. Only the standard library is imported, since the probe starts
every few seconds.
"""

import json
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

_ENGINE_TIMEOUT_S = 15
_EMBEDDER_TIMEOUT_S = 2


def why_not_serving(address: str) -> str | None:
    """Return what is wrong with the server, or None if it is healthy."""
    describe = {"CALL": '{"operation": "describe"}'}
    try:
        error = _infer(address, "compactor", describe, "RESULT", _ENGINE_TIMEOUT_S)
        return error or _why_embedder_is_dead(address)
    except (OSError, HTTPException) as error:
        return f"Triton at {address} did not answer: {error}"


def _why_embedder_is_dead(address: str) -> str | None:
    """Return Triton's error if the embedder's stub, which is a process of its own, has died.

    A live one refuses this call without loading its model, or is too busy to answer.
    """
    invalid_call = {"TEXTS": "", "PURPOSE": "probe"}
    with suppress(TimeoutError):
        error = _infer(address, "embedder", invalid_call, "FINGERPRINT", _EMBEDDER_TIMEOUT_S)
        if error and "not healthy" in error:
            return error
    return None


def _infer(
    address: str, model: str, texts: dict[str, str], output: str, timeout_s: float
) -> str | None:
    """Send one inference, and return Triton's error if there is one."""
    inputs = [
        {"name": name, "shape": [1], "datatype": "BYTES", "data": [text]}
        for name, text in texts.items()
    ]
    request = {"inputs": inputs, "outputs": [{"name": output}]}
    with closing(HTTPConnection(address, timeout=timeout_s)) as connection:
        connection.request("POST", f"/v2/models/{model}/infer", json.dumps(request))
        response = connection.getresponse()
        body = response.read().decode(errors="replace")
    return None if response.status == 200 else f"{model} failed: {body}"


if __name__ == "__main__":
    sys.exit(why_not_serving(sys.argv[1]))
