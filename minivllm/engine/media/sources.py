"""Fetches the bytes at an image's URL, from only the hosts and paths that the operator allows."""

from __future__ import annotations

import asyncio
import base64
import ipaddress
import socket
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import aiohttp
from yarl import URL

from minivllm.config.multimodal import MultiModalConfig
from minivllm.protocol.errors import RequestError
from minivllm.version import __version__

# A memory budget callback. It takes a number of bytes before they are allocated, and may raise to
# deny them. A negative number releases memory. Any thread may call it.
Charge = Callable[[int], None]
_MAX_REDIRECTS = 5
# IPv6 ranges whose last four bytes are an IPv4 address that a gateway or the system connects to.
_CARRY_IPV4 = [ipaddress.ip_network(name) for name in ("::ffff:0:0/96", "64:ff9b::/96")]


def is_remote(source: Any) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def read_local(source: str | Path, config: MultiModalConfig) -> bytes:
    """Read a data: or file: URL. A Path comes only from a Python caller, so any is allowed."""
    if isinstance(source, str):
        scheme, _, rest = source.partition(":")
        if scheme.lower() == "data":
            return _read_data(rest)
        if scheme.lower() != "file":
            raise RequestError("is not a data:, http:, https: or file: URL.")
        if config.allowed_local_path is None:
            raise RequestError("is a file, which needs --allowed-local-media-path.")
    try:
        path = source
        if isinstance(path, str):
            path = Path(unquote(rest.removeprefix("//localhost").removeprefix("//"))).resolve()
        is_allowed = path is source or path.is_relative_to(config.allowed_local_path or "")
        if is_allowed and path.is_file():  # reading a pipe might never end
            with path.open("rb") as file:
                return file.read(config.max_image_bytes + 1)
    except (OSError, ValueError, RuntimeError):
        pass
    where = " under --allowed-local-media-path" if isinstance(source, str) else ""
    raise RequestError(f"is not a readable file{where}.")


def _read_data(text: str) -> bytes:
    head, _, content = text.partition(",")
    data = unquote_to_bytes(content) if "%" in content else content.encode(errors="replace")
    if not head.lower().endswith("base64"):
        return data
    try:  # base64 data may have line breaks, the URL-safe alphabet or missing padding
        return base64.urlsafe_b64decode(data + b"==")
    except ValueError:
        raise RequestError("is not valid base64. Encode the whole file again.") from None


async def fetch(url: str, config: MultiModalConfig, charge: Charge) -> bytes:
    """Download an image, reading at most slightly more than max_image_bytes."""
    try:
        return await asyncio.wait_for(_follow(URL(url), config, charge), config.fetch_timeout)
    except RequestError:
        raise
    except TimeoutError:
        cause = f"it took over {config.fetch_timeout:g} s (--image-fetch-timeout)"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        cause = type(error).__name__  # the error's text may quote the remote host's reply
    raise RequestError(f"could not be fetched: {cause}. Check the URL, or send a data: URL.")


async def _follow(url: URL, config: MultiModalConfig, charge: Charge) -> bytes:
    connector = aiohttp.TCPConnector(resolver=_CheckingResolver(config))
    headers = {"User-Agent": f"minivllm/{__version__}", "Accept-Encoding": "identity"}
    session = aiohttp.ClientSession(connector=connector, headers=headers, auto_decompress=False)
    async with session:
        for _ in range(_MAX_REDIRECTS + 1):
            check_url(url, config)
            async with session.get(url, allow_redirects=False) as reply:
                if reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
                    url = url.join(URL(reply.headers["Location"]))
                    continue
                if reply.status != 200:
                    raise RequestError(f"could not be fetched: its host answered {reply.status}.")
                data = bytearray()
                while len(data) <= config.max_image_bytes and not reply.content.at_eof():
                    charge(len(piece := await reply.content.readany()))
                    data += piece
                return bytes(data)
    raise RequestError(f"could not be fetched: it redirects more than {_MAX_REDIRECTS} times.")


def check_url(url: URL, config: MultiModalConfig) -> None:
    host = (url.raw_host or "").lower().rstrip(".")
    if url.scheme not in ("http", "https") or not host:
        raise RequestError("leads to a URL that is not http: or https: with a host.")
    if not any(fnmatchcase(host, pattern) for pattern in config.allowed_domains):
        raise RequestError(
            f"is on the host {host:.200}, which is not among --allowed-media-domains. "
            "Send a data: URL, or have the host allowed."
        )
    if ":" in host or host.replace(".", "").isdigit():  # an IP literal skips the DNS resolver
        check_address(host, host, config)


def check_address(host: str, address: str, config: MultiModalConfig) -> None:
    """Allow a private address only for a host listed by its full name, and never link-local."""
    ip = ipaddress.ip_address(address)
    if any(ip in network for network in _CARRY_IPV4):
        ip = ipaddress.ip_address(ip.packed[-4:])
    ip = getattr(ip, "sixtofour", None) or ip
    is_public = ip.is_global and not ip.is_reserved and not getattr(ip, "is_site_local", False)
    is_named = "*" not in host and host.lower().rstrip(".") in config.allowed_domains
    if ip.is_link_local or ip.is_multicast or not (is_public or is_named):
        raise RequestError(
            f"is on the host {host:.200}, whose address is not public. A private host must be in "
            "--allowed-media-domains by its full name, and a link-local one is never fetched from."
        )


class _CheckingResolver(aiohttp.ThreadedResolver):
    """Validates the very addresses that are connected to, so DNS rebinding cannot get past."""

    def __init__(self, config: MultiModalConfig) -> None:
        super().__init__()
        self._config = config

    async def resolve(self, host: str, port: int = 0, family: Any = socket.AF_INET) -> Any:
        found = await super().resolve(host, port, family)
        for entry in found:
            check_address(host, entry["host"], self._config)
        return found
