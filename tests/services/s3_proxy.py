"""An HTTP proxy in front of the S3 server, for the faults that a real one cannot be made to show.

    proxy.inject("503", times=3, match="PUT .*partNumber=2")
    with proxy.outage():
        ...

`match` is searched for in "METHOD /bucket/key?query". The first rule that matches and is not used up applies.
"""

import contextlib
import dataclasses
import http.client
import http.server
import math
import re
import socket
import struct
import threading
import time
from urllib.parse import unquote

_REFUSALS = {
    "403": (403, "AccessDenied"),
    "409": (409, "ConditionalRequestConflict"),
    "501": (501, "NotImplemented"),
    "503": (503, "SlowDown"),
    "expired": (400, "ExpiredToken"),
    "throttled": (400, "ThrottlingException"),
    "kms-throttled": (400, "KMS.ThrottlingException"),
    "quota": (403, "QuotaExceeded"),
    "error-in-200": (200, "InternalError"),
}
# "reset" comes before the server has seen the request, and "lost" after it has carried it out. "truncated" sends half
# of the reply's body, "headers-only" none, and "stalled" the second half after `seconds`. "delay" holds the request.
# "object-lock" refuses an upload that has no checksum.
_OTHERS = ("reset", "lost", "truncated", "headers-only", "stalled", "delay", "unconditional", "reply", "object-lock")


@dataclasses.dataclass
class Rule:
    fault: str
    match: str = ""
    times: float = math.inf
    seconds: float = 0
    body: bytes = b""
    hits: int = 0


class S3Proxy:
    def __init__(self, upstream):
        self.upstream = upstream.removeprefix("http://")
        # Of each request: its line, as `match` sees it, and its headers.
        self.requests, self.headers = [], []
        self._rules, self._lock, self._server = [], threading.Lock(), None
        # Keeps the port ours while nothing listens on it.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._holder.getsockname()[1]}"
        self.up()

    def inject(self, fault, *, match="", times=math.inf, seconds=0, body=b""):
        """The fault "reply" answers 200 with `body`. The returned rule counts its `hits`."""
        assert fault in _REFUSALS or fault in _OTHERS
        self._rules.append(rule := Rule(fault, match, times, seconds, body))
        return rule

    def clear(self):
        self._rules = []

    def down(self):
        """Refuse new connections, and cut the open ones."""
        server, self._server = self._server, None
        if server:
            server.shutdown()
            # Closing is not enough if a forked child holds the listener too.
            for connection in (server.socket, *server.connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            server.server_close()

    def up(self):
        if not self._server:
            self._server = _Server(self._holder.getsockname(), self)
            threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    @contextlib.contextmanager
    def outage(self):
        self.down()
        try:
            yield
        finally:
            self.up()

    def close(self):
        self.down()
        self._holder.close()

    def rule_for(self, line, headers):
        with self._lock:
            self.requests.append(line)
            self.headers.append(headers)
            for rule in self._rules:
                if rule.hits < rule.times and re.search(rule.match, line):
                    rule.hits += 1
                    return rule
        return Rule("none")


class _Server(http.server.ThreadingHTTPServer):
    allow_reuse_port = True
    request_queue_size = 128

    def __init__(self, address, proxy):
        self.proxy, self.connections = proxy, []
        super().__init__(address, _Handler)

    def process_request(self, request, address):
        self.connections.append(request)
        super().process_request(request, address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # clients give up, and are killed
            super().handle()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return self.reset()
        rule = self.server.proxy.rule_for(f"{self.command} {unquote(self.path)}", dict(self.headers))
        if rule.fault in _REFUSALS:
            status, code = _REFUSALS[rule.fault]
            # Real stores, too, quote what they reject.
            quoted = self.headers.get("X-Amz-Security-Token", ""), self.headers.get("Authorization", "")
            error = f"<Error><Code>{code}</Code><Message>injected {' '.join(quoted)}</Message></Error>"
            return self.answer(rule, status, [], error.encode())
        if rule.fault == "object-lock" and "Content-MD5" not in self.headers:
            needed = "Content-MD5 OR x-amz-checksum- HTTP header is required for requests with Object Lock parameters"
            error = f"<Error><Code>InvalidRequest</Code><Message>{needed}</Message></Error>"
            return self.answer(rule, 400, [], error.encode())
        if rule.fault == "reply":
            return self.answer(rule, 200, [], rule.body)
        if rule.fault == "reset":
            return self.reset()
        if rule.fault == "delay":
            time.sleep(rule.seconds)
        if rule.fault == "unconditional" and "If-None-Match" in self.headers:
            return self.answer(rule, 200, [], b"")
        with contextlib.closing(http.client.HTTPConnection(self.server.proxy.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            contents = reply.read()
        return self.reset() if rule.fault == "lost" else self.answer(rule, reply.status, reply.getheaders(), contents)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, rule, status, headers, body):
        self.send_response_only(status)
        length = len(body)
        for name, value in headers:
            if name.lower() == "content-length":
                length = value
            elif name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        cut = {"truncated": len(body) // 2, "stalled": len(body) // 2, "headers-only": 0}.get(rule.fault, len(body))
        self.wfile.write(body[:cut])
        if rule.fault == "stalled":
            time.sleep(rule.seconds)
            self.wfile.write(body[cut:])
        elif cut < len(body):
            self.close_connection = True

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        pass
