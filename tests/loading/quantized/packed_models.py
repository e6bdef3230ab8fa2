"""The checkpoints that pack.py made, and what transformers computes from their weights."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from minivllm import EngineArgs
from minivllm.config import ModelConfig
from minivllm.kernels.reference import Kernels
from minivllm.loading.build import build_model
from minivllm.loading.loader import float_tensors
from tests.generation import their_logprobs
from tests.loading.quantized.pack import coarse, digest

PACKED = Path(__file__).parent / "packed"


def on_meta(folder, **options):
    config = ModelConfig.from_args(EngineArgs(model=str(folder), **options))
    return build_model(config, Kernels(torch.device("meta"), torch.float16)), config


def library_weights(folder):
    """Our reading of a checkpoint, once it is known to equal the library's to the bit."""
    tensors = dict(float_tensors(on_meta(folder)[1]))
    expected = json.loads((folder / "dequantized.json").read_text())
    assert len(expected) >= 2
    divides = "nvfp4-pack-quantized" in (folder / "config.json").read_text()
    found = {name: coarse(tensors[name]) if divides else tensors[name] for name in expected}
    assert {name: digest(matrix) for name, matrix in found.items()} == expected
    return tensors


def library_logprobs(case, tokens):
    """`case` is a name in packed/, or an absolute path."""
    config = json.loads((PACKED / case / "config.json").read_text())
    del config["quantization_config"]
    with tempfile.TemporaryDirectory() as folder:
        tensors = {name: t.float() for name, t in library_weights(PACKED / case).items()}
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        Path(folder, "config.json").write_text(json.dumps(config))
        return their_logprobs(folder, tokens)
