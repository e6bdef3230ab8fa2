"""Replicas: several Supervisors that look like one. It routes requests, and sends calls to all.

One replica that is up leads. Those that are down follow its state, so each comes back like the
others, and they hand their requests over. Only the suspects of a crash stay, for their trial: on
another replica, the culprit would crash that one too.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
from functools import partial
from typing import Any

from minivllm.engine.output_processor import RequestState
from minivllm.engine.supervision.core_client import Fault
from minivllm.engine.supervision.launch import Cores
from minivllm.engine.supervision.load_balancer import Router
from minivllm.engine.supervision.supervisor import Listeners, Phase, Supervisor, unwrap
from minivllm.protocol.control import ControlState
from minivllm.protocol.core import EngineCoreOutputs, EngineInfo, UtilityRequest, UtilityResult

logger = logging.getLogger(__name__)

_UP = (Phase.SERVING, Phase.TRYING)


class Replicas:
    def __init__(self, cores: Cores, infos: list[EngineInfo], listeners: Listeners) -> None:
        self.phase = Phase.SERVING  # while any replica serves
        self.cause_of_death: str | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.state = ControlState()  # the leader's
        self.standing_calls: dict[str, tuple[str, list[Any]]] = {}
        self.supervisors: list[Supervisor] = []
        self._cores, self._listeners = cores, listeners
        for rank, (client, config, launch) in enumerate(
            zip(cores.clients, cores.configs, cores.launchers, strict=True)
        ):
            own = Listeners(self._on_step, self._on_restart, self._on_death, self._reconcile)
            self.supervisors.append(
                Supervisor(client, config.settled(infos[rank]), own, rank, launch)
            )
            self.supervisors[-1].standing_calls = self.standing_calls
        cache = cores.configs[0].cache_config
        sizes = [
            info.kv_cache_tokens // cache.block_size * cache.enable_prefix_caching for info in infos
        ]
        self._router = Router(cache.block_size, sizes)
        self._can_restart = cores.configs[0].max_core_restarts > 0
        self._fit = list(range(len(infos)))  # the ranks that may get requests
        self._ranks: dict[str, int] = {}  # by the id of each choice of the open requests
        self._moved_suspects: set[RequestState] = set()
        self._call_ids = itertools.count()
        self._is_ending = False

    def add(self, state: RequestState, rank: int | None = None, *, resumes: bool = False) -> None:
        """A request that is pinned to a replica that is down goes to another."""
        ranks = self._fit or [each.rank for each in self._whole]
        rank = self._router.place(state.request.core, [rank] if rank in ranks else ranks)
        self._ranks.update((choice.core_id, rank) for choice in state.choices)
        self.supervisors[rank].add(state, resumes=resumes)

    def abort(self, core_ids: list[str]) -> None:
        for rank, ids in itertools.groupby(core_ids, self._ranks.__getitem__):
            self.supervisors[rank].abort(list(ids))

    def remove(self, state: RequestState) -> None:
        (rank,) = {self._ranks.pop(choice.core_id) for choice in state.choices}
        self._router.remove(state.request.core, state.choices[0].token_ids)
        self._moved_suspects.discard(state)
        self.supervisors[rank].remove(state)

    def rank_of(self, state: RequestState) -> int:
        return self._ranks[state.request.core.request_id]

    async def call(self, method: str, *args: Any) -> Any:
        """Waits for the replicas that are up, or else for the first to come back."""
        request = UtilityRequest(next(self._call_ids), method, list(args))
        asked, whole = self._living, self._whole
        replies = asyncio.gather(*(each.post(request) for each in asked), return_exceptions=True)
        replies.add_done_callback(partial(self._after_call, request, asked))
        outcomes = dict(zip(asked, await asyncio.shield(replies), strict=True))
        results = {each: r for each, r in outcomes.items() if isinstance(r, UtilityResult)}
        if not results:
            raise next(error for error in outcomes.values() if isinstance(error, Exception))
        results = {each: results[each] for each in whole if each in results} or results
        agree = len({result.error for result in results.values()}) == 1
        values = [unwrap(r, "" if agree else each.label) for each, r in results.items()]
        if method == "call_workers":
            return [value for of_replica in values for value in of_replica]
        return all(values) if method == "reset_prefix_cache" else values[0]

    def _after_call(self, call: UtilityRequest, asked: list[Supervisor], replies: Any) -> None:
        """A replica that failed to make a change that others made must not serve as it is."""
        outcomes = zip(asked, [] if replies.cancelled() else replies.result(), strict=False)
        results = {each: r for each, r in outcomes if isinstance(r, UtilityResult)}
        is_reload = call.args[:1] == ["reload_weights"]
        is_change = is_reload or call.method not in ("call_workers", "finish_weight_update")
        for each, result in results.items():
            if result.error is None:
                if call.method == "reset_prefix_cache" and result.result:
                    self._router.forget(each.rank)
            elif is_change and each.phase in _UP and any(not r.error for r in results.values()):
                message = f"EngineCore fell behind the other replicas. {result.error}"
                each.condemn(Fault("crashed", message, from_outside=True))

    def _reconcile(self) -> None:
        """After any change of a replica's phase or state."""
        if self._is_ending or not (living := self._living):
            return
        lead = min(living, key=lambda r: (r.phase not in _UP, len(r.state.weights.missing)))
        self.state = lead.state
        for each in (each for each in self.supervisors if each.phase not in _UP):
            weights = each.state.weights
            if weights.replaced and weights.missing < lead.state.weights.missing:
                each.fail_for_lost_tensors()  # it was the last to have them
            if each in living and lead.phase in _UP:
                each.follow(lead)
        self._fit = [each.rank for each in self._whole if each.phase is Phase.SERVING]
        self.phase = Phase.SERVING if self._fit else Phase.LOADING
        for each in self.supervisors:
            if each.phase is Phase.DEAD or (self._fit and each.phase is not Phase.SERVING):
                self._take_over(each)

    def _take_over(self, fallen: Supervisor) -> None:
        if not fallen.can_try_suspects:
            # A suspect gets its trial elsewhere, once, so that it cannot take every replica down.
            suspects = fallen.suspects
            doomed = [s for s in suspects if s in self._moved_suspects or not self._can_restart]
            self._moved_suspects.update(set(suspects) - set(doomed))
            if doomed:
                fallen.fail(doomed, "It may have crashed its replica, which did not come back.")
        if states := fallen.give_up():
            logger.info("%sMoving %d requests to other replicas.", fallen.label, len(states))
        for state in states:
            self._router.remove(state.request.core)
            self.add(state, resumes=True)

    def _on_step(self, step: EngineCoreOutputs, rank: int) -> None:
        for output in step.outputs:
            self._router.note_output(output.request_id)
        self._listeners.on_step(step, rank)

    def _on_restart(self, fault: Fault, rank: int) -> None:
        self._router.forget(rank)
        if fault.kind != "absent":
            self._listeners.on_restart(fault, rank)
        elif self.loop and not any(each.client.has_joined for each in self._living):
            self.cause_of_death = f"No replica is left. Replica {rank}: {fault.message}"
            logger.error("%s", self.cause_of_death)
            self.loop.call_soon(self.shutdown)

    def _on_death(self) -> None:
        if not self._living:
            causes = dict.fromkeys(str(each.cause_of_death) for each in self.supervisors)
            self.cause_of_death = self.cause_of_death or " ".join(causes)
            self.phase, self.loop = Phase.DEAD, None
            self._cores.shutdown()
            self._listeners.on_death()

    @property
    def _living(self) -> list[Supervisor]:
        return [each for each in self.supervisors if each.phase is not Phase.DEAD]

    @property
    def _whole(self) -> list[Supervisor]:
        """Those that lack no weights that the leader has."""
        missing = self.state.weights.missing
        return [each for each in self._living if each.state.weights.missing <= missing]

    def listen(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        for each in self._living:
            each.listen(loop)

    def shutdown(self) -> None:
        """From any thread. Safe to call twice."""
        self._is_ending = True
        for each in self.supervisors:
            each.shutdown()
