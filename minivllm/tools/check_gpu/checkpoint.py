"""A small checkpoint of random weights, and its comparison with transformers."""

from __future__ import annotations

import contextlib
import copy
import inspect
import random
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from minivllm.config import VllmConfig
from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.scheme import Scheme
from minivllm.layers.linear import Linear
from minivllm.loading.build import build_on_meta
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.running import Answer, Engine
from minivllm.tools.check_gpu.stage import Failure, StageContext

_LAYERS = 3  # more layers would take longer and test nothing new
_MAX_VOCABULARY = 16384


class Checkpoint:
    """A model's first layers, with random weights that transformers makes and saves."""

    def __init__(
        self, stage: StageContext, fields: dict[str, Any], quantization: str | None = None
    ) -> None:
        fields = fields | {
            "num_hidden_layers": min(fields["num_hidden_layers"], _LAYERS),
            "vocab_size": min(fields["vocab_size"], _MAX_VOCABULARY),
        }
        if kinds := fields.get("layer_types"):  # the last of them is attention
            fields["layer_types"] = kinds[-_LAYERS:]
        self._stage, self._vocab_size = stage, fields["vocab_size"]
        self._quantization = quantization
        self.folder = Path(tempfile.mkdtemp(dir=stage.folder))
        self._bf16 = transformers_model(stage, fields)
        with torch.no_grad():
            # The weights are large enough to peak attention, so a wrong position or block shows.
            for name, weight in self._bf16.named_parameters():
                if name.endswith("A_log"):  # some recurrent heads remember hundreds of tokens
                    weight.copy_(torch.linspace(-7, 0, len(weight)))
                elif weight.ndim > 1:
                    weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5)
                else:
                    weight.normal_(0 if "bias" in name else weight.mean().item(), 0.2)
        self._bf16.save_pretrained(self.folder)
        self._exact = transformers_model(stage, fields, torch.float32)
        self._exact.load_state_dict(self._bf16.state_dict())
        self.references = self._bf16, self._exact
        for model in self.references if "num_experts" in fields else ():
            model.set_experts_implementation("eager")  # its default is a library that we check
        self.layer_bytes = sum(w.nbytes for w in self._bf16.base_model.layers.parameters())
        if quantization:
            self._quantize_references()

    @torch.no_grad()
    def _quantize_references(self) -> None:
        """Both get the weights that --quantization will make, so only arithmetic is compared.

        If the scheme has 8-bit inputs, the bf16 model has them too, as it sets the error allowed.
        """
        layers = build_on_meta(self.config().model_config).modules()
        (scheme,) = {m.matrix.scheme for m in layers if isinstance(m, Linear) and m.matrix.scheme}
        for name, weight in self._exact.base_model.layers.named_parameters():
            if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):  # routers stay exact
                weight.copy_(_quantized(weight, scheme))
        self._bf16.load_state_dict(self._exact.state_dict())
        for module in self._bf16.base_model.layers.modules() if scheme.quantizes_inputs else ():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: _quantized(inputs[0], scheme))

    def requests(
        self, more_tokens: int = 0, **options: Any
    ) -> list[tuple[list[int], dict[str, Any]]]:
        """Requests that finish one per step, so every batch size runs, padded or not."""
        plan, ids = self._stage.plan, range(self._vocab_size)
        options = {"logprobs": 0, "prompt_logprobs": 0} | options
        first = min(plan.decode_steps, 8) + 1 + more_tokens
        return [
            (random.Random(i).choices(ids, k=n), options | {"max_tokens": first + i, "seed": i})
            for i, n in enumerate(plan.prompt_lens)
        ]

    def start(self, **options: Any) -> Engine:
        return Engine(self.config(**options))

    def config(self, cudagraph_mode: str | None = None, **options: Any) -> VllmConfig:
        sizes = list(self._stage.plan.capture_sizes)
        graphs = {"cudagraph_mode": cudagraph_mode} if cudagraph_mode else {}
        return self._stage.config(
            self.folder,
            max_model_len=2 * max(self._stage.plan.prompt_lens) + 32,
            max_num_seqs=len(self._stage.plan.prompt_lens),
            max_num_batched_tokens=2 * max(sizes),  # some steps are too large for any graph
            num_gpu_blocks_override=256,
            quantization=self._quantization,
            compilation_config={"cudagraph_capture_sizes": sizes, "cache_dir": self.folder}
            | graphs,
            **options,
        )

    def check(self, row: Row, **options: Any) -> None:
        with self.start(**options) as engine:
            answers = engine.generate(self.requests())
        self.compare(row, answers)

    def compare(self, row: Row, answers: list[Answer]) -> None:
        """minivllm's bf16 logprobs must be about as close to float32 as transformers' bf16 ones."""
        exact = _logprobs(self._exact, answers)
        ours = (torch.tensor([x for answer in answers for x in answer.logprobs]) - exact).abs()
        theirs = (_logprobs(self._bf16, answers) - exact).abs()
        row.value, row.unit = ours.mean().item(), "mean logprob error"
        row.note = f"transformers in bf16: {theirs.mean():.3g}"
        if not (ours.mean() <= 2 * theirs.mean() + 0.01 and ours.max() <= 3 * theirs.max() + 0.05):
            raise Failure(
                f"Logprobs are off by up to {ours.max():.3g}, and those of transformers in bf16 by "
                f"up to {theirs.max():.3g}."
            )


def transformers_model(
    stage: StageContext, fields: dict[str, Any], dtype: torch.dtype = torch.bfloat16
) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**copy.deepcopy(fields))
    with stage.new_gpu().device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _quantized(x: Tensor, scheme: Scheme) -> Tensor:
    return QuantizedRows.quantize(x.flatten(0, -2), scheme).dequantize().view(x.shape).to(x.dtype)


def _without_fla(model: Any) -> contextlib.AbstractContextManager[object]:
    """transformers calls flash-linear-attention if it is installed, which would check itself."""
    module, name = inspect.getmodule(model), "torch_chunk_gated_delta_rule"
    if not hasattr(module, name):
        return contextlib.nullcontext()
    return mock.patch.object(module, name, inspect.unwrap(getattr(module, name)))


@torch.no_grad()
def _logprobs(model: Any, answers: list[Answer]) -> Tensor:
    parts = []
    for answer in answers:
        tokens = torch.tensor(answer.token_ids, device=model.device)
        with _without_fla(model):
            logprobs = model(tokens[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
        parts.append(logprobs.gather(1, tokens[1:, None])[:, 0].cpu())
    return torch.cat(parts)
