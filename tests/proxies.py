"""Loopback proxies that put faults between the product and a test's own server."""

import http.client
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

HOST = "127.0.0.1"


def _end(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


class TcpProxy:
    """Passes bytes to a port on loopback. Use it in `with`, and connect to its own `port`."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._changed = threading.Condition()
        self._links, self._stalled, self._frozen = set(), set(), False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _end(self._listener)
        self.cut()
        self.thaw()

    def url(self, direct):
        """The server's URL, by way of this proxy."""
        return direct.replace(f"{HOST}:{self._target}", f"{HOST}:{self.port}", 1)

    def freeze(self, *, new=True):
        """Take bytes and pass none on, like a stopped server. Without `new`, later connections work."""
        with self._changed:
            self._stalled, self._frozen = set(self._links), new

    def thaw(self):
        with self._changed:
            self._stalled, self._frozen = set(), False
            self._changed.notify_all()

    def cut(self):
        """End every open connection, and drop what was held back. Gives how many there were."""
        with self._changed:
            links, self._links = self._links, set()
        for link in links:
            for side in link:
                _end(side)
        return len(links)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection((HOST, self._target))
                except OSError:
                    _end(client)
                    continue
                link = (client, server)
                # Once the link is listed, a cut may close it, and an error here would end the proxy.
                for side in link:
                    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._changed:
                    self._links.add(link)
                for source, sink in (link, link[::-1]):
                    threading.Thread(target=self._pass_on, args=(link, source, sink), daemon=True).start()

    def _pass_on(self, link, source, sink):
        with suppress(OSError):
            while True:
                data = source.recv(1 << 16)
                with self._changed:
                    self._changed.wait_for(lambda: not self._frozen and link not in self._stalled)
                if not data:
                    break
                sink.sendall(data)
        with self._changed:
            self._links.discard(link)
        for side in link:
            _end(side)


@dataclass(frozen=True)
class Request:
    """`path` has the query too. The headers' names are in lower case."""

    method: str
    path: str
    headers: dict


@dataclass(frozen=True)
class Refusal:
    """Answer with an S3 error. The server never sees the request."""

    status: int
    code: str


SLOW_DOWN = Refusal(503, "SlowDown")
KMS_THROTTLED = Refusal(400, "KMS.ThrottlingException")
DENIED = Refusal(403, "AccessDenied")
# The server carries the request out, and the client gets none of the reply, or half of its body.
LOST_REPLY, HALF_REPLY = "lost reply", "half reply"


class S3Proxy:
    """Passes requests to an S3 server on loopback. Use it in `with`, and set the endpoint to its `url`.

    `fault(request)` gives None, a Refusal, LOST_REPLY or HALF_REPLY. It may be replaced at any time, and is
    called for one request at a time. `seen` has every request, and `injected` each one that met a fault.
    """

    def __init__(self, endpoint, fault=lambda request: None):
        self.fault, self.seen, self.injected = fault, [], []
        self._target, self._lock = urlsplit(endpoint).port, threading.Lock()
        self._server = ThreadingHTTPServer((HOST, 0), _Handler)
        self._server.proxy = self
        self.url = f"http://{HOST}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def once(self, fault, where=lambda request: True):
        """Let the next request that `where` chooses meet the fault."""
        left = [fault]
        self.fault = lambda request: left.pop() if left and where(request) else None

    def _judge(self, request):
        with self._lock:
            self.seen.append(request)
            if fault := self.fault(request):
                self.injected.append((request, fault))
            return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Clients are killed, and stop reading replies.
        with suppress(OSError, http.client.HTTPException):
            super().handle()

    def relay(self):
        proxy, length = self.server.proxy, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() != "expect"}
        fault = proxy._judge(Request(self.command, self.path, headers))
        if isinstance(fault, Refusal):
            error = f"<Error><Code>{fault.code}</Code><Message>Injected.</Message></Error>".encode()
            self.answer(fault.status, [("Content-Length", len(error))], error)
            return
        # The Host header stays the proxy's, since it is signed.
        server = http.client.HTTPConnection(HOST, proxy._target)
        try:
            server.request(self.command, self.path, body, headers)
            reply = server.getresponse()
            content = reply.read()
        finally:
            server.close()
        kept = [each for each in reply.getheaders() if each[0].lower() != "transfer-encoding"]
        if reply.getheader("Content-Length") is None:
            kept.append(("Content-Length", len(content)))
        if fault != LOST_REPLY:
            self.answer(reply.status, kept, content[: len(content) // 2] if fault else content)
        self.close_connection |= bool(fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
