"""A small HTTP server on a free loopback port, for the length of a block."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serving_for(owner, handler, path="/v1"):
    """The handler gets `owner` as an attribute, and the owner gets the server's `url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (handler,), {"owner": owner})) as server:
        owner.url = f"http://127.0.0.1:{server.server_port}{path}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield owner
        finally:
            server.shutdown()


@contextmanager
def static_page(html):
    """Yields the address of another site, which has this one page."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

        def log_message(self, *_):
            pass

    with serving_for(SimpleNamespace(), Handler, path="/") as site:
        yield site.url
