import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Call:
    method: str
    path: str
    query: dict
    body: dict
    key: str


@dataclass
class Reply:
    status: int
    body: object = None
    headers: dict = field(default_factory=dict)


@dataclass
class Fault:
    """`reply` is a Reply, or "drop", "hang" or "trickle". With `after`, the call works first."""

    method: str
    path: str
    reply: object
    after: bool
    times: float


class StandIn:
    KEY = "key-that-must-stay-secret"
    PREFIX = ""

    def __init__(self):
        self.calls, self.faults = [], []
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{self.PREFIX}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self):
        name = type(self).__name__.upper()
        return {f"{name}_API_URL": self.url, f"{name}_API_KEY": self.KEY}

    @property
    def writes(self):
        return [c for c in self.calls if c.method != "GET" and c.path != "/api/v0/bundles/"]

    def fail(self, method, path, reply, *, after=False, times=1):
        """For the next calls to `path`, in which a last * stands for anything."""
        reply = Reply(reply, {"detail": f"Leaked {self.KEY}"}) if type(reply) is int else reply
        self.faults.append(Fault(method, path, reply, after, times))

    def answer(self, call):
        raise NotImplementedError

    def _handle(self, call):
        with self._lock:
            self.calls.append(call)
            fault = next((f for f in self.faults if f.times > 0 and _matches(f, call)), None)
            if fault is None:
                return self.answer(call)
            fault.times -= 1
            if fault.after:
                self.answer(call)
            return fault.reply


def _matches(fault, call):
    is_under = fault.path.endswith("*") and call.path.startswith(fault.path[:-1])
    return fault.method == call.method and (is_under or fault.path == call.path)


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        stand_in, url = self.server.stand_in, urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(
            self.command,
            url.path.removeprefix(stand_in.PREFIX),
            dict(parse_qsl(url.query)),
            json.loads(sent or "{}"),
            self.headers.get("Authorization", "").removeprefix("Bearer "),
        )
        blocked = Reply(403, "error code: 1010")
        reply = stand_in._handle(call) if self.headers.get("User-Agent") else blocked
        with contextlib.suppress(OSError):
            if reply == "hang":
                stand_in._closing.wait()
            elif reply == "trickle":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                while not stand_in._closing.wait(0.02):
                    self.wfile.write(b" ")
            elif reply != "drop":
                self._write(reply)

    def _write(self, reply):
        is_text = isinstance(reply.body, str)
        text = reply.body if is_text else "" if reply.body is None else json.dumps(reply.body)
        self.send_response(reply.status)
        kind = {"Content-Type": "text/html" if is_text else "application/json"}
        for name, value in (kind | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve  # noqa: N815

    def log_message(self, *_):
        pass
