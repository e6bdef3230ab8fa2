"""Constraints: holds a request back while its grammar compiles, then computes its logit masks.

Both run on background threads, overlapped with the steps. The scheduler knows of neither.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from minivllm.core.request import Request, Status
from minivllm.protocol.core import Constraint, EngineCoreRequest, TokenTable
from minivllm.protocol.step import SchedulerOutput, TokenMasks

if TYPE_CHECKING:
    from minivllm.core.grammar import GrammarCompiler, GrammarCursor

# A step's logit masks and, by slot, the errors of requests whose grammar cannot continue.
Masked = tuple[TokenMasks | None, dict[int, str]]
_IDLE_SECONDS = 0.005  # the longest that an idle core blocks on a grammar compilation
# Grammars with more characters may take seconds to compile, so they get a separate thread.
_LONG_GRAMMAR = 2**14


class Constraints:
    def __init__(self) -> None:
        self._table: TokenTable | None = None
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()
        self._compiling = {
            is_long: ThreadPoolExecutor(1, "grammar-compiler") for is_long in (False, True)
        }
        self._masking = ThreadPoolExecutor(1, "grammar-masks")
        self.reset()

    def reset(self) -> None:
        """Forget the requests, and keep the compiled grammars."""
        # Requests waiting for compilation, oldest first: (request, future, is a long grammar).
        self.held: dict[str, tuple[EngineCoreRequest, Future[GrammarCursor], bool]] = {}
        self.cursors: WeakKeyDictionary[Request, GrammarCursor] = WeakKeyDictionary()

    def hold(self, spec: EngineCoreRequest) -> None:
        assert spec.constraint is not None
        self._table = self._table or spec.constraint.table
        is_long = len(spec.constraint.grammar or "") > _LONG_GRAMMAR
        future = self._compiling[is_long].submit(self._start, spec, spec.constraint)
        self.held[spec.request_id] = replace(spec, constraint=None), future, is_long

    def abort(self, request_id: str) -> None:
        if request_id in self.held:
            self.held.pop(request_id)[1].cancel()

    def take_compiled(self, is_idle: bool) -> Iterator[tuple[EngineCoreRequest, GrammarCursor]]:
        """Yield compiled requests in arrival order; short grammars do not wait for long ones."""
        if is_idle and self.held:
            wait([next(reversed(self.held.values()))[1]], _IDLE_SECONDS)
        busy: set[bool] = set()
        for spec, future, is_long in list(self.held.values()):
            if is_long in busy or not future.done():
                busy.add(is_long)
            else:
                del self.held[spec.request_id]
                yield spec, future.result()

    def masks_for(
        self, step: SchedulerOutput, holders: list[Request | None], *, is_settled: bool
    ) -> Callable[[], Masked]:
        """Returns a function that gives the step's masks. Call it once earlier steps have finished.

        If they already have (`is_settled`), the masks start computing now, in the background.
        """
        to_mask = []
        if self.cursors:
            row = 0
            for slot in itertools.compress(step.slots, step.samples):
                draft = step.drafts.get(slot, [])
                if (request := holders[slot]) and (cursor := self.cursors.get(request)):
                    to_mask.append((row, request, cursor, draft))
                row += 1 + len(draft)
        if not to_mask:
            return lambda: (None, {})
        compute = functools.partial(self._compute_masks, to_mask)
        return self._masking.submit(compute).result if is_settled else compute

    def shutdown(self) -> None:
        for threads in (*self._compiling.values(), self._masking):
            threads.shutdown(wait=False, cancel_futures=True)

    def _start(self, spec: EngineCoreRequest, constraint: Constraint) -> GrammarCursor:
        from minivllm.core.grammar import GrammarCompiler  # importing llguidance is slow

        assert self._table is not None
        with self._compiler_lock:
            compiler = self._compiler = self._compiler or GrammarCompiler(self._table)
        cursor = compiler.start(constraint, spec.params.stop_token_ids or [])
        cursor.follow(spec.output_token_ids)  # a resumed request already has output tokens
        return cursor

    def _compute_masks(
        self, to_mask: list[tuple[int, Request, GrammarCursor, list[int]]]
    ) -> Masked:
        masked: list[tuple[int, GrammarCursor, int | None]] = []  # a draft row has no slot
        for first_row, request, cursor, draft in to_mask:
            cursor.follow(request.token_ids[request.num_prompt_tokens + cursor.num_tokens :])
            if request.status is not Status.RUNNING:
                continue  # the request finished in the previous step, so its sample is discarded
            assert len(request.token_ids) + 1 == request.num_tokens
            masked.append((first_row, cursor, request.slot))
            for row, token_id in enumerate(draft, first_row + 1):
                cursor = cursor.fork()
                cursor.follow([token_id])
                masked.append((row, cursor, None))
        masked = [each for each in masked if not each[1].allows_all]
        if not masked:
            return None, {}
        assert self._compiler is not None
        bits, errors = self._compiler.compute_masks([cursor for _, cursor, _ in masked])
        # An error at a draft position only ends the draft, as that row's mask allows no token.
        by_slot = {slot: e for index, e in errors.items() if (slot := masked[index][2]) is not None}
        return TokenMasks([row for row, _, _ in masked], bits), by_slot
