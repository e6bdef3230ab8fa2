"""Reads and rewrites GGUF files with the gguf package, and scores tokens with them."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.generation import load, our_logprobs, random_prompt

FIXTURES = Path(__file__).with_name("fixtures")
TOKENS = random_prompt(100)


def fixture(name):
    return str(FIXTURES / f"{name}.gguf")


def logprobs(model, tokens=TOKENS, **options):
    llm = load(str(model), **{"dtype": "float32", "max_model_len": len(tokens) + 8} | options)
    return our_logprobs(llm, tokens, 1)[1][:-1]


def rewrite(
    source, target, settings=None, edit=None, type_of=lambda name: Type.F32, raw=(), **options
):
    """A copy with other settings, where None removes one, and other tensors.

    `edit` changes a dict of float32 arrays. Matrices get the type that `type_of` their name gives.
    `raw` has the blocks and the type of tensors that the package cannot quantize.
    """
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    values |= settings or {}
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for key, value in values.items():
        field = None if key in (settings or {}) else reader.fields[key]
        if value is not None:
            types = field.types if field else [gguf.GGUFValueType.get_type(value)]
            writer.add_key_value(key, value, *types)
    tensors = {t.name: gguf.dequantize(np.array(t.data), t.tensor_type) for t in reader.tensors}
    if edit:
        edit(tensors)
    for name, tensor in tensors.items():
        kind = type_of(name)
        if tensor.ndim == 1 or tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = Type.F32
        data, kind = raw[name] if name in raw else (gguf.quantize(tensor, kind), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(target)


def mixed_types(name):
    """As in llama.cpp's mixes, the parts of one fused matrix differ."""
    if "attn_v" in name or "attn_gate" in name or "token_embd" in name:
        return Type.Q8_0
    return Type.Q5_1 if "down" in name else Type.F32 if "gate_inp" in name else Type.Q4_0
