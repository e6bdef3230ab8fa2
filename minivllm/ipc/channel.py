"""Channel: ordered messages in both directions between a parent and one child, over ZMQ."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import msgspec
import zmq

from minivllm.ipc.rpc import WireMessage, encode

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

logger = logging.getLogger(__name__)

MAX_MESSAGES_PER_TURN = 16  # handled at once, before the rest of an event loop gets its turn


class Channel:
    """Two Unix sockets. Their queues have no limit, so a send never blocks.

    `incoming` is the union of the message types that this side receives.
    """

    def __init__(self, context: zmq.Context[Any], incoming: Any) -> None:
        self._inbox, self._outbox = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        for end in (self._inbox, self._outbox):
            end.set_hwm(0)
            end.linger = 0
            end.reconnect_ivl = 10  # ms; the parent connects before the child has bound
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._loop: AbstractEventLoop | None = None
        # Edge-triggered: readable for a new message only after `poll` has returned None.
        self.fd = self._inbox.fileno()

    def connect(self, path: str) -> Self:
        """For the parent. Returns at once."""
        self._outbox.connect(f"ipc://{path}-down")
        self._inbox.connect(f"ipc://{path}-up")
        self._outbox.send(b"")
        return self

    def accept(self, path: str) -> Self:
        """For the child. Returns once both sockets are connected, and their files can go."""
        self._inbox.bind(f"ipc://{path}-down")
        self._outbox.bind(f"ipc://{path}-up")
        self._inbox.recv()
        self._outbox.poll(flags=zmq.POLLOUT)
        return self

    def send(self, message: WireMessage) -> None:
        self._outbox.send(encode(message))

    def receive(self) -> Any:
        """Block until there is a message."""
        return self._decode(self._inbox.recv())

    def poll(self) -> Any:
        """The next message, or None. POLLIN is the only event that the inbox can have."""
        return self.receive() if self._inbox.get(zmq.EVENTS) else None

    def wait(self, other_fd: int, timeout_ms: int = -1) -> bool:
        """Sleep until a message arrives or `other_fd` is readable. False after a timeout."""
        return bool(zmq.zmq_poll([(self._inbox, zmq.POLLIN), (other_fd, zmq.POLLIN)], timeout_ms))

    def listen(
        self, loop: AbstractEventLoop, handle: Callable[[Any], None], on_error: Callable[[], None]
    ) -> None:
        """Have the loop call `handle` with each message, until `stop_listening` or an exception."""

        def drain() -> None:
            try:
                for _ in range(MAX_MESSAGES_PER_TURN):
                    if self._loop is None or (message := self.poll()) is None:
                        return
                    handle(message)
                loop.call_soon(drain)
            except Exception:
                logger.exception("Cannot handle a message from another process.")
                self.stop_listening()
                on_error()

        self._loop = loop
        loop.add_reader(self.fd, drain)
        loop.call_soon(drain)

    def stop_listening(self) -> None:
        if self._loop is not None:
            self._loop.remove_reader(self.fd)
        self._loop = None

    def close(self) -> None:
        self._inbox.close()
        self._outbox.close()
