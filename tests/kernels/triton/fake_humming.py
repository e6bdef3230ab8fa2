"""A mock of humming-kernels, with the shapes of its layout and the checks of its launcher.

What its tensors mean is tested against the library itself, in test_humming_library.py.
"""

import json
import sys
from types import SimpleNamespace

import torch

from minivllm.kernels.quantized import FP8, unpack
from minivllm.kernels.scheme import TABLES
from minivllm.kernels.triton import humming

TABLE = [[0, 6, {"block_shape": [8, 64, 64]}], [6, 1 << 30, {"block_shape": [3, 64, 64]}]]


def install(monkeypatch):
    """Returns a list that gets the kind of each matmul."""
    calls = []

    def forward(*arguments, compute_config, **keywords):
        calls.append(json.loads(compute_config)["gemm_type"])
        _forward(*arguments, **keywords)

    library = SimpleNamespace(
        __version__=humming.VERSION,
        get_stream_k_locks_numel=lambda device: 16,
        HummingWeightSchema=lambda **own: SimpleNamespace(
            **own, is_compatible_with=lambda *_: True
        ),
        HummingInputSchema=SimpleNamespace,
        prepare_layer_config=_config,
        transform_humming_tensors=_transform,
        get_heuristics_config=lambda config, gemm_type, device: TABLE,
        humming_forward=forward,
    )
    for module in ("", ".ops", ".schema", ".transform", ".tune", ".forward"):
        monkeypatch.setitem(sys.modules, f"humming{module}", library)
    return calls


def _config(height, width, schema, inputs, num_experts, *, pad_n_to_multiple, **_):
    return SimpleNamespace(
        **vars(schema), height=height, width=width, num_experts=num_experts,
        shape_n=height + -height % pad_n_to_multiple, bits=4 if schema.b_dtype[-1] in "41" else 8,
        use_flat_weight=bool(inputs), use_raw_weight=False,
    )  # fmt: skip


def _mixed(tensor, count):
    """Reverses the bytes of each panel, in a tensor with `count` outputs on its last axis."""
    panels = tensor.contiguous().view(torch.uint8).unflatten(-1, (count // 64, -1))
    return panels.flip(-1).flatten(-2).view(tensor.dtype)


def _transform(config, tensors):
    height = config.height
    assert height % 64 == 0
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    moved = {name: x.t().reshape(-1).view(x.t().shape) for name, x in tensors.items()}
    moved = {name: _mixed(tensor, height) for name, tensor in moved.items()}
    if config.use_flat_weight:
        moved["weight"] = tensors["weight"].view(height, -1, 4).transpose(0, 1).reshape(height, -1)
    return moved


def _dequantized(config, tensors):
    """One expert's weights."""
    height, own = config.height, {}
    for name, tensor in tensors.items():
        count = height if name == "weight" else config.shape_n
        if name == "weight" and config.use_flat_weight:
            own[name] = tensor.view(-1, height, 4).transpose(0, 1).flatten(1)
        else:
            own[name] = _mixed(tensor, count).t()
    codes, scales = unpack(own["weight"], config.bits), own["weight_scale"][:height].float()
    if config.b_dtype == "float8e4m3":
        values = codes.view(FP8).float()
    elif config.b_dtype == "float4e2m1":
        values = torch.tensor(TABLES["fp4"])[codes.int()]
    else:
        values = codes.float() - (0 if config.has_zero_point else 1 << config.bits - 1)
    values = values.unflatten(1, (scales.shape[1], -1))
    if config.has_zero_point:
        values -= unpack(own["zero_point"].T, config.bits).T[:height, :, None]
    if config.weight_scale_2_type:
        scales *= own["weight_scale_2"][:height, None]
    return (values * scales[..., None]).flatten(1)


def _forward(
    config, inputs, *, outputs, locks, tuning_config, sorted_ids=None, expert_ids=None,
    num_tokens_padded=None, top_k=1, valid_shape_m=0, **tensors,
):  # fmt: skip
    for tensor in inputs, outputs, *tensors.values():
        assert tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0
    assert (inputs.shape[1], outputs.shape) == (config.width, (len(inputs) * top_k, config.height))
    assert not locks.any()
    if not config.num_experts:
        outputs.copy_(inputs.float() @ _dequantized(config, tensors).T)
        return
    table = json.loads(tuning_config)
    (rows,) = (own["block_shape"][0] for low, high, own in table if low < valid_shape_m <= high)
    outputs.fill_(torch.nan)
    for tile, pairs in enumerate(sorted_ids[:num_tokens_padded].view(-1, rows)):
        weights = _dequantized(config, {k: x[expert_ids[tile]] for k, x in tensors.items()})
        pairs = pairs[pairs < len(outputs)]
        outputs[pairs] = (inputs[pairs // top_k].float() @ weights.T).to(outputs.dtype)
