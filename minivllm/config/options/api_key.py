"""API keys: which ones a server refuses to start with, and which one a client sends where."""

from __future__ import annotations

import ipaddress
import os
import re
from urllib.parse import urlsplit

from minivllm.protocol.errors import ConfigError

_VARIABLES = ("MINIVLLM_API_KEY", "VLLM_API_KEY")
CLIENT_KEY_HELP = (
    "Default: MINIVLLM_API_KEY or VLLM_API_KEY for a server on loopback, and OPENAI_API_KEY for "
    "the server at OPENAI_BASE_URL."
)
_OPENAI_URL = "https://api.openai.com"
# What shells, Compose, Kubernetes, Helm, Jinja and documentation leave where a secret belongs.
# Each pattern is narrow, because a generated password may hold any of these characters.
_PLACEHOLDER = re.compile(
    r"""
      \$\{[\w.]+([-:?][^{}]*)?\} | \$\([A-Z_]\w*\) | \{\{.*\}\}   # anywhere in the key
    | \A["']? (\w+-)* (                                           # the whole key, after any prefix
          \$[A-Z_][A-Z_0-9]* | \$env:\w+ | %\w+% | __[A-Z_]+__
        | <+[\w .-]+>+ | \#?\{[\w "':.-]+\} | \[[\w .-]+\] | \.{3} | …
        | (?i: your[-_ ]([a-z]+[-_ ])*(key|token|secret)([-_ ]here)? )
    ) ["']?\Z
    """,
    re.VERBOSE,
)


def check_secret(secret: str, name: str, otherwise: str) -> None:
    """Refuse an empty secret or a placeholder, which anyone can guess. Never prints the secret."""
    if not secret.strip(" \t\r\n\"'"):
        raise ConfigError(f"{name} is empty. Give it a value, or {otherwise}.")
    if _PLACEHOLDER.search(secret.strip()):
        raise ConfigError(
            f"{name} is a placeholder that was not filled in, such as ${{KEY}}, {{{{ key }}}} or "
            "<key>. Give the real value. `openssl rand -hex 32` makes one."
        )


def server_key_from_environment() -> str | None:
    """None only if neither variable is set. An empty key is refused, not taken for no key."""
    for name in _VARIABLES:
        if (key := os.environ.get(name)) is not None:
            check_secret(key, f"The variable {name}", "unset it to serve without a key")
            return key
    return None


def client_key_from_environment(url: str) -> str | None:
    """The key that was set for the server at `url`.

    OPENAI_API_KEY is sent only to OPENAI_BASE_URL, as in OpenAI's SDK. MINIVLLM_API_KEY and
    VLLM_API_KEY are sent only to servers on this machine.
    """
    origin = _origin(url)
    if origin and is_loopback(origin[1]):
        for name in _VARIABLES:
            if key := os.environ.get(name, "").strip():
                return key
    if origin and origin == _origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL):
        return os.environ.get("OPENAI_API_KEY", "").strip() or None
    return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    return (parts.scheme, parts.hostname, port) if parts.hostname else None
