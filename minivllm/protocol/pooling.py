"""PoolingParams, and the messages of a pooling request, which returns vectors and not tokens."""

from __future__ import annotations

import copy
import numbers
from dataclasses import dataclass

from minivllm.protocol.errors import RequestError

POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")


@dataclass
class PoolingParams:
    """The options of one request to embed, classify or score. Public; see docs/pooling.md."""

    task: str | None = None  # default: the task of the method called, or else the model's
    dimensions: int | None = None  # truncate an embedding to this size, then normalize
    use_activation: bool | None = None  # normalize, or give probabilities; None: model's default
    normalize: bool | None = None  # this and the next two are aliases of use_activation
    activation: bool | None = None
    softmax: bool | None = None
    truncate_prompt_tokens: int | None = None  # tokens to keep; -1 is as many as fit
    truncation_side: str = "right"  # the end that is cut off
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.validate()

    def clone(self) -> PoolingParams:
        return copy.copy(self)

    def validate(self) -> None:
        """Validate every field, and fold the aliases into `use_activation`."""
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
    """The pooling options of a request, as the core and the workers see them."""

    is_per_token: bool = False
    reads_every_token: bool = True  # if so, the request cannot use the prefix cache
    has_head: bool = True  # whether to apply the layers that follow the pooling
    dimensions: int | None = None
    activation: str = "identity"  # or "normalize", "sigmoid", "softmax", "tanh"
    token_type_ids: list[int] | None = None  # None means type 0 for every token


@dataclass(slots=True)
class Pooled:
    """The result of a pooling request: one vector, or one per token."""

    shape: tuple[int, ...]
    data: bytes  # float32
