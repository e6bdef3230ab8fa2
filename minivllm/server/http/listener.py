"""Listener: the server's socket, claimed before the model loads so that a busy port fails fast."""

from __future__ import annotations

import contextlib
import errno
import resource
import socket
import ssl
from pathlib import Path

from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError


class Listener:
    def __init__(self, args: ServerArgs) -> None:
        check_certificate(args)
        self.uds = args.uds
        self.scheme = "https" if args.ssl_certfile else "http"
        self.socket = _bind_unix(args.uds) if args.uds else _bind_tcp(args.host, args.port)

    def open(self) -> socket.socket:
        """Start listening. Until now the TCP port refused connections, as wait scripts expect."""
        # Connections inherit SO_REUSEADDR, so in TIME_WAIT they do not block the next server.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self.socket.listen()
        except OSError as error:
            raise ConfigError(
                f"Another program took {self.url()} while the model loaded. "
                "Stop it, or pass another --port."
            ) from error
        return self.socket

    def close(self) -> None:
        self.socket.close()
        if self.uds:
            with contextlib.suppress(OSError):
                _remove_if_stale(self.uds)

    def url(self, *, for_client: bool = False) -> str:
        """The listening address, or with `for_client`, the URL that a local client should use."""
        if self.uds:
            return f"{self.scheme}://localhost" if for_client else self.uds
        host, port, *_ = self.socket.getsockname()
        if for_client:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{port}"

    @property
    def is_loopback(self) -> bool:
        return not self.uds and self.socket.getsockname()[0].startswith(("127.", "::1"))


def _bind_tcp(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # prefer an IPv4 address
        sock = socket.socket(family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"--host {host!r} is not an address here ({error}). Use 127.0.0.1 or 0.0.0.0."
        ) from error
    try:
        try:
            sock.bind(address)  # with SO_REUSEADDR, others could bind the port before `open`
        except OSError:  # the port may only be in TIME_WAIT, after a server just exited
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
    except OSError as error:
        sock.close()
        remedy = {
            errno.EADDRINUSE: "Stop the program that uses it, or pass another --port.",
            errno.EACCES: "Pass a --port above 1023.",
        }.get(error.errno or 0, "Pass --host 127.0.0.1 or 0.0.0.0.")
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. {remedy}"
        ) from error
    return sock


def _bind_unix(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        _remove_if_stale(path)  # a killed server leaves its socket behind
        sock.bind(path)
        sock.listen()  # listen at once, or a second server would remove the socket as stale
    except OSError as error:
        sock.close()
        raise ConfigError(
            f"Cannot listen on {path}: {error.strerror or error}. Pass another --uds."
        ) from error
    return sock


def _remove_if_stale(path: str) -> None:
    """Remove only a socket on which nothing listens: never a file, a link or a live socket."""
    if Path(path).is_socket() and not Path(path).is_symlink():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                Path(path).unlink()


def check_certificate(args: ServerArgs) -> None:
    if not args.ssl_certfile:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile, password="")
    except OSError as error:
        raise ConfigError(
            f"Cannot load the certificate {args.ssl_certfile}: {error.strerror}. --ssl-certfile "
            "and --ssl-keyfile must be a matching pair of PEM files, with no passphrase."
        ) from error


def allow_many_connections() -> None:
    """Raise the open-file limit, as the usual 1,024 is reached long before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
