"""Encrypts a ZMQ socket with CURVE, and admits only peers that have the same secret."""

from __future__ import annotations

import hashlib
from typing import Any

import zmq
from zmq.utils import z85


def secure(socket: zmq.Socket[Any], secret: bytes, purpose: str, *, is_server: bool) -> None:
    """Call it before the socket binds or connects. Each `purpose` gets its own key.

    CURVE never sends the server's public key, and a client cannot say hello without it. So one
    key pair, derived from the secret, authenticates both sides.
    """
    private = z85.encode(hashlib.sha256(purpose.encode() + b"\0" + secret).digest())
    if is_server:
        socket.curve_secretkey, socket.curve_server = private, True
    else:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = zmq.curve_public(private)
