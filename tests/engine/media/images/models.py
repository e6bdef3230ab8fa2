"""Tiny checkpoints that see, pictures for them, and what transformers makes of both."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.checkpoints import SMOLLM
from tests.loading.test_loading import edit_weights
from tests.models.families import GEMMA4, HYBRIDS

_TEXT = {"hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2, "vocab_size": 49216}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_VISION = {"hidden_size": 32, "intermediate_size": 44}
# As SmolVLM's, it shows nothing of content that is a string.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_IDS = {"image_token_id": 49152, "vision_start_token_id": 49153, "vision_end_token_id": 49154}
_QWEN3_VL = {"num_hidden_layers": 3, "head_dim": 24, "attention_bias": True}
# The experts' gate_up_proj is square, so its own shape does not show which way it is stored.
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3 = {
    "qwen3_5": HYBRIDS["qwen3_5_text"] | {"head_dim": 48},
    "qwen3_5_moe": HYBRIDS["qwen3_5_moe_text"] | {"head_dim": 48},
    "qwen3_vl": _QWEN3_VL | {"tie_word_embeddings": True},
    "qwen3_vl_moe": _QWEN3_VL | _EXPERTS | {"mlp_only_layers": [1], "tie_word_embeddings": False},
}
GEMMA_IMAGE = "<|image|>"
_SLIDING, _FULL = "sliding_attention", "full_attention"
_SHARED = {"num_hidden_layers": 5, "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL]}
_SHARED |= {"num_kv_shared_layers": 2, "attention_k_eq_v": False, "pad_token_id": 5}
_SHARED |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 49216}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}
# The fields of the text model and of the tower. An image has up to 70 tokens.
GEMMAS = {
    # Like E2B: causal, with per-layer embeddings and a tower that clips its activations.
    "causal": (_SHARED, {"use_clipped_linears": True}),
    # Like 31B. The window is shorter than an image.
    "bidirectional": (_BIDIRECTIONAL, {"standardize": True}),
    # The first image is within the window, and the second crosses its end.
    "wide window": (
        _SHARED | _BIDIRECTIONAL | {"sliding_window": 101, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20},
        {"pooling_kernel_size": 2},
    ),
}  # fmt: skip


def save_idefics3(folder):
    tiles = [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    vision = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    config = transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_VISION | vision,
        image_token_id=49152,
    )
    settings = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return _save(folder, config, tokens, "<image>", settings)


def save_qwen(folder, **own_vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config=_VISION | vision | {"window_size": 56} | own_vision,
        **_QWEN_IDS,
    )
    settings = {"min_pixels": 3136, "max_pixels": 40000}
    return _save(folder, config, _QWEN_TOKENS, QWEN_IMAGE, settings)


def save_qwen3(folder, name, **text):
    """Each has 12 rotary pairs, which the axes share unevenly."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [7, 3, 2]}
    rope |= {"mrope_interleaved": True}
    vision = {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25}
    if "vl" in name:
        vision["deepstack_visual_indexes"] = [0, 2]
    else:
        rope["partial_rotary_factor"] = 0.5
    config = transformers.AutoConfig.for_model(
        name,
        text_config=_TEXT | QWEN3[name] | {"rope_parameters": rope} | text,
        vision_config=_VISION | vision,
        tie_word_embeddings=QWEN3[name].get("tie_word_embeddings", False),
        **_QWEN_IDS,
    )
    settings = {"size": {"shortest_edge": 4096, "longest_edge": 65536}, "patch_size": 16}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return _save(folder, config, _QWEN_TOKENS, QWEN_IMAGE, settings, save_original_format=False)


def save_gemma4(folder, name):
    text, own = GEMMAS[name]
    sizes = {"patch_size": 5, "pooling_kernel_size": own.get("pooling_kernel_size", 3)}
    vision = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 3}
    vision |= {"head_dim": 12, "position_embedding_size": 300}
    config = transformers.Gemma4Config(
        text_config=_TEXT | GEMMA4 | {"final_logit_softcapping": 30.0} | text,
        vision_config=_VISION | vision | sizes | own,
        image_token_id=49152,
        boi_token_id=49153,
        eoi_token_id=49154,
        vision_soft_tokens_per_image=70,
    )
    _save(folder, config, [GEMMA_IMAGE, "<|image>", "<image|>"], GEMMA_IMAGE, {})
    Path(folder, "preprocessor_config.json").unlink()
    settings = {"image_processor": sizes | {"max_soft_tokens": 70}}
    Path(folder, "processor_config.json").write_text(json.dumps(settings))

    def vary(weights):  # these are buffers, which start with values that do nothing
        for key, weight in weights.items():
            if key.endswith(("put_min", "put_max")):
                weight.uniform_(1.5, 2.5).mul_(-1 if key.endswith("min") else 1)
            elif key.endswith(("std_bias", "std_scale")):
                weight.normal_(1, 0.3)
            elif key.endswith("position_embedding_table"):
                weight.normal_(0, 0.5)
            elif key.endswith("q_norm.weight"):  # unscaled scores would make attention one-hot
                weight.mul_(0.3)

    edit_weights(folder, vary)
    return str(folder)


def _save(folder, config, tokens, image, settings, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # large enough that a wrong position shows
        for name, parameter in model.named_parameters():
            if parameter.ndim >= 2:
                parameter.normal_(0, 1.5 / parameter[0].numel() ** 0.5)
            elif name.endswith("A_log"):  # a recurrent state that lasts past an image
                parameter.normal_(-3, 1)
            else:
                parameter.normal_("bias" not in name, 0.2)
    model.save_pretrained(folder, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    template = {"chat_template": _TEMPLATE.replace("IMAGE", image)}
    Path(folder, "chat_template.json").write_text(json.dumps(template))
    return str(folder)


def their_inputs(folder, text, images):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if GEMMA_IMAGE in text:  # Gemma4Processor cannot be made without torchvision
        theirs = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
        inputs = dict(theirs(images, return_tensors="pt"))
        lengths = inputs.pop("num_soft_tokens_per_image").tolist()
        text = text.replace(GEMMA_IMAGE, "<|image>{}<image|>")
        text = text.format(*(GEMMA_IMAGE * length for length in lengths))
        return inputs | {"input_ids": torch.tensor([tokenizer.encode(text)])}
    if QWEN_IMAGE not in text:
        theirs = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Idefics3Processor(theirs, tokenizer, image_seq_len=16)
        return dict(processor(text=text, images=images, return_tensors="pt"))
    # Qwen2_5_VLProcessor cannot be made without torchvision.
    theirs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = dict(theirs(images, return_tensors="pt"))
    pads = ("<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"])
    text = text.replace("<|image_pad|>", "{}").format(*pads)
    return inputs | {"input_ids": torch.tensor([tokenizer.encode(text)])}


def picture(seed, width=150, height=90):
    noise = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height))


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def saved_tensor(tensor, **options):
    torch.save(tensor, buffer := io.BytesIO(), **options)
    return base64.b64encode(buffer.getvalue()).decode()
