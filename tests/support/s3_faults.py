"""A relay before the real S3 server, which makes it misbehave as some servers and accounts do."""

import http.client
import re
from contextlib import AbstractContextManager, closing, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from tests.support.loopback import serving_for


class FaultyS3:
    def __init__(self, endpoint_url: str) -> None:
        self.target = urlsplit(endpoint_url).netloc
        self.url = ""
        self.requests = []
        self.error = lambda method, path: None
        """Gives a status and a code to answer with, or nothing."""
        self.loses_reply = lambda method, path: False
        """Whether to carry a request out, and then hang up."""
        self.ignores_conditions = False
        self.lists_backwards = False

    def running(self) -> AbstractContextManager["FaultyS3"]:
        return serving_for(self, _Handler, path="")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # A client may be killed at any moment.
        with suppress(ConnectionError):
            super().handle()

    def relay(self):
        owner = self.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        owner.requests.append((self.command, self.path))
        error = owner.error(self.command, self.path)
        if error:
            return self._reply(error[0], [], f"<Error><Code>{error[1]}</Code><Message>No.</Message></Error>".encode())

        # The Host header stays ours, since the signature covers it.
        try:
            with closing(http.client.HTTPConnection(owner.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                data = reply.read()
        except (OSError, http.client.HTTPException):
            reply = None
        if reply is None or owner.loses_reply(self.command, self.path):
            self.close_connection = True
            return None
        if reply.status == 412 and owner.ignores_conditions:
            return self._reply(200, [], b"")
        if owner.lists_backwards:
            entries = re.findall(rb"<Contents>.*?</Contents>", data)
            data = data.replace(b"".join(entries), b"".join(reversed(entries)))
        return self._reply(reply.status, reply.getheaders(), data)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def _reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
