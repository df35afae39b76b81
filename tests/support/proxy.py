"""A proxy in front of the real S3 server, which a test can make misbehave."""

import contextlib
import dataclasses
import http.client
import socket
import struct
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclasses.dataclass
class Exchange:
    method: str
    path: str
    headers: dict
    body: bytes
    forward: Callable
    """Send the request to the store now, once; without this call it is sent after the rule has returned None.

    A rule may change the headers and the body before that.
    """

    @property
    def writes_checkpoint(self):
        return self.method in ("PUT", "POST") and "/checkpoints/" in self.path


RESET = "reset"


def refusal(status, code):
    return status, [], f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()


class Proxy(ThreadingHTTPServer):
    """`rule(exchange)` returns None to let a request through, `RESET`, or a `refusal`."""

    request_queue_size = 128

    def __init__(self, upstream, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://{host}:{self.server_port}"
        self.rule = lambda exchange: None
        self.seen = []
        self.faults = 0

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _handle(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answers = []

        def forward():
            if not answers:
                headers = {name: value for name, value in exchange.headers.items() if name != "Expect"}
                with contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream:
                    upstream.request(self.command, self.path, exchange.body, headers)
                    answer = upstream.getresponse()
                    answers.append((answer.status, answer.getheaders(), answer.read()))
            return answers[0]

        self.server.seen.append((self.command, self.path))
        exchange = Exchange(self.command, self.path, dict(self.headers), body, forward)
        fault = self.server.rule(exchange)
        self.server.faults += fault is not None
        if fault == RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        status, headers, content = fault or forward()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding") or self.command == "HEAD":
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = _handle


@contextlib.contextmanager
def start_proxy(upstream, host="127.0.0.1"):
    with Proxy(upstream, host) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        yield proxy
        proxy.shutdown()
