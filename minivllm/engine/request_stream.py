"""RequestStream: the reader's end of one of AsyncLLM's requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

from minivllm.engine.output_processor import RequestState
from minivllm.protocol.outputs import RequestOutput


class _Engine(Protocol):
    """What a stream needs of the AsyncLLM that made it."""

    @property
    def errored(self) -> bool: ...

    def _listen(self) -> None: ...

    def _raise_if_dead(self) -> None: ...

    def _abort(self, state: RequestState) -> None: ...


class RequestStream:
    """The outputs of one request, for one reader. What it has not read yet comes as one output."""

    def __init__(self, engine: _Engine, state: RequestState) -> None:
        self._engine = engine
        self._state = state
        self._waiter: asyncio.Future[None] | None = None
        self._write: Callable[[str], bool] | None = None  # during relay_text
        self._will_relay = False

    def __aiter__(self) -> RequestStream:
        return self

    async def __anext__(self) -> RequestOutput:
        state = self._state
        while not state.has_output:
            if not state.num_open_choices:
                raise StopAsyncIteration
            self._engine._raise_if_dead()
            self._engine._listen()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return state.take_output()

    async def relay_text(self, write: Callable[[str], bool]) -> None:
        """Hand new text to `write`, with no output built and no task woken for it.

        Returns when an output is due, or `write` returns False. For a DELTA request with one
        choice, after its first output.
        """
        self._write, self._waiter = write, asyncio.get_running_loop().create_future()
        try:
            self._relay()
            await self._waiter
        finally:
            self._write = None

    @property
    def error(self) -> Exception | None:
        """Why the request ended early, if that was due to its own options or size."""
        return self._state.error

    def limit_output(self, num_tokens: int, reserve: Callable[[], int]) -> None:
        """Past this many tokens, `reserve` must grant more. What it raises aborts the request."""
        self._state.tokens_left, self._state.reserve = num_tokens, reserve

    def abort(self) -> None:
        """End every choice. Safe to call twice, and after the end."""
        self._engine._abort(self._state)

    def wake(self, is_behind: bool = False) -> None:
        if self._will_relay or self._waiter is None or self._waiter.done():  # done: cancelled
            return
        if self._write is None:
            self._waiter.set_result(None)
        elif is_behind:
            self._will_relay = True
            self._waiter.get_loop().call_soon(self._relay)
        else:
            self._relay()

    def _relay(self) -> None:
        state, write, self._will_relay = self._state, self._write, False
        is_over = not state.num_open_choices or self._engine.errored
        try:
            if write is None or is_over or (state.changed and not write(state.take_text())):
                self._write = None
                self.wake()
        except Exception as error:  # its reader's to handle; in a step, it would end the engine
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_exception(error)
