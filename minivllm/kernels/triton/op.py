"""Makes a launch a torch op, which graph recorders and torch.compile can see."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec

import torch

P = ParamSpec("P")

# torch.library.custom_op does the same, but runs several layers of Python on every call.
_LIBRARY = torch.library.Library("minivllm", "FRAGMENT")


def op(*mutates: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a function as minivllm::<its name>. It only writes to the arguments named here.

    The caller allocates the results, so tracing has nothing to compute. Whatever depends on the
    batch's shape is decided inside the op, where it cannot make torch.compile trace again.
    """

    def register(launch: Callable[P, None]) -> Callable[P, None]:
        name = launch.__name__
        _LIBRARY.define(name + torch.library.infer_schema(launch, mutates_args=mutates))
        _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"minivllm::{name}", lambda *_, **__: None, lib=_LIBRARY)
        return getattr(torch.ops.minivllm, name).default

    return register


# Triton's own two are wrapped for use inside kernels, which makes each call cost microseconds.


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(n: int) -> int:
    """The smallest one that is at least n."""
    return 1 << (n - 1).bit_length()
