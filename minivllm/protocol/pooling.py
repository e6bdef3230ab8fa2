"""PoolingParams, and the messages of a request that ends in vectors and not in tokens."""

from __future__ import annotations

import copy
import numbers
from dataclasses import dataclass

from minivllm.protocol.errors import RequestError

POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")


@dataclass
class PoolingParams:
    """The options of one request to embed, classify or score. Public; see docs/pooling.md."""

    task: str | None = None  # default: the method's, or else the model's
    dimensions: int | None = None  # keep an embedding's first values, and then normalise
    use_activation: bool | None = None  # normalise, or give probabilities; default: the model's way
    normalize: bool | None = None  # these three are its older names
    activation: bool | None = None
    softmax: bool | None = None
    truncate_prompt_tokens: int | None = None  # keep this many; -1 is as many as fit
    truncation_side: str = "right"  # the end that is cut off
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.validate()

    def clone(self) -> PoolingParams:
        return copy.copy(self)

    def validate(self) -> None:
        """Check every field, and bring the older names under the new one."""
        switches = ("use_activation", "normalize", "activation", "softmax")
        choices = dict.fromkeys(switches, (None, True, False)) | {
            "task": (None, *POOLING_TASKS),
            "truncation_side": ("right", "left"),
            "add_special_tokens": (True, False),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise RequestError(f"{name} must be one of {allowed}, got {value!a:.80}.", name)
        for name, others in (("dimensions", ()), ("truncate_prompt_tokens", (-1,))):
            if (value := getattr(self, name)) is not None:
                is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
                if not is_integer or (value < 1 and value not in others):
                    raise RequestError(f"{name} must be 1 or more, got {value!a:.80}.", name)
                setattr(self, name, int(value))
        given = {getattr(self, name) for name in switches} - {None}
        if len(given) > 1:
            raise RequestError(f"{', '.join(switches)} are one option. Give one.", "use_activation")
        self.use_activation = bool(given.pop()) if given else None
        self.normalize = self.activation = self.softmax = None


@dataclass(slots=True)
class Pooling:
    """What the core and the workers know of such a request."""

    is_per_token: bool = False
    reads_every_token: bool = True  # so a cached prefix is of no use to it
    has_head: bool = True  # whether the layers after the pooling apply
    dimensions: int | None = None
    activation: str = "identity"  # or "normalize", "sigmoid", "softmax", "tanh"
    token_type_ids: list[int] | None = None  # None is all 0


@dataclass(slots=True)
class Pooled:
    """Its result."""

    shape: tuple[int, ...]
    data: bytes  # float32
