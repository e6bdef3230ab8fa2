"""CompiledModel: the forward pass through torch.compile, for any number of tokens."""

from __future__ import annotations

import functools
import itertools
import os
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from minivllm.kernels.types import ForwardBatch
from minivllm.layers.cached import cached_layers
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.errors import ConfigError

OPAQUE_NAMESPACE = "minivllm_opaque"  # these custom ops only hide Python from the compiler


class CompiledModel:
    """The compiler sees each attention or recurrent layer as one op, from its inputs to its output.

    So it neither copies the KV cache to keep the graph free of writes, nor compiles again for
    another mix of requests, and a piecewise capture can still cut at attention. A layer that shares
    KV still runs after the one that writes it, because its queries depend on that one's output.
    """

    def __init__(self, model: CausalLM, backend: str) -> None:
        self._model = model
        self._layers = cached_layers(model)
        op = self._define_op()
        for index, layer in enumerate(self._layers):
            layer.opaque_op = functools.partial(_call_op, op, index)
        # torch keeps at most eight compilations for one code object, so each model gets its own.
        forward = types.FunctionType(_forward.__code__.replace(), globals())
        self._forward = torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)

    def compile(self, batches: Iterable[ForwardBatch], cache_dir: str) -> None:
        """Give a batch of one token and a larger one, since torch specializes on size 1."""
        try:
            os.makedirs(cache_dir, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot keep compiled code in {cache_dir}: {error.strerror}. "
                "Choose another folder with -cc.cache_dir."
            ) from error
        variable = "TORCHINDUCTOR_CACHE_DIR"  # Inductor has no argument for its cache folder
        before, os.environ[variable] = os.environ.get(variable), cache_dir
        try:
            for batch in batches:
                self(batch)
        finally:
            del os.environ[variable]
            os.environ.update({variable: before} if before else {})

    def __call__(self, batch: ForwardBatch) -> Tensor:
        self._batch = batch
        if len(batch.token_ids) > 1:
            for rows in batch.token_ids, batch.positions, batch.embeds, batch.stream:
                if rows is not None:
                    torch._dynamo.mark_dynamic(rows, 0)
        return self._forward(self._model, batch)

    def _define_op(self) -> Any:
        """The op takes the first free name, since its name is part of Inductor's cache key."""
        ops, owner = getattr(torch.ops, OPAQUE_NAMESPACE), weakref.proxy(self)
        name = next(name for i in itertools.count() if not hasattr(ops, name := f"attention_{i}"))

        def attend(q: Tensor, k: Tensor | None, v: Tensor | None, index: int) -> Tensor:
            return owner._layers[index].run(q, k, v, owner._batch)

        def fake(q: Tensor, k: Tensor | None, v: Tensor | None, index: int) -> Tensor:
            return q.new_empty(q.shape[0], owner._layers[index].out_features)

        library = torch.library.Library(OPAQUE_NAMESPACE, "FRAGMENT")
        weakref.finalize(self, library._destroy).atexit = False  # the op dies with the model
        library.define(f"{name}(Tensor q, Tensor? k, Tensor? v, int index) -> Tensor")
        library.impl(name, attend, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{OPAQUE_NAMESPACE}::{name}", fake, lib=library)
        return getattr(ops, name).default


def _forward(model: CausalLM, batch: ForwardBatch) -> Tensor:
    return model(batch)


def _call_op(op: Any, index: int, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
    return op(q, k, v, index)
