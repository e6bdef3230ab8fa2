"""The shared secret, with which the processes of one deployment authenticate each other."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from minivllm.config.options.api_key import check_secret
from minivllm.protocol.errors import ConfigError

VARIABLE = "MINIVLLM_CLUSTER_SECRET"  # the secret has no flag, which `ps` would show to all users
_MIN_LENGTH = 16


def cluster_secret(needed_for: str | None = None) -> bytes:
    """`needed_for` names a connection that leaves the machine, which requires the variable.

    Connections within the machine fall back to a secret in the user's cache folder.
    """
    secret = os.environ.get(VARIABLE, "").strip()
    if VARIABLE in os.environ:
        check_secret(secret, f"The variable {VARIABLE}", "unset it")
    if not secret and not needed_for:
        return _own_secret()
    if len(secret) < _MIN_LENGTH:
        cause = f"{VARIABLE} is too short" if secret else f"{needed_for} needs a shared secret"
        raise ConfigError(
            f"{cause}. Set {VARIABLE} to the same {_MIN_LENGTH} or more random characters on "
            "every machine. `openssl rand -hex 32` makes some."
        )
    return os.fsencode(secret)


def _own_secret() -> bytes:
    file = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minivllm", "secret").expanduser()
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("wb", 0, dir=file.parent) as draft:  # file mode 0600
                draft.write(secrets.token_hex(32).encode())
                with contextlib.suppress(FileExistsError):  # another process wrote the secret first
                    os.link(draft.name, file)
        return file.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot use {file} ({error.strerror}). Set {VARIABLE}.") from None
