"""Tiny EAGLE-3 heads in the original layout, random or trained, and what they draft."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

LAYERS = [0, 1, 2]  # whose outputs a head reads, of a target with at least three


def save_head(folder, target, tensors=None, **fields):
    """It drafts three quarters of the vocabulary, and has no embedding. None drops a tensor."""
    config = json.loads(Path(target, "config.json").read_text())
    vocab_size, width = config["vocab_size"], config.get("hidden_size") or config["n_embd"]
    generator = torch.Generator().manual_seed(1)
    drafted = torch.randperm(vocab_size, generator=generator)[: vocab_size * 3 // 4].sort().values
    matrices = {
        "fc": (width, 3 * width),
        "midlayer.self_attn.q_proj": (64, 2 * width),
        "midlayer.self_attn.k_proj": (32, 2 * width),
        "midlayer.self_attn.v_proj": (32, 2 * width),
        "midlayer.self_attn.o_proj": (width, 64),
        "midlayer.mlp.gate_proj": (96, width),
        "midlayer.mlp.up_proj": (96, width),
        "midlayer.mlp.down_proj": (width, 96),
        "lm_head": (len(drafted), width),
    }
    weights = {
        f"{name}.weight": torch.randn(shape, generator=generator) / shape[1] ** 0.5
        for name, shape in matrices.items()
    }
    for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
        weights[f"midlayer.{name}.weight"] = torch.ones(width)
    weights["norm.weight"] = torch.ones(width)
    weights["d2t"] = drafted - torch.arange(len(drafted))
    weights["t2d"] = torch.isin(torch.arange(vocab_size), drafted)
    own = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "draft_vocab_size": len(drafted),
        "hidden_size": width,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 16,  # published heads state less than they serve, too
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": LAYERS},
    }
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(own | fields))
    weights = {name: w for name, w in (weights | (tensors or {})).items() if w is not None}
    save_file(weights, f"{folder}/model.safetensors")
    return str(folder)


def plain_logits(weights, hidden, embeddings):
    """A head's first draft at every position, [batch, length, draft vocabulary]."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def rotated(x):
        angles = torch.arange(x.shape[2])[:, None] * 1e4 ** -(torch.arange(8) / 8)
        (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    state = linear("fc", hidden)
    x = [norm("midlayer.input_layernorm", embeddings), norm("midlayer.hidden_norm", state)]
    q, k, v = (
        linear(f"midlayer.self_attn.{n}_proj", torch.cat(x, -1))
        .unflatten(2, (-1, 16))
        .movedim(2, 1)
        for n in "qkv"
    )
    x = functional.scaled_dot_product_attention(
        rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
    )
    state = state + linear("midlayer.self_attn.o_proj", x.movedim(1, 2).flatten(2))
    x = norm("midlayer.post_attention_layernorm", state)
    x = functional.silu(linear("midlayer.mlp.gate_proj", x)) * linear("midlayer.mlp.up_proj", x)
    return linear("lm_head", norm("norm", state + linear("midlayer.mlp.down_proj", x)))


@torch.no_grad()
def run_target(model, tokens, inputs_of=(1, 2, 3)):
    """By transformers: a head's two inputs at each position, and the logits that it should give."""
    output = model(tokens, output_hidden_states=True)
    hidden = torch.cat([output.hidden_states[i] for i in inputs_of], -1)
    return hidden[:, :-1], model.get_input_embeddings()(tokens[:, 1:]), output.logits[:, 1:]


def train(head, target, steps=150):
    """In place, to imitate the target on random tokens."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    weights = load_file(f"{head}/model.safetensors")
    learned = [w.requires_grad_() for w in weights.values() if w.is_floating_point()]
    tokens = torch.randint(len(weights["t2d"]), (512, 32))
    hidden, embeddings, logits = run_target(AutoModelForCausalLM.from_pretrained(target), tokens)
    wanted = logits[..., weights["t2d"]].softmax(-1)
    optimizer = torch.optim.Adam(learned, 1e-2)
    for _ in range(steps):
        rows = torch.randint(len(tokens), (16,))
        found = plain_logits(weights, hidden[rows], embeddings[rows])
        functional.cross_entropy(found.flatten(0, 1), wanted[rows].flatten(0, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file({name: w.detach().clone() for name, w in weights.items()}, f"{head}/new")
    Path(head, "new").replace(f"{head}/model.safetensors")
    return head
