"""Makes the checkpoints in packed/, each with its format's own library. It imports no minivllm.

    pip install --no-deps --target NEW $(python -m tests.loading.quantized.pack --requirements new)
    pip install --no-deps --target OLD $(python -m tests.loading.quantized.pack --requirements old)
    PYTHONPATH=NEW python -m tests.loading.quantized.pack new tests/loading/quantized/packed
    PYTHONPATH=OLD python -m tests.loading.quantized.pack old tests/loading/quantized/packed

Beside each checkpoint, dequantized.json has a digest of every matrix as the library unpacks it.
"""

import copy
import functools
import hashlib
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoints import SMOLLM, save_tiny

REQUIREMENTS = {
    "new": "autoawq==0.2.9 auto-gptq==0.7.1 compressed-tensors==0.20.0 accelerate loguru "
    "nvidia-modelopt==0.49.0 omegaconf antlr4-python3-runtime==4.9.3 pulp<4 nvidia-ml-py",
    "old": "compressed-tensors==0.10.2 frozendict",  # later ones no longer write activation order
}
SMALL = {"vocab_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
WIDE = SMALL | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
MOE = SMALL | {"intermediate_size": 64, "num_local_experts": 3, "num_experts_per_tok": 2}
MOE |= {"architecture": "mixtral"}
QWEN3_MOE = MOE | {"architecture": "qwen3_moe", "moe_intermediate_size": 32}
GPT_OSS = MOE | {"architecture": "gpt_oss", "max_position_embeddings": 131_072}
NEMOTRON = SMALL | {"architecture": "nemotron_h", "num_hidden_layers": 3, "head_dim": 16}
NEMOTRON |= {"hybrid_override_pattern": "M*E", "n_routed_experts": 3, "num_experts_per_tok": 2}
NEMOTRON |= {"mamba_num_heads": 2, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 8}
NEMOTRON |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64}


def digest(matrix):
    return hashlib.sha256((matrix.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def coarse(matrix):
    """Hides the last bit, in which a division differs from a product with the reciprocal.

    Without an irrational factor, many weights would lie halfway between two rounded values.
    """
    return (matrix * torch.pi).bfloat16()


def by_layer(source, pack_layer, head=False):
    """pack_layer(nn.Linear) gives the layer's tensors, and its weights unpacked again."""
    tensors, unpacked = load_file(source / "model.safetensors"), {}
    for name in [n.removesuffix(".weight") for n, t in tensors.items() if t.ndim == 2]:
        if name.endswith(("embed_tokens", ".gate")) or (name == "lm_head" and not head):
            continue
        weight, bias = tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.bias", None)
        layer = torch.nn.Linear(*weight.shape[::-1], bias=bias is not None, dtype=weight.dtype)
        layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
        layer.expert = int(name.split(".")[-2]) if ".experts." in name else 0
        packed, unpacked[name] = pack_layer(layer)
        tensors |= {f"{name}.{key}": value for key, value in packed.items()}
    return tensors, unpacked


def skip_init(package):
    """Its __init__ imports model code for an older transformers. Packing needs none of it."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def awq(source, group_size, **config):
    skip_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    sys.modules["awq.quantize.scale"] = sys.modules["awq.utils.calib_data"] = mock.Mock()
    from awq.quantize.quantizer import AwqQuantizer

    def pack_layer(layer):
        options = types.SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            options, layer.weight
        )
        scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
        q = WQLinear_GEMM.from_linear(layer, 4, group_size, False, scales, zeros)
        weight = dequantize_gemm(q.qweight, q.qzeros, q.scales.float(), 4, group_size).T
        return q.state_dict(), weight

    config |= {"bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return *by_layer(source, pack_layer), {"quant_method": "awq", **config}


def gptq(source, bits, group_size, desc_act, sym, **config):
    skip_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    def pack_layer(layer):
        outputs, inputs = layer.weight.shape
        torch.manual_seed(inputs + layer.expert)  # the same input gives the same activation order
        solver = GPTQ(layer)
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(512, inputs) * torch.rand(inputs), None)
        with mock.patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=group_size, actorder=desc_act)
        q = QuantLinear(bits, group_size, inputs, outputs, bias=True)  # as the library saves them
        q.pack(layer, *found)
        tensors = q.state_dict()
        q.bias = None
        return tensors, q.float()(torch.eye(inputs)).T

    config |= {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    tensors, unpacked = by_layer(source, pack_layer, config.get("lm_head"))
    return tensors, unpacked, {"quant_method": "gptq", **config}


def fp8(source, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))

    def pack_layer(layer):
        tensors = Fp8Quantize(owner).convert({"weight": layer.weight})
        return tensors, Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)

    return *by_layer(source, pack_layer), owner.quantization_config.to_dict()


def stacked_fp8(source, block):
    """As transformers holds the experts, and writes them with save_original_format=False."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=["self_attn"])
    owner = types.SimpleNamespace(quantization_config=config)
    tensors, unpacked = AutoModelForCausalLM.from_pretrained(source).state_dict(), {}
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= (packed := Fp8Quantize(owner).convert({name: tensors[name]}))
        stack = Fp8Dequantize(owner)._dequantize_one(*packed.values(), torch.float32)
        layer, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(stack):
            names = (f"{layer}.{expert}.{part}" for part in parts)
            unpacked |= zip(names, matrix.chunk(len(parts)), strict=True)
    return tensors, unpacked, config.to_dict()


def mxfp4(source):
    """transformers packs only on a GPU. So ModelOpt packs, and transformers unpacks."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, unpacked = load_file(source / "model.safetensors"), {}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        rows = tensors.pop(name).mT.contiguous()
        packed, scales = MXFP4QTensor.quantize(rows, 32)
        blocks = packed._quantized_data.view(*rows.shape[:2], -1, 16)
        scales = scales.view(blocks.shape[:3])
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        assert (unpacked[name].mT - rows).norm() < 0.15 * rows.norm()
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": [*skipped, "lm_head"]}
    return tensors, unpacked, config


def modelopt(source, recipe, *rules):
    """A rule is a pattern of quantizers, and the recipe that they follow, or None."""
    from modelopt.torch import quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, recipe))
    for pattern, other in rules:
        rule = getattr(mtq, other)["quant_cfg"][1] if other else {}
        config["quant_cfg"].append(rule | {"quantizer_name": pattern, "enable": bool(other)})
    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, config, lambda model: model(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=source / "out")
    shutil.move(source / "out/hf_quant_config.json", source)
    tensors, unpacked = load_file(source / "out/model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        layer = name[: -len(".weight_scale")]
        codes, scales = tensors.get(layer, tensors.get(f"{layer}.weight")), tensors[name]
        if f"{name}_2" in tensors:
            turned = (lambda x: x.mT.contiguous()) if codes.ndim == 3 else torch.clone
            shape = torch.Size([*turned(codes).shape[:-1], 2 * turned(codes).shape[-1]])
            weight = NVFP4QTensor(shape, torch.float32, turned(codes)).dequantize(
                scale=turned(scales), double_scale=tensors[f"{name}_2"], block_sizes={-1: 16}
            )
            unpacked[layer] = turned(weight)
        elif scales.ndim == 4:
            weight = FP8QTensor(codes.shape, torch.float32, codes)
            blocks = {-1: 128, -2: 128}
            unpacked[layer] = weight.dequantize(scale=scales[:, 0, :, 0], block_sizes=blocks)
        else:
            scales = scales[:, None] if scales.ndim else scales
            unpacked[layer] = from_quantized_weight(codes, scales, "fp8", torch.float32)
    config = json.loads((source / "out/config.json").read_text())["quantization_config"]
    return tensors, unpacked, config


def recipe(name, *rules):
    return lambda source: modelopt(source, name, *rules)


def compressed(source, *groups, ignore=()):
    """A group is its targets, a preset, and changes to the preset's weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = {}
    for index, (targets, preset, changes) in enumerate(groups):
        schemes[f"group_{index}"] = scheme = ct.preset_name_to_scheme(preset, targets)
        scheme.weights = scheme.weights.model_copy(update=changes)
    model = AutoModelForCausalLM.from_pretrained(source)
    config = ct.QuantizationConfig(config_groups=schemes, ignore=["lm_head", *ignore])
    ct.apply_quantization_config(model, config)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        args, (outputs, inputs) = layer.quantization_scheme.weights, layer.weight.shape
        rows = outputs if args.strategy == "tensor" else 1
        block = args.block_structure or (rows, args.group_size or inputs)
        low, high = (
            sign * torch.max_pool2d(sign * layer.weight.float()[None], block, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        extra = {}
        if hasattr(layer, "weight_global_scale"):
            extra["global_scale"] = generate_gparam(low.min(), high.max())
            layer.weight_global_scale.copy_(extra["global_scale"])
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.fill_(100)
        scale, zero = calculate_qparams(low, high, args, **extra)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        if not args.symmetric:
            layer.weight_zero_point.copy_(zero)
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.02)
        if args.actorder == "group":
            torch.manual_seed(inputs)
            layer.weight_g_idx.copy_(torch.randperm(inputs) // args.group_size)

    is_old = groups[0][2].get("actorder") == "group"
    form = {"quantization_format": "pack-quantized"} if is_old else {}
    compressor = ModelCompressor.from_pretrained_model(model, **form)
    compressor.compress_model(model)
    compressor.update_config(source)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for layer in layers.values():
        if layer.weight_scale.is_floating_point():
            layer.weight_scale.data = layer.weight_scale.float()
    if groups[0][1] == "NVFP4":
        from compressed_tensors.compressors.nvfp4 import base

        unpack = functools.partial(base.unpack_fp4_from_uint8, dtype=torch.float32)  # not bfloat16
        with mock.patch.object(base, "unpack_fp4_from_uint8", unpack):
            compressor.decompress_model(model)
        for layer in layers.values():
            layer.weight.data = coarse(layer.weight)
    else:
        compressor.decompress_model(model)
    config = json.loads((source / "config.json").read_text())["quantization_config"]
    return tensors, {name: layer.weight for name, layer in layers.items()}, config


def preset(name, **changes):
    return lambda source: compressed(source, (["Linear"], name, changes))


def mixed(source):
    attention = (["re:.*self_attn.*_proj"], "W8A16", {"group_size": 32, "strategy": "group"})
    others = (["re:.*mlp.*_proj"], "W4A16", {"group_size": None, "strategy": "channel"})
    return compressed(source, attention, others, ignore=["re:.*k_proj"])


# As Nemotron 3 Super: NVFP4 experts, FP8 in Mamba layers and shared experts, and float attention.
# The Nano 4B also has a quantized embedding.
NEMOTRON_RULES = [
    *((f"*{name}*quantizer", "FP8_DEFAULT_CFG") for name in ("in_proj", "out_proj", "shared_exp")),
    ("*.[qkvo]_proj*", None),
    ("*embeddings*weight_quantizer", "NVFP4_DEFAULT_CFG"),
]
BIASED = SMALL | {"attention_bias": True}
CASES = {
    "new": {
        "awq": (WIDE, lambda source: awq(source, 128)),
        "awq-bias": (BIASED, lambda source: awq(source, 32)),
        "awq-moe": (MOE, lambda source: awq(source, 32, modules_to_not_convert=["gate"])),
        "gptq": (SMALL, lambda source: gptq(source, 4, 64, False, True)),
        "gptq-act-order": (BIASED, lambda source: gptq(source, 4, 32, True, False)),
        "gptq-act-order-moe": (MOE, lambda source: gptq(source, 4, 32, True, False)),
        "gptq-8-bits-head": (SMALL, lambda source: gptq(source, 8, -1, False, False, lm_head=True)),
        "fp8-tensor": (SMALL, lambda source: fp8(source, None)),
        "fp8-block": (SMALL, lambda source: fp8(source, (16, 32))),
        "fp8-block-moe": (QWEN3_MOE, lambda source: fp8(source, (16, 32))),
        "ct-w4a16": (SMALL, preset("W4A16", group_size=64)),
        "ct-w4a16-asymmetric": (SMALL, preset("W4A16_ASYM", group_size=32)),
        "ct-w8a8": (SMALL, preset("W8A8")),
        "ct-fp8-tensor": (SMALL, preset("FP8")),
        "ct-fp8-channel": (SMALL, preset("FP8_DYNAMIC")),
        "ct-fp8-block": (SMALL | {"intermediate_size": 192}, preset("FP8_BLOCK")),
        "ct-mixed": (SMALL, mixed),
        "ct-nvfp4": (SMALL, preset("NVFP4")),
        "ct-mxfp4": (SMALL, preset("MXFP4A16")),
        "fp8-stacked-moe": (QWEN3_MOE, lambda source: stacked_fp8(source, (16, 32))),
        "mxfp4-gpt-oss-moe": (GPT_OSS, mxfp4),
        "modelopt-nvfp4-moe": (QWEN3_MOE, recipe("NVFP4_DEFAULT_CFG", ("*k_proj*", None))),
        "modelopt-nvfp4-gpt-oss-moe": (GPT_OSS, recipe("W4A16_NVFP4_CFG")),
        "modelopt-fp8-gpt-oss-moe": (GPT_OSS, recipe("FP8_DEFAULT_CFG")),
        "modelopt-fp8-channel": (SMALL, recipe("FP8_PER_CHANNEL_PER_TOKEN_CFG")),
        "modelopt-fp8-block": (
            WIDE,
            recipe("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", ("*[kv]_proj*", None)),
        ),
        "modelopt-mixed-moe": (NEMOTRON, recipe("NVFP4_DEFAULT_CFG", *NEMOTRON_RULES)),
    },
    "old": {"ct-act-order": (SMALL, preset("W4A16", group_size=32, actorder="group"))},
}
ON_REQUEST = {"smollm": (None, preset("W4A16", group_size=64))}  # too large to keep


@torch.no_grad()
def make(folder, shape, pack):
    with tempfile.TemporaryDirectory() as temporary:
        source = Path(temporary)
        if shape:
            save_tiny(source, dtype="float16", **shape)
        else:
            AutoModelForCausalLM.from_pretrained(SMOLLM).save_pretrained(source)
        config = json.loads((source / "config.json").read_text())
        tensors, unpacked, config["quantization_config"] = pack(source)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for file in source.glob("hf_quant_config.json"):
            shutil.copy(file, folder)
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    digests = {name + ".weight" * (w.ndim == 2): digest(w) for name, w in unpacked.items()}
    for name, content in {"config": config, "dequantized": digests}.items():
        (folder / f"{name}.json").write_text(json.dumps(content, sort_keys=True) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "--requirements":
        print(REQUIREMENTS[sys.argv[2]])
    else:
        for case in sys.argv[3:] or CASES[sys.argv[1]]:
            make(Path(sys.argv[2], case), *(CASES[sys.argv[1]] | ON_REQUEST)[case])
