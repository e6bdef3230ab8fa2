"""Validates the Host header, against DNS rebinding.

A web page can point its own domain at 127.0.0.1, and then read the replies of a local server as
same-origin. Its requests still carry that domain in their Host header.
"""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit

from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError
from minivllm.server.errors import Refusal


class HostCheck:
    def __init__(self, args: ServerArgs) -> None:
        listed = args.allowed_hosts or []
        # Only a loopback TCP server without an API key gains anything from the check by default.
        is_exposed = not (args.api_key or args.uds) and _resolves_to_loopback(args.host)
        self.is_on = "*" not in listed and (is_exposed or bool(listed))
        self._names = {"localhost", _name(args.host), *map(_name, listed)} - {""}
        if wrong := [each for each in listed if each != "*" and ("*" in each or not _name(each))]:
            raise ConfigError(
                f"--allowed-hosts takes names such as llm.example.com, or * for any: {wrong[0]!r}."
            )

    def refusal(self, host: str | None) -> Refusal | None:
        """The error for a disallowed Host. A missing header passes, as browsers always send it."""
        if not self.is_on or host is None:
            return None
        name = _name(host)
        if name in self._names or name.endswith(".localhost") or _is_local_address(name):
            return None
        return Refusal(
            403,
            f"This server does not answer to the host name {host!a:.200}. Use localhost, or start "
            "it with that name in --allowed-hosts.",
        )


def _name(host: str) -> str:
    """The lower-case host name without scheme, port or brackets. Empty if it is malformed."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host))
    try:
        return (urlsplit(host if "://" in host else f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_local_address(name: str) -> bool:
    """Whether the name is a loopback address, or 0.0.0.0, which vLLM's users often connect to."""
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _resolves_to_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):  # a bad host fails later at bind, with a clear error
        return False
    return any(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
