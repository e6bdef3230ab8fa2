"""Registers a kernel launcher as a custom torch op, visible to graph capture and torch.compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec

import torch

P = ParamSpec("P")

# torch.library.custom_op also registers ops, but runs several layers of Python on every call.
_LIBRARY = torch.library.Library("minivllm", "FRAGMENT")


def op(*mutates: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a function as minivllm::<its name>. It may write only the arguments in `mutates`.

    The caller allocates the outputs, so tracing has nothing to compute. Whatever depends on the
    batch's shape is decided inside the op, where it cannot make torch.compile recompile.
    """

    def register(launch: Callable[P, None]) -> Callable[P, None]:
        name = launch.__name__
        _LIBRARY.define(name + torch.library.infer_schema(launch, mutates_args=mutates))
        _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"minivllm::{name}", lambda *_, **__: None, lib=_LIBRARY)
        return getattr(torch.ops.minivllm, name).default

    return register


# triton.cdiv and triton.next_power_of_2 are wrapped for kernels, and cost microseconds per call.


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(n: int) -> int:
    """The smallest power of 2 that is at least n."""
    return 1 << (n - 1).bit_length()
