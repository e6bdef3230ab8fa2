"""TransformersForCausalLM: runs any transformers decoder that passes the checks of probe.py."""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from minivllm.config import ModelConfig
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.attention import Attention
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.rotary import Rotary
from minivllm.layers.weights import Weight, vector_weight
from minivllm.models.causal_lm import CausalLM
from minivllm.models.hf.config import UnfitError, model_class, pin_rotary, read_config
from minivllm.models.hf.probe import build_empty, probe, run_head
from minivllm.models.shape import ModelShape, require, size

_SAVED_MASKS = r"\.(attn|attention)\.(masked_)?bias$"


class TransformersForCausalLM(CausalLM):
    """Attention, linear layers and the embedding run on minivllm's kernels, the rest on torch."""

    is_batch_invariant = False

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        require(config.hf_fields, "is_causal", True)
        # Gemma 4's "vision" is for image tokens, and this backend serves only text.
        require(config.hf_fields, "use_bidirectional_attention", False, "vision")
        try:
            hf_config = read_config(config)
            hf_class = model_class(hf_config, must_be_named=True)
            found = probe(hf_class, hf_config, config.max_model_len)
        except UnfitError:
            raise
        except Exception as error:  # the model may expect other inputs than a flat batch
            cause = " ".join(str(error).split())[:300]
            raise UnfitError(f"a trial run failed ({type(error).__name__}: {cause})") from error
        hf_model = build_empty(hf_class, hf_config, kernels.dtype)
        self.is_capturable = found.is_capturable
        self.tied_weights = dict(hf_model.all_tied_weights_keys)
        self._transforms = get_model_conversion_mapping(hf_model)
        # Kept outside the module tree, so that module paths match the checkpoint's names.
        self._parts = SimpleNamespace(model=hf_model, output_type=found.output_type)
        self._current = _CurrentBatch()
        decoder = hf_model.base_model.get_decoder()
        self._decoder_path = next(path for path, m in hf_model.named_modules() if m is decoder)

        self._replace_linears(hf_model, found.linears, kernels)
        self._allocate_the_rest(hf_model, kernels.device)
        no_rotary = Rotary(kernels.device, next(iter(found.specs.values())).head_dim, None)
        for path, spec in found.specs.items():
            layer = _PagedAttention(kernels, spec, no_rotary)
            layer.current = self._current
            hf_model.get_submodule(path).paged_attention = layer
        for name, child in hf_model._modules.items():
            self.add_module(name, child)

        width = hf_config.get_text_config().hidden_size
        inner = config.hf_fields.get("intermediate_size")
        windows = tuple(spec.window for spec in found.specs.values())
        inner = inner if isinstance(inner, int) else 4 * width
        self.shape = ModelShape(size(config.hf_fields, "vocab_size"), width, inner, windows)
        self._names = set(self.weights()) | set(self.tied_weights)
        self._paths = {name.rpartition(".")[0] for name in self._names}

    def forward(self, batch: ForwardBatch) -> Tensor:
        self._current.batch = batch  # not all models pass keywords on to their attention
        ids, positions = batch.token_ids[None].long(), batch.positions[None].long()
        decoder = self.get_submodule(self._decoder_path)
        return decoder(input_ids=ids, position_ids=positions, use_cache=False).last_hidden_state[0]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return run_head(self._parts.model, hidden, self._parts.output_type).float().contiguous()

    def set_max_length(self, length: int) -> None:
        super().set_max_length(length)
        pin_rotary(self, length)

    def weights(self) -> dict[str, Weight]:
        return super().weights() | {
            name: vector_weight(part, is_norm_weight="norm" in name.lower() and part.ndim == 1)
            for whole, tensor in self._parts.model.state_dict().items()
            if whole not in self.tied_weights
            for name, part in self._as_stored(whole, torch.atleast_1d(tensor))
        }

    def own_name(self, stored: str) -> str | None:
        hf_model, renamed = self._parts.model, stored
        for transform in self._transforms:
            if isinstance(transform, WeightRenaming):
                renamed, _ = transform.rename_source_key(renamed)
        names = [renamed, stored, f"{hf_model.base_model_prefix}.{renamed}"]
        if exact := [name for name in names if name in self._names or name in self._paths]:
            return exact[0]
        unused = [_SAVED_MASKS, *(hf_model._keys_to_ignore_on_load_unexpected or ())]
        if any(re.search(pattern, stored) for pattern in unused):
            return None
        return next((name for name in names if name.rpartition(".")[0] in self._paths), renamed)

    def _as_stored(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """transformers stacks a layer's experts, which checkpoints hold one by one."""
        for transform in self._transforms:
            steps = [type(step).__name__ for step in getattr(transform, "operations", ())]
            target, *sources = (
                re.sub(r"[\\^$]", "", pattern)
                for pattern in (transform.target_patterns[0], *transform.source_patterns)
            )
            if steps[:1] == ["MergeModulelist"] and name.endswith(target):
                if steps[1:] not in ([], ["Concatenate"]):
                    raise UnfitError("its experts are stored in a way of their own")
                for index, expert in enumerate(tensor):
                    for source, part in zip(sources, expert.chunk(len(sources)), strict=True):
                        yield name.removesuffix(target) + source.replace("*", str(index)), part
                return
        yield name, tensor

    def _replace_linears(self, hf_model: Any, linears: set[str], kernels: Kernels) -> None:
        table, head = hf_model.get_input_embeddings(), hf_model.get_output_embeddings()
        paths = {module: path for path, module in hf_model.named_modules()}
        shared = {name.rpartition(".")[0] for pair in self.tied_weights.items() for name in pair}
        replacements: dict[nn.Module, nn.Module] = {}
        if type(head) is nn.Linear and head.bias is None:
            if paths[head] not in shared:
                replacements[head] = _TokenMatrix(kernels, *head.weight.shape)
            elif type(table) is nn.Embedding and shared == {paths[head], paths[table]}:
                replacements[head] = replacements[table] = _TokenMatrix(kernels, *head.weight.shape)
        for module, path in paths.items():
            if path in linears - shared and module not in replacements:
                transposed = type(module) is not nn.Linear
                outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
                has_bias = module.bias is not None
                replacements[module] = BatchedLinear(
                    kernels, inputs, outputs, bias=has_bias, transposed=transposed
                )
        for module, replacement in replacements.items():
            hf_model.set_submodule(paths[module], replacement)

    def _allocate_the_rest(self, hf_model: Any, device: torch.device) -> None:
        for module in hf_model.modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty_like(empty, device=device), False))
        parameters = dict(hf_model.named_parameters())
        for copy, original in self.tied_weights.items():
            if copy in parameters:
                path, _, name = copy.rpartition(".")
                setattr(hf_model.get_submodule(path), name, parameters[original])
        hf_model.to(device)


class _CurrentBatch:
    """Passes the batch to the attention layers. torch.compile cannot trace a SimpleNamespace."""

    batch: ForwardBatch


class _PagedAttention(Attention):
    """Paged attention with transformers' tensor shapes. q and k arrive already rotated."""

    current: _CurrentBatch

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        """[1, heads, T, D] to [1, T, heads, D]. Values may be narrower than keys."""
        dtype, width, missing = v.dtype, v.shape[3], self.spec.head_dim - v.shape[3]
        v = functional.pad(v, (0, missing)) if missing else v
        q, k, v = (x[0].transpose(0, 1).to(self.kernels.dtype).contiguous() for x in (q, k, v))
        out = self(q, k, v, self.current.batch).view(1, *q.shape)
        return out[..., :width].to(dtype).contiguous()


class BatchedLinear(Linear):
    @property
    def weight(self) -> Tensor:
        """An empty tensor, since transformers' models read a weight's dtype and device."""
        return torch.empty(0, dtype=self.kernels.dtype, device=self.kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.kernels.dtype).contiguous()
        return super().forward(rows).view(*x.shape[:-1], -1).to(x.dtype)


class _TokenMatrix(Embedding):
    """Replaces the input embedding, the LM head, or both if they are tied."""

    weight = BatchedLinear.weight

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return self.logits(x[0].to(self.kernels.dtype).contiguous())[None]
        return super().forward(x[0].int())[None]
