"""An OpenAI-compatible server on loopback whose streams a test dictates."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
HANG_UP = object()


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def token(text="a", finish_reason=None):
    return event(choices=[{"text": text, "finish_reason": finish_reason}])


def delta(finish_reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


def whole_stream(body):
    """As many tokens as were asked for, after a prompt that always counts 7."""
    count = body.get("max_tokens") or body["max_completion_tokens"]
    if "messages" in body:
        chunks = [delta(role="assistant", content=""), *[delta(content="a")] * count]
        chunks.append(delta("length"))
    else:
        chunks = [*[token()] * (count - 1), token(finish_reason="length")]
    return [
        *chunks,
        event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": count}),
        DONE,
    ]


class MockServer(ThreadingHTTPServer):
    """`script(body)` gives a reply's pieces, or its status and JSON body."""

    request_queue_size = 64

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = [{"id": "mock", "root": str(root)}]
        self.script, self.api_key = whole_stream, None
        self.requests = []  # path, headers and body

    @property
    def bodies(self):
        return [body for _, _, body in self.requests]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        key = self.server.api_key
        if key and self.headers["Authorization"] != f"Bearer {key}":
            self._reply(401, {"error": "Unauthorized"})
        elif self.path == "/v1/models" and self.server.models:
            self._reply(200, {"data": self.server.models})
        else:
            self._reply(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers, body))
        pieces = self.server.script(body)
        if isinstance(pieces, tuple):
            return self._reply(*pieces)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in [*pieces, b""]:
            if piece is HANG_UP:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    def _reply(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client drops a stream that has failed
            super().handle()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def mock_server(root):
    with MockServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
