"""Supervisor: keeps one core serving. It replaces a core that dies, and resumes its requests.

Resuming is admitting: a request goes to the new core as its prompt, seed and output so far. Each
core has sockets of its own, so nothing that an old one said can arrive late.

After a crash, any open request may be the cause. Each then gets a trial, alone on the new core.
The one that crashes it again fails, and the others go on together.
"""

from __future__ import annotations

import asyncio
import enum
import itertools
import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.engine.output_processor import RequestState
from minivllm.engine.supervision import wire
from minivllm.engine.supervision.core_client import CoreClient, Fault
from minivllm.engine.supervision.watchdog import Watchdog
from minivllm.protocol.control import ControlState, WeightState
from minivllm.protocol.core import (
    EngineCoreOutput,
    EngineCoreOutputs,
    SchedulerStats,
    UtilityRequest,
    UtilityResult,
)
from minivllm.protocol.errors import EngineDeadError

logger = logging.getLogger(__name__)

HEALTHY_SECONDS = 600  # a core that has served this long starts the count of restarts again
# The steps that clear a suspect. More than one, as a crash loses those that were on their way.
TRIAL_STEPS = 8
_UNHEARD = -1  # the id of a call whose reply nobody waits for
_BLOCKS = -2  # and of the one that asks for the map of blocks
_NO_TENSORS = "The engine restarted, and lost the weights that were sent as tensors."
_OTHER_WEIGHTS = "The engine restarted, and the model's files had changed. Send it again."
_MAX_MESSAGES_PER_TURN = 16  # then the rest of the event loop gets its turn


class Phase(enum.Enum):
    SERVING = enum.auto()
    DYING = enum.auto()  # the core has failed, and its process is not gone yet
    ABSENT = enum.auto()  # the system refused to start a process
    LOADING = enum.auto()
    TRYING = enum.auto()  # one suspect runs, and all else waits
    DEAD = enum.auto()  # for good


@dataclass
class Listeners:
    on_step: Callable[[EngineCoreOutputs, int], None]  # with the replica's rank
    on_restart: Callable[[Fault, int], None]
    on_death: Callable[[], None]
    on_change: Callable[[], None] = lambda: None  # of the phase or the state


class Supervisor:
    """Driven by callbacks of one event loop. `client` is ready, and `config` is what it settled."""

    def __init__(
        self,
        client: CoreClient,
        config: AsyncConfig,
        listeners: Listeners,
        rank: int = 0,
        launch: Callable[[AsyncConfig], CoreClient] = CoreClient,
    ) -> None:
        self.client, self.rank = client, rank
        self.label = f"Replica {rank}: " if config.parallel_config.data_parallel_size > 1 else ""
        self.phase = Phase.SERVING
        self.cause_of_death: str | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        # What each new core is made from, and then told, in order, before any request resumes.
        self.state = ControlState()
        self.standing_calls: dict[str, tuple[str, list[Any]]] = {}
        self.blocks: dict[str, Any] | None = None  # the last map that this core gave
        self._awaits_blocks = False
        self._config = config
        self._listeners = listeners
        self._launch = launch
        self._loaded: WeightState | None = None  # what a new core was started on, if we chose
        self._last_weights = ""  # the identity of those that the core before this one held
        self._requests: dict[RequestState, None] = {}  # open ones, oldest first
        self._calls: dict[int, tuple[UtilityRequest, asyncio.Future[Any]]] = {}
        self._fatal_calls: set[int] = set()  # those that were open at the last crash
        self._call_ids = itertools.count()
        self._watchdog = Watchdog(client.pid, config)
        self._timer: asyncio.TimerHandle | None = None
        self._fault: Fault | None = None  # while DYING
        self._is_ending = False
        self._ready_ts: float | None = time.monotonic()
        self._num_restarts = 0
        self._num_excused = 0  # restarts that culprits caused
        self._suspects: deque[RequestState] = deque()
        self._on_trial: RequestState | None = None
        self._trial_steps = 0
        self._has_failed_to_load = False

    def add(self, state: RequestState, rank: int | None = None, *, resumes: bool = False) -> None:
        if self.phase is Phase.SERVING and resumes:
            self._resume(state)
        elif self.phase is Phase.SERVING:
            self._send(wire.Add(state.request.core))
        self._requests[state] = None
        self._report_while_stalled()

    def abort(self, core_ids: list[str]) -> None:
        if self.phase in (Phase.SERVING, Phase.TRYING):
            self._send(wire.Abort(core_ids))

    def remove(self, state: RequestState) -> None:
        """The request has ended, and must not be resumed."""
        del self._requests[state]
        if state.choices[0].finish_reason in ("stop", "length"):
            # The core works, so the culprits were to blame, and not a fault that all would meet.
            self._num_restarts = max(0, self._num_restarts - self._num_excused)
            self._num_excused = 0
        elif state.choices[0].finish_reason == "abort":
            self._report_while_stalled()

    async def call(self, method: str, *args: Any) -> Any:
        """Call a method of the core. If the core is killed meanwhile, the next one is asked."""
        return unwrap(await self.post(UtilityRequest(next(self._call_ids), method, list(args))))

    def post(self, request: UtilityRequest) -> asyncio.Future[Any]:
        if self.phase is Phase.SERVING:
            self._send(wire.Call(request))
        else:
            self.client.check_sendable(wire.Call(request))
        reply = asyncio.get_running_loop().create_future()
        self._calls[request.call_id] = (request, reply)
        return reply

    def ask_for_blocks(self) -> None:
        """Have `blocks` renewed. However many ask, a busy core has one question to answer."""
        if self.phase is Phase.SERVING and not self._awaits_blocks:
            self._awaits_blocks = True
            self._send(wire.Call(UtilityRequest(_BLOCKS, "describe_blocks")))

    # As one of several replicas, while the core is down.

    def follow(self, lead: Supervisor) -> None:
        """Take the leader's state, and exactly the calls that it has still to answer."""
        self.state = replace(lead.state, weights=lead.state.weights.without_tensors())
        own, self._calls = self._calls, {}
        for call_id, (request, reply) in lead._calls.items():
            if call_id not in own:
                own[call_id] = (request, unheard := reply.get_loop().create_future())
                unheard.cancel()
            if call_id not in self._fatal_calls:
                self._calls[call_id] = own.pop(call_id)
        for _, reply in own.values():
            if not reply.done():
                reply.set_result(None)

    @property
    def suspects(self) -> list[RequestState]:
        return [s for s in (self._on_trial, *self._suspects) if s and s in self._requests]

    @property
    def can_try_suspects(self) -> bool:
        is_broken = self.phase is Phase.DEAD or self._has_failed_to_load
        return self.phase is Phase.TRYING or not (is_broken or self.state.weights.missing)

    def give_up(self) -> list[RequestState]:
        """The requests that can go on elsewhere."""
        held = dict.fromkeys(self.suspects if self.can_try_suspects else ())
        given = [state for state in self._requests if state not in held]
        self._requests = {state: None for state in self._requests if state in held}
        if given and self.phase is not Phase.TRYING:
            self._report([])
        return given

    def fail(self, states: Iterable[RequestState], error: str) -> None:
        ids = [choice.core_id for state in states for choice in state.open_choices]
        self._report([EngineCoreOutput(id_, [], "error", error=error) for id_ in ids])

    def fail_for_lost_tensors(self) -> None:
        self.fail(self._requests, _NO_TENSORS)

    # The core's messages.

    def _on_messages(self, limit: int = _MAX_MESSAGES_PER_TURN) -> None:
        if self.loop is None or self.phase is Phase.ABSENT:
            return
        try:
            for _ in range(limit):
                if self.loop is None or (message := self.client.receive()) is None:
                    return
                self._handle(message)
            self.loop.call_soon(self._on_messages)
        except Exception as error:  # the loop would only log it, and every reader would hang
            logger.exception("Cannot process the core's output.")
            self._die(f"The engine failed. {type(error).__name__}: {error}")

    def _handle(self, message: wire.FromCore) -> None:
        self._watchdog.note_progress()
        match message:
            case wire.Step(step) if self.phase is not Phase.DYING:  # or its requests may have moved
                if self.phase is not Phase.SERVING:
                    step.stats.num_waiting += len(self._requests) - (self._on_trial is not None)
                self._listeners.on_step(step, self.rank)
                if self.phase is Phase.TRYING:
                    self._follow_trial(step)
            case wire.Reply(result) if result.call_id == _BLOCKS:
                if self.phase is Phase.SERVING:
                    self.blocks, self._awaits_blocks = result.result, False
            case wire.Reply(result, state) if result.call_id in self._calls:
                self.state = state
                _, reply = self._calls.pop(result.call_id)
                if not reply.done():  # its caller may have been cancelled
                    reply.set_result(result)
                self._listeners.on_change()
            case wire.Reply(result) if result.error is not None:
                self.condemn(Fault("crashed", f"Cannot restore EngineCore. {result.error}"))
            case wire.Failed():
                self.condemn(Fault.of(message))
            case wire.Ready() if self.phase is Phase.LOADING:
                self.phase, self._ready_ts = Phase.TRYING, time.monotonic()
                self._has_failed_to_load = False
                self._restore()
                self._end_outputs_of_other_weights()
                if self.state.is_halted:  # no trial could run
                    self._suspects.clear()
                if self.client.is_idle:
                    self._try_next()

    def _restore(self) -> None:
        weights, loaded = self.state.weights, self._loaded or WeightState()
        is_current = (weights.folder, weights.identity) == (loaded.folder, loaded.identity)
        if weights.folder and not is_current:
            # The other replicas were given it while this core loaded, or on another machine.
            is_same = weights.folder == (loaded.folder or self._config.model_config.source.name)
            reload = ["reload_weights", [None if is_same else weights.folder], {}]
            self._send(wire.Call(UtilityRequest(_UNHEARD, "call_workers", reload)))
        if self.state != ControlState():
            self._send(wire.Restore(self.state))
        for method, args in self.standing_calls.values():
            self._send(wire.Call(UtilityRequest(_UNHEARD, method, args)))

    def _end_outputs_of_other_weights(self) -> None:
        """If the checkpoint was overwritten, resuming would join the text of two models."""
        if self.client.weights_identity != self._last_weights and not self.state.weights.missing:
            logger.warning("%sThe model's files have changed since the last load.", self.label)
            begun = [s for s in self._requests if any(choice.token_ids for choice in s.choices)]
            self.fail(begun, _OTHER_WEIGHTS)

    def _report_while_stalled(self) -> None:
        """With no core to send steps, the gauges and counters would stand still."""
        if self.phase in (Phase.DYING, Phase.ABSENT, Phase.LOADING):
            self._report([])

    def _report(self, outputs: list[EngineCoreOutput]) -> None:
        stats = SchedulerStats(num_waiting=len(self._requests))
        self._listeners.on_step(EngineCoreOutputs(outputs, stats, time.monotonic()), self.rank)

    # Trials.

    def _follow_trial(self, step: EngineCoreOutputs) -> None:
        if self.client.is_idle:  # so no step of this suspect can be laid to the next
            self._try_next()
        elif step.outputs and self._on_trial is not None:
            self._trial_steps += 1
            if self._trial_steps == TRIAL_STEPS:
                self.abort([choice.core_id for choice in self._on_trial.open_choices])

    def _try_next(self) -> None:
        self._on_trial, self._trial_steps = None, 0
        while self._suspects:
            if (suspect := self._suspects.popleft()) in self._requests:
                self._on_trial = suspect
                self._resume(suspect)
                self._listeners.on_change()
                return
        self.phase = Phase.SERVING
        for request, _ in self._calls.values():
            self._send(wire.Call(request))
        for state in self._requests:
            self._resume(state)
        logger.info("%sEngineCore is back. Resumed %d requests.", self.label, len(self._requests))
        self._listeners.on_change()

    def _resume(self, state: RequestState) -> None:
        self._send(wire.Add(state.request.core, {c.index: c.token_ids for c in state.open_choices}))

    def _assign_blame(self, fault: Fault) -> None:
        tried, self._on_trial = self._on_trial, None
        if tried is not None and tried in self._requests:
            if fault.from_outside:
                self._suspects.appendleft(tried)
                return
            logger.error(
                "Request %r crashed EngineCore twice, and fails.", tried.request.request_id
            )
            self._suspects.clear()
            self._num_excused += 2
            error = "It crashed the engine twice, the second time alone. The log has the cause."
            self.fail([tried], error)

    def _name_suspects(self, fault: Fault) -> None:
        # The likeliest first: the newest of those that can have been running.
        requests, count = list(self._requests), self._config.scheduler_config.max_num_seqs
        self._suspects = deque(requests[:count][::-1] + requests[count:])
        self._fatal_calls = set(self._calls)
        self._fail_calls(RuntimeError(fault.message))  # made again, they might crash every core

    # From one core to the next.

    def _tick(self) -> None:
        self._on_messages()
        self._timer = None
        if self.phase is Phase.ABSENT:
            self._restart(Fault("crashed", "EngineCore could not be started."))
        elif self.loop is not None and (self.phase is not Phase.SERVING or not self.client.is_idle):
            self._watch()
            fault = self._watchdog.check(is_loading=self.phase is Phase.LOADING)
            if fault is not None and self.phase is Phase.DYING:
                self._die(f"{fault.message} It cannot be killed. Check the device's driver.")
            elif fault is not None:
                self.condemn(fault)

    def condemn(self, fault: Fault) -> None:
        """The next core starts once this one is gone, and its memory is free."""
        if self._fault is None:
            self._fault = fault
            if self.phase is Phase.SERVING and not fault.from_outside:
                self._name_suspects(fault)
        self.phase, self.blocks, self._awaits_blocks = Phase.DYING, None, False
        self._watchdog.note_progress()
        self.client.kill()
        self._listeners.on_change()

    def _on_exit(self) -> None:
        if self._is_ending:
            return
        self._on_messages(sys.maxsize)  # its last words say more than its exit status
        if self.phase is Phase.DEAD:
            return
        self.condemn(self.client.read_exit())
        self._unplug()
        self.client.shutdown()
        assert self._fault is not None
        fault, self._fault = self._fault, None
        self._assign_blame(fault)
        self._restart(fault)

    def _restart(self, fault: Fault) -> None:
        if self._ready_ts is not None and time.monotonic() - self._ready_ts >= HEALTHY_SECONDS:
            self._num_restarts = self._num_excused = 0
        self._has_failed_to_load, self._ready_ts = self._ready_ts is None, None
        limit = self._config.max_core_restarts
        if fault.kind in ("lost", "absent"):  # an engine may come back from these at any time
            logger.warning("%s%s", self.label, fault.message)
        elif self._num_restarts >= limit:
            bound = f"It has been restarted {limit} times, the bound of --max-core-restarts."
            self._die(f"{fault.message} {bound}" if limit else fault.message)
            return
        else:
            self._num_restarts += 1
            count = f"Restart {self._num_restarts} of at most {limit}."
            logger.warning("%s%s %s", self.label, fault.message, count)
        self._listeners.on_restart(fault, self.rank)
        self._listeners.on_change()
        self._drop_weights_from_tensors()
        self._last_weights = self.client.weights_identity or self._last_weights
        model = self._config.model_config.with_weights_from(self.state.weights.folder)
        try:
            self.client = self._launch(replace(self._config, model_config=model))
        except EngineDeadError as error:  # out of memory or descriptors, which may pass
            logger.error("%s", error)
            self.phase = Phase.ABSENT
        else:
            self.phase = Phase.LOADING
            self._loaded = self.state.weights if self.client.pid else None
            self._watchdog = Watchdog(self.client.pid, self._config)
        self._plug()
        self._report_while_stalled()

    def _drop_weights_from_tensors(self) -> None:
        """They died with the core, and no stream may go on with the older ones."""
        if self.state.weights.replaced:
            self.state = replace(self.state, weights=self.state.weights.without_tensors())
            logger.error("%s%s It is not ready until they are sent again.", self.label, _NO_TENSORS)
            self.fail_for_lost_tensors()
            self._listeners.on_change()

    def shutdown(self) -> None:
        """From any thread. Safe to call twice."""
        self._is_ending = True
        arguments = ("The engine was shut down.", logging.DEBUG)
        loop = self.loop
        if loop is not None and loop.is_running() and loop is not _running_loop():
            loop.call_soon_threadsafe(self._die, *arguments)  # the sockets belong to that thread
            self.client.kill()
            self.client.wait()
        else:
            self._die(*arguments)

    def _die(self, cause: str, log_level: int = logging.ERROR) -> None:
        if self.phase is not Phase.DEAD:
            logger.log(log_level, "%s%s", self.label, cause)
            self._unplug()
            self.phase, self.cause_of_death, self.loop = Phase.DEAD, cause, None
            self.client.shutdown()
            self._listeners.on_change()
            self._requests.clear()
            self._fail_calls(EngineDeadError(cause))
            self._listeners.on_death()

    def _fail_calls(self, error: Exception) -> None:
        for _, reply in self._calls.values():
            if not reply.done():
                reply.set_exception(error)
        self._calls.clear()

    # The event loop.

    def listen(self, loop: asyncio.AbstractEventLoop) -> None:
        self._unplug()
        self.loop = loop
        self._plug()

    def _plug(self) -> None:
        assert self.loop is not None
        if self.phase is not Phase.ABSENT:
            self.loop.add_reader(self.client.fds[0], self._on_messages)
            self.loop.add_reader(self.client.fds[1], self._on_exit)
            self.loop.call_soon(self._on_messages)
        self._watch()

    def _unplug(self) -> None:
        if self.loop is not None and not self.loop.is_closed() and self.client.is_open:
            for fd in self.client.fds:
                self.loop.remove_reader(fd)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    def _send(self, message: wire.ToCore) -> None:
        self.client.send(message)
        self._watch()

    def _watch(self) -> None:
        """The timer runs only while the core has work, so an idle engine never wakes."""
        if self._timer is None and self.loop is not None and not self.loop.is_closed():
            self._timer = self.loop.call_later(self._watchdog.interval, self._tick)


def unwrap(result: UtilityResult, label: str = "") -> Any:
    if result.error is not None:
        raise (ValueError if result.is_callers_fault else RuntimeError)(label + result.error)
    return result.result


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
