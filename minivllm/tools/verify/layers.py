"""Compares layer by layer. Each reference layer gets minivllm's input, so errors don't add up."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from minivllm.entrypoints.llm import LLM
from minivllm.layers.cached import cached_layers
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.tools.verify.reference import Reference


def record_streams(llm: LLM, token_ids: list[int]) -> dict[str, Tensor]:
    """The residual stream after the embedding and after each layer. `llm` must run eagerly."""
    llm.apply_model(_watch_layers)
    llm.generate({"prompt_token_ids": token_ids}, SamplingParams(max_tokens=1), use_tqdm=False)
    # Merge the pipeline stages' layers. Tensor-parallel ranks all have the same streams.
    return {name: x for streams in llm.apply_model(_streams_of) for name, x in streams.items()}


def _watch_layers(model: nn.Module) -> None:
    """Install recording hooks. Like `_streams_of`, this runs in each worker's process."""
    chunks: dict[str, list[Tensor]] = {}
    vars(model)["recorded_chunks"] = chunks

    def keep(name: str, values: Any) -> None:
        """Record the residual stream: x + residual in native layers, x alone in transformers'."""
        x, *rest = values if isinstance(values, tuple | list) else [values]
        residual = rest[0] if x.ndim == 2 and rest and isinstance(rest[0], Tensor) else 0
        chunks.setdefault(name, []).append((x.float() + residual).cpu())

    for path, layers in model.named_modules():
        if isinstance(layers, nn.ModuleList) and cached_layers(layers):
            layers[0].register_forward_pre_hook(
                lambda _, args, kwargs: keep("the embedding", args or kwargs["hidden_states"]),
                with_kwargs=True,
            )
            for index, layer in enumerate(layers):
                name = f"layer {index} ({path}.{index})"
                layer.register_forward_hook(lambda _, __, out, name=name: keep(name, out))
            break


def _streams_of(model: nn.Module) -> dict[str, Tensor]:
    chunks = vars(model)["recorded_chunks"]
    return {name: torch.cat(parts, dim=-2) for name, parts in chunks.items()}


def layer_errors(
    reference: Reference, token_ids: list[int], streams: dict[str, Tensor]
) -> dict[str, float]:
    """Each stream's relative L2 error against transformers, averaged over tokens."""
    decoder = reference.model.base_model.get_decoder()
    lists = (m for m in decoder.modules() if isinstance(m, nn.ModuleList))
    layers = next((m for m in lists if len(m) == len(streams) - 1), None)
    if not layers:
        return {}
    names, errors = list(streams), {}

    def compare(name: str, theirs: Any) -> Tensor:
        theirs = theirs[0] if isinstance(theirs, tuple | list) else theirs
        ours = streams[name].view(theirs.shape)
        size = torch.maximum(ours.norm(dim=-1), theirs.float().norm(dim=-1)).clamp(min=1e-12)
        errors[name] = ((ours - theirs).norm(dim=-1) / size).mean().item()
        return ours.to(theirs.dtype, copy=True)

    def substitute(name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        if args:
            return (compare(name, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": compare(name, kwargs["hidden_states"])}

    def finish(_: nn.Module, args: tuple, output: Any) -> None:
        compare(names[-1], output)

    with contextlib.ExitStack() as hooks:
        for name, layer in zip(names, layers, strict=False):
            hook = functools.partial(substitute, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        hooks.enter_context(layers[-1].register_forward_hook(finish))
        reference.logits(token_ids)
    return errors
