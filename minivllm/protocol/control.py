"""What an RL loop changes in a running engine: its weights, and whether it sleeps or is paused.

The front end keeps the newest ControlState, and a core that replaces a dead one starts from it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from minivllm.protocol.errors import RequestError

MEMORY_TAGS = frozenset({"weights", "kv_cache"})
Shapes = dict[str, list[int]]  # each weight's shape, by its name in the checkpoint


@dataclass(frozen=True)
class WeightState:
    """Where the weights came from: a checkpoint folder, and any tensors sent since."""

    # An identity is equal only for equal weights, even across processes, so it can key stored KV.
    identity: str = ""
    folder: str | None = None  # a folder of None means the model that the engine started with
    replaced: frozenset[str] = frozenset()  # the names of the weights that were sent as tensors
    missing: frozenset[str] = frozenset()  # nothing runs until the missing weights are sent

    def without_tensors(self) -> WeightState:
        """The state after the weights' memory is lost: sent tensors cannot be read again."""
        return replace(self, missing=self.missing | self.replaced)


@dataclass(frozen=True)
class ControlState:
    weights: WeightState = WeightState()
    weight_version: str = "default"  # the caller chooses the weight version label
    sleep_level: int = 0
    asleep: frozenset[str] = frozenset()  # the sleeping parts: any of MEMORY_TAGS and "scheduling"
    is_paused: bool = False
    is_updating: bool = False

    @property
    def is_stopped_by_caller(self) -> bool:
        """Whether the caller has stopped the engine, and is expected to start it again."""
        return bool(self.asleep) or self.is_paused or self.is_updating

    @property
    def is_blocked(self) -> bool:
        """Whether no step can run: paused, asleep, updating or short of weights."""
        return self.is_stopped_by_caller or bool(self.weights.missing)

    def why_blocked(self) -> str:
        if self.asleep:
            return f"The engine is asleep ({', '.join(sorted(self.asleep))}). Call wake_up()."
        if self.is_updating:
            return "A weight update is open. Call finish_weight_update()."
        if self.is_paused:
            return "The engine is paused. Call resume_generation()."
        return describe_missing(self.weights.missing)


def describe_missing(names: frozenset[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return (
        f"The engine lacks the weights {min(names)}{more}: a restart or sleep at level 2 dropped "
        "them, or an update did not end. Send them with update_weights()."
    )


def check_pause_mode(mode: str, level: int = 0) -> None:
    """Validate the arguments of a pause or a sleep, before any request is aborted."""
    if mode not in ("abort", "wait", "keep"):
        raise RequestError(f"mode must be abort, wait or keep, got {mode!r}.", "mode")
    if level not in (0, 1, 2):
        raise RequestError(f"level must be 0, 1 or 2, got {level!r}.", "level")
