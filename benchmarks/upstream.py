"""A model server that does no work, so that a proxy in front of it is all that is measured."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_SLICE_BYTES = 1 << 20
_BYTES_PER_TOKEN = 4


class IdleUpstream(ThreadingHTTPServer):
    """It answers at once, or with `holds_streams` streams one event and awaits `may_finish`."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.body_sizes: list[int] = []
        self.holds_streams = False
        self.may_finish = threading.Event()

    @contextmanager
    def running(self) -> Iterator["IdleUpstream"]:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield self
        finally:
            self.may_finish.set()
            self.shutdown()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: IdleUpstream
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._reply({"data": []})

    def do_POST(self) -> None:
        size = int(self.headers["Content-Length"])
        for start in range(0, size, _SLICE_BYTES):
            self.rfile.read(min(_SLICE_BYTES, size - start))
        self.server.body_sizes.append(size)
        if not self.server.holds_streams:
            self._reply({"choices": [], "usage": {"prompt_tokens": size // _BYTES_PER_TOKEN}})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b'data: {"choices": []}\n\n')
        self.server.may_finish.wait()

    def _reply(self, fields: dict[str, object]) -> None:
        body = json.dumps(fields).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
