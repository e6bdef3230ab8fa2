import contextlib
import functools
import http.server
import threading

import pytest

from tests.engine.media.images.models import (
    file_of,
    picture,
    save_gemma4,
    save_idefics3,
    save_qwen,
    save_qwen3,
)


@pytest.fixture(scope="session")
def idefics3(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return save_qwen(tmp_path_factory.mktemp("qwen2_5_vl"))


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    """From a model type to its checkpoint."""
    return functools.cache(lambda name: save_qwen3(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def gemma4(tmp_path_factory):
    """From a name in GEMMAS to its checkpoint."""
    return functools.cache(lambda name: save_gemma4(tmp_path_factory.mktemp("gemma4"), name))


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, target = self.path.partition("?")
        self.send_response({"/redirect": 302, "/loop": 302, "/missing": 404}.get(route, 200))
        self.send_header("Location", target or route)
        self.end_headers()
        with contextlib.suppress(OSError):
            while route == "/endless":
                self.wfile.write(bytes(4096))
            while route == "/slow" and not self.server.is_over.wait(0.02):
                self.wfile.write(b".")
            self.wfile.write(file_of(picture(0)))

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    """A web server on loopback, which lists the paths that it was asked for."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.paths, server.is_over = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_over.set()
        server.shutdown()
