"""Supervisor: keeps one core serving. It replaces a core that dies, and resumes its requests.

A request is resumed by adding it to the new core with its prompt, seed and output so far. Each
core has its own sockets, so no message from a dead core can arrive late.

After a crash, every open request is a suspect. Each gets a trial: it runs alone on the new core.
The request that crashes the core again fails, and the others are resumed together.
"""

from __future__ import annotations

import asyncio
import enum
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
from minivllm.engine.supervision.core_client import CoreClient, CoreConnection, Fault
from minivllm.engine.supervision.launch import CoreLauncher
from minivllm.engine.supervision.watchdog import Watchdog
from minivllm.ipc.channel import MAX_MESSAGES_PER_TURN
from minivllm.ipc.pending import PendingCalls, new_call_id
from minivllm.ipc.restarts import RestartBudget, is_recent
from minivllm.ipc.rpc import Call, Failed, Reply, encode
from minivllm.protocol.control import ControlState, WeightState
from minivllm.protocol.core import EngineCoreOutput, EngineCoreOutputs, SchedulerStats
from minivllm.protocol.errors import EngineDeadError

logger = logging.getLogger(__name__)

# A request suspected of a crash is cleared after several steps, as a crash loses steps in flight.
TRIAL_STEPS = 8
_OTHER_WEIGHTS = "The engine restarted, and the model's files had changed. Send it again."
_NO_TENSORS = "The engine restarted, and lost the weights that were sent as tensors."
_BLOCKS_CALL_ID = -2  # the call id with which the dashboard asks for the map of KV blocks


class CorePhase(enum.Enum):
    SERVING = enum.auto()
    DYING = enum.auto()  # the core has failed, and its process is not gone yet
    ABSENT = enum.auto()  # the system refused to start a process
    LOADING = enum.auto()
    TRYING = enum.auto()  # requests suspected of a crash run on the new core, while others wait
    DEAD = enum.auto()  # the core will not be restarted again
    UNLOADED = enum.auto()  # a model that loads on demand has no core for now


_WITHOUT_PROCESS = (CorePhase.ABSENT, CorePhase.UNLOADED)


@dataclass
class SupervisorEvents:
    on_step: Callable[[EngineCoreOutputs, int], None]  # on_step also gets the replica's rank
    on_restart: Callable[[Fault, int], None]
    on_death: Callable[[], None]
    on_change: Callable[[], None] = lambda: None  # on_change reports a new phase or control state
    on_restored: Callable[[int], None] = lambda rank: None  # runs before a new core gets requests


class Supervisor:
    """Runs in callbacks of one event loop. `client` is ready, and `config` has its capacity."""

    def __init__(
        self,
        client: CoreConnection,
        config: AsyncConfig,
        events: SupervisorEvents,
        rank: int = 0,
        launch: CoreLauncher = CoreClient,
    ) -> None:
        self.client, self.rank = client, rank
        self.label = f"Replica {rank}: " if config.parallel_config.data_parallel_size > 1 else ""
        self.phase = CorePhase.SERVING
        self.cause_of_death: str | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        # A new core gets the control state and then the standing calls, before any request resumes.
        self.state = ControlState()
        self.standing_calls: dict[str, tuple[str, list[Any]]] = {}
        self.blocks: dict[str, Any] | None = None  # the core's latest map of its KV blocks
        self._awaits_blocks = False
        self._config = config
        self._events = events
        self._launch = launch
        self._loaded: WeightState | None = None  # the weights that a new local core was started on
        self._last_weights = ""  # the identity of the previous core's weights
        self._requests: dict[RequestState, None] = {}  # the unfinished requests, oldest first
        self._calls = PendingCalls()
        self._fatal_calls: set[int] = set()  # the ids of the calls pending at the last crash
        self.watchdog = Watchdog(client.pid, config)
        self._timer: asyncio.TimerHandle | None = None
        self._fault: Fault | None = None  # the core's fault is kept while the phase is DYING
        self._is_ending = self._is_retiring = False
        self._ready_ts: float | None = time.monotonic()
        self._restarts = RestartBudget(config.max_core_restarts)
        self._num_excused = 0  # restarts caused by requests that then failed their trial
        self._suspects: deque[RequestState] = deque()
        self._on_trial: RequestState | None = None
        self._trial_steps = 0
        self._has_failed_to_load = self._is_restoring = False

    def add(self, state: RequestState, rank: int | None = None, *, resumes: bool = False) -> None:
        if self.phase is CorePhase.SERVING and resumes:
            self._resume(state)
        elif self.phase is CorePhase.SERVING:
            self._send(wire.Add(state.request.core))
        self._requests[state] = None
        self._report_while_stalled()

    def abort(self, core_ids: list[str]) -> None:
        if self.phase in (CorePhase.SERVING, CorePhase.TRYING):
            self._send(wire.Abort(core_ids))

    def remove(self, state: RequestState) -> None:
        """The request has ended, and must not be resumed."""
        del self._requests[state]
        if state.choices[0].finish_reason in ("stop", "length"):
            # A request succeeded, so the failed ones caused their crashes and the core is sound.
            self._restarts.refund(self._num_excused)
            self._num_excused = 0
        elif state.choices[0].finish_reason == "abort":
            self._report_while_stalled()

    async def call(self, method: str, *args: Any) -> Any:
        """Call a method of the core. If the core is killed meanwhile, the next core is asked."""
        return (await self.post(Call(method, list(args), call_id=new_call_id()))).unwrap()

    def post(self, call: Call) -> asyncio.Future[Reply]:
        if self.phase is CorePhase.SERVING:
            self._send(call)
        else:
            encode(call)  # encoding now makes unserializable arguments raise to the caller
        return self._calls.add(call)

    def set_standing_call(self, method: str, *args: Any) -> None:
        """Call a method of this core and of every later one. Nobody waits for the reply."""
        self.standing_calls[method] = (method, list(args))
        if self.phase in (CorePhase.SERVING, CorePhase.TRYING):
            self._send(Call(method, list(args)))

    def ask_for_blocks(self) -> None:
        """Refresh `blocks`. At most one such call is pending, however many dashboards ask."""
        if self.phase is CorePhase.SERVING and not self._awaits_blocks:
            self._awaits_blocks = True
            self._send(Call("describe_blocks", call_id=_BLOCKS_CALL_ID))

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    def report_to(self, events: SupervisorEvents) -> list[RequestState]:
        """Become one of several replicas. Returns the open requests."""
        self._events, self.label = events, f"Replica {self.rank}: "
        return list(self._requests)

    def retire(self) -> None:
        """End this replica for good. Its phase is DEAD once the core's memory is free."""
        self._is_retiring = True
        fault = Fault("killed", "It was removed.", from_outside=True)
        if self.phase in _WITHOUT_PROCESS:
            self._restart(fault)
        elif self.phase is not CorePhase.DEAD:
            self.mark_failed(fault)

    # Methods that Replicas calls while this replica's core is down.

    def follow(self, leader: Supervisor) -> None:
        """Copy the leading replica's state, and keep exactly the calls that it has not answered."""
        self.state = replace(leader.state, weights=leader.state.weights.without_tensors())
        own, self._calls = self._calls, PendingCalls()
        for call_id, (call, future) in leader._calls.items():
            if call_id not in own:
                own[call_id] = (call, unawaited := future.get_loop().create_future())
                unawaited.cancel()
            if call_id not in self._fatal_calls:
                self._calls[call_id] = own.pop(call_id)
        for _, future in own.values():
            if not future.done():
                future.set_result(None)

    @property
    def suspects(self) -> list[RequestState]:
        return [s for s in (self._on_trial, *self._suspects) if s and s in self._requests]

    @property
    def can_try_suspects(self) -> bool:
        is_broken = self.phase is CorePhase.DEAD or self._has_failed_to_load
        return self.phase is CorePhase.TRYING or not (is_broken or self.state.weights.missing)

    def release_requests(self, *, keep_suspects: bool) -> list[RequestState]:
        """Remove and return the requests that another replica is to resume."""
        held = dict.fromkeys(self.suspects if keep_suspects else ())
        given = [state for state in self._requests if state not in held]
        self._requests = {state: None for state in self._requests if state in held}
        if given and self.phase is not CorePhase.TRYING:
            self._report([])
        return given

    def fail(self, states: Iterable[RequestState], error: str) -> None:
        ids = [choice.core_id for state in states for choice in state.open_choices]
        self._report([EngineCoreOutput(id_, [], "error", error=error) for id_ in ids])

    def fail_for_lost_tensors(self) -> None:
        self.fail(self._requests, _NO_TENSORS)

    def fail_begun_requests(self) -> None:
        """Fail the requests that have output, which must not continue on other weights."""
        begun = [s for s in self._requests if any(choice.token_ids for choice in s.choices)]
        self.fail(begun, _OTHER_WEIGHTS)

    # Handling the core's messages.

    def _on_messages(self, limit: int = MAX_MESSAGES_PER_TURN) -> None:
        if self.loop is None or self.phase in _WITHOUT_PROCESS:
            return
        try:
            for _ in range(limit):
                if self.loop is None or (message := self.client.receive()) is None:
                    return
                self._handle(message)
            self.loop.call_soon(self._on_messages)
        except Exception as error:  # asyncio would only log an error, and every stream would hang
            logger.exception("Cannot process the core's output.")
            self._die(f"The engine failed. {type(error).__name__}: {error}")

    def _handle(self, message: wire.FromCore) -> None:
        self.watchdog.note_progress()
        match message:
            # A dying core's steps are dropped, as its requests may have moved to another replica.
            case wire.StepDone(step) if self.phase is not CorePhase.DYING:
                if self.phase is not CorePhase.SERVING:
                    step.stats.num_waiting += len(self._requests) - (self._on_trial is not None)
                self._events.on_step(step, self.rank)
                if self.phase is CorePhase.TRYING:
                    self._follow_trial(step)
            case wire.CallDone(reply) if reply.call_id == _BLOCKS_CALL_ID:
                if self.phase is CorePhase.SERVING:
                    self.blocks = None if reply.error else reply.unwrap()
                    self._awaits_blocks = False
            case wire.CallDone(reply, state) if reply.call_id in self._calls:
                self.state = state
                self._calls.resolve(reply)
                self._events.on_change()
            case wire.CallDone(Reply(error=error)) if error is not None:
                self.mark_failed(Fault("crashed", f"Cannot restore EngineCore. {error.message}"))
            case Failed():
                self.mark_failed(Fault.of(message))
            case wire.Ready() if self.phase is CorePhase.LOADING:
                self.phase, self._ready_ts = CorePhase.TRYING, time.monotonic()
                self._has_failed_to_load, self._is_restoring = False, True
                self._restore()
                self._fail_if_weights_changed()
                if self.state.is_blocked:  # a paused core cannot retry the suspected requests
                    self._suspects.clear()
                if self.client.is_idle:
                    self._try_next()

    def _restore(self) -> None:
        weights, loaded = self.state.weights, self._loaded or WeightState()
        is_current = (weights.folder, weights.identity) == (loaded.folder, loaded.identity)
        if weights.folder and not is_current:
            # The weights were updated while this core loaded, or it was started on another host.
            is_same = weights.folder == (loaded.folder or self._config.model_config.source.name)
            reload = ["reload_weights", [None if is_same else weights.folder], {}]
            self._send(Call("call_workers", reload))
        if self.state != ControlState():
            self._send(wire.Restore(self.state))
        for method, args in self.standing_calls.values():
            self._send(Call(method, args))

    def _fail_if_weights_changed(self) -> None:
        """If the checkpoint was overwritten, resuming would join the text of two models."""
        has_changed = self._last_weights not in ("", self.client.weights_identity)
        if has_changed and not self.state.weights.missing:
            logger.warning("%sThe model's files have changed since the last load.", self.label)
            self.fail_begun_requests()

    def _report_while_stalled(self) -> None:
        """Update the metrics while there is no core to send steps."""
        if self.phase in (CorePhase.DYING, CorePhase.ABSENT, CorePhase.LOADING):
            self._report([])

    def _report(self, outputs: list[EngineCoreOutput]) -> None:
        stats = SchedulerStats(num_waiting=len(self._requests))
        self._events.on_step(EngineCoreOutputs(outputs, stats, time.monotonic()), self.rank)

    # Trials of the requests suspected of a crash.

    def _follow_trial(self, step: EngineCoreOutputs) -> None:
        # Wait until the core is idle, so that a crash is not attributed to the next suspect.
        if self.client.is_idle:
            self._try_next()
        elif step.outputs and self._on_trial is not None:
            self._trial_steps += 1
            if self._trial_steps == TRIAL_STEPS:
                self.abort([choice.core_id for choice in self._on_trial.open_choices])

    def _try_next(self) -> None:
        self._on_trial, self._trial_steps = None, 0
        if self._is_restoring:
            self._is_restoring = False
            self._events.on_restored(self.rank)
        while self._suspects:
            if (suspect := self._suspects.popleft()) in self._requests:
                self._on_trial = suspect
                self._resume(suspect)
                self._events.on_change()
                return
        self.phase = CorePhase.SERVING
        for call, _ in self._calls.values():
            self._send(call)
        for state in self._requests:
            self._resume(state)
        self._report_serving()
        self._events.on_change()

    def _report_serving(self) -> None:
        logger.info("%sEngineCore is back. Resumed %d requests.", self.label, len(self._requests))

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
        # Try the likeliest cause first: the newest of the requests that could have been running.
        requests, count = list(self._requests), self._config.scheduler_config.max_num_seqs
        self._suspects = deque(requests[:count][::-1] + requests[count:])
        self._fatal_calls = set(self._calls)
        self._calls.fail_all(RuntimeError(fault.message))  # a retry might crash every core

    # Restarting the core.

    def _tick(self) -> None:
        self._on_messages()
        self._timer = None
        if self.phase is CorePhase.ABSENT:
            self._restart(Fault("crashed", "EngineCore could not be started."))
        elif self.loop is not None and (
            self.phase is not CorePhase.SERVING or not self.client.is_idle
        ):
            self._start_timer()
            fault = self.watchdog.check(is_loading=self.phase is CorePhase.LOADING)
            if fault is not None and self.phase is CorePhase.DYING:
                self._die(f"{fault.message} It cannot be killed. Check the device's driver.")
            elif fault is not None:
                self.mark_failed(fault)

    def mark_failed(self, fault: Fault) -> None:
        """Kill the core. The next one starts once the process is gone and its memory is free."""
        if self._fault is None:
            self._fault = fault
            if self.phase is CorePhase.SERVING and not fault.from_outside:
                self._name_suspects(fault)
        self.phase, self.blocks, self._awaits_blocks = CorePhase.DYING, None, False
        self.watchdog.note_progress()
        self.client.kill()
        self._events.on_change()

    def _on_exit(self) -> None:
        if self._is_ending:
            return
        self._on_messages(sys.maxsize)  # a core's Failed message says more than its exit status
        if self.phase is CorePhase.DEAD:
            return
        self.mark_failed(self.client.read_exit())
        self._remove_readers()
        self.client.shutdown()
        assert self._fault is not None
        fault, self._fault = self._fault, None
        self._assign_blame(fault)
        self._restart(fault)

    def _restart(self, fault: Fault) -> None:
        if self._is_retiring:  # an empty step leaves its gauges at zero
            self._events.on_step(
                EngineCoreOutputs([], SchedulerStats(), time.monotonic()), self.rank
            )
            self._die("It was removed.", logging.INFO)
            return
        if self._ready_ts is not None and not is_recent(self._ready_ts):
            self._restarts.expire()
            self._num_excused = 0
        self._has_failed_to_load, self._ready_ts = self._ready_ts is None, None
        is_free = fault.kind in ("lost", "absent")  # a remote engine may rejoin at any time
        try:
            message = fault.message if is_free else self._restarts.spend(fault.message)
        except EngineDeadError as error:
            self._die(str(error))
            return
        logger.warning("%s%s", self.label, message)
        self._events.on_restart(fault, self.rank)
        self._events.on_change()
        self._drop_weights_from_tensors()
        self._start_core()

    def _start_core(self) -> None:
        self._last_weights = self.client.weights_identity or self._last_weights
        model = self._config.model_config.with_weights_from(self.state.weights.folder)
        try:
            self.client = self._launch(replace(self._config, model_config=model))
        except EngineDeadError as error:  # a lack of memory or descriptors may be temporary
            logger.error("%s", error)
            self.phase = CorePhase.ABSENT
        else:
            self.phase = CorePhase.LOADING
            self._loaded = self.state.weights if self.client.pid else None
            self.watchdog = Watchdog(self.client.pid, self._config)
        self._add_readers()
        self._report_while_stalled()

    def _drop_weights_from_tensors(self) -> None:
        """Weights sent as tensors died with the core. No stream may go on with the older ones."""
        if self.state.weights.replaced:
            self.state = replace(self.state, weights=self.state.weights.without_tensors())
            logger.error("%s%s It is not ready until they are sent again.", self.label, _NO_TENSORS)
            self.fail_for_lost_tensors()
            self._events.on_change()

    def shutdown(self) -> None:
        """Safe to call from any thread, and twice."""
        self._is_ending = True
        arguments = ("The engine was shut down.", logging.DEBUG)
        loop = self.loop
        if loop is not None and loop.is_running() and loop is not asyncio._get_running_loop():
            loop.call_soon_threadsafe(self._die, *arguments)  # only the loop's thread uses sockets
            self.client.kill(wait=True)
        else:
            self._die(*arguments)

    def _die(self, cause: str, log_level: int = logging.ERROR) -> None:
        if self.phase is not CorePhase.DEAD:
            logger.log(log_level, "%s%s", self.label, cause)
            self._remove_readers()
            self.phase, self.cause_of_death, self.loop = CorePhase.DEAD, cause, None
            self.client.shutdown()
            self._events.on_change()
            self._requests.clear()
            self._calls.fail_all(EngineDeadError(cause))
            self._events.on_death()

    # The event loop.

    def listen(self, loop: asyncio.AbstractEventLoop) -> None:
        self._remove_readers()
        self.loop = loop
        self._add_readers()

    def _add_readers(self) -> None:
        assert self.loop is not None
        if self.phase not in _WITHOUT_PROCESS:
            self.loop.add_reader(self.client.message_fd, self._on_messages)
            self.loop.add_reader(self.client.exit_fd, self._on_exit)
            self.loop.call_soon(self._on_messages)
        self._start_timer()

    def _remove_readers(self) -> None:
        if self.loop is not None and not self.loop.is_closed() and self.client.is_open:
            self.loop.remove_reader(self.client.message_fd)
            self.loop.remove_reader(self.client.exit_fd)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    def _send(self, message: wire.ToCore) -> None:
        self.client.send(message)
        self._start_timer()

    def _start_timer(self) -> None:
        """The watchdog's timer runs only while the core has work, so an idle engine never wakes."""
        if self._timer is None and self.loop is not None and not self.loop.is_closed():
            self._timer = self.loop.call_later(self.watchdog.interval, self._tick)
