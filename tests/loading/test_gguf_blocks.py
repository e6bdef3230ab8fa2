"""Each GGUF tensor type, against the gguf package's own dequantization."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as TensorType

from minivllm.loading.gguf.blocks import PLAIN_TYPES, read_blocks, scheme_of

# The last two are only what llama.cpp quantizes activations to.
TYPES = sorted({*TensorType} - {*PLAIN_TYPES, TensorType.Q1_0, TensorType.Q8_1, TensorType.Q8_K})
FULL_SPEED = "Q4_K Q5_K Q6_K Q8_0 Q4_0 Q5_0 Q5_1 IQ4_XS IQ4_NL MXFP4"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes hold NaN and infinity
@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_random_blocks_give_the_weights_of_the_gguf_package(kind):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (40, 768 // block * size), generator=generator, dtype=torch.uint8)
    rows = read_blocks(data, kind)
    ours = rows if isinstance(rows, torch.Tensor) else rows.dequantize()
    theirs = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
    # llama.cpp reads a scale of NaN as a number, and an NVFP4 scale without its sign.
    compared = ours.isfinite() & theirs.isfinite()
    if kind == TensorType.NVFP4:
        compared &= (rows.scales.view(torch.int8) >= 0).repeat_interleave(16, 1)
    assert compared.float().mean() > 0.4
    assert torch.equal(ours[compared], theirs[compared])


@pytest.mark.parametrize("name", FULL_SPEED.split())
def test_the_common_types_keep_their_size(name):
    block, size = gguf.GGML_QUANT_SIZES[TensorType[name]]
    assert scheme_of(TensorType[name]).bits_per_weight == pytest.approx(8 * size / block, rel=0.03)
