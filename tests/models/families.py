"""A tiny config for each family, with every setting that it has turned on."""

import copy

import torch

from tests.checkpoints import save_tiny
from tests.generation import our_logprobs, random_prompt, their_logprobs

LENGTH = 298  # of prompt and output together
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
_GEMMA = {"head_dim": 32, "sliding_window": 24, "query_pre_attn_scalar": 50}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 7.0, 8.0],
}
GEMMA3 = _GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 24,
    "head_dim": 12,
    "global_head_dim": 20,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.35,
            "factor": 2.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
MINISTRAL3 = {
    "head_dim": 24,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 32.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}
DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 70,
}
_SHARED_EXPERT = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "shared_expert_intermediate_size": 36,
}
_SHORT_CONV = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "hidden_size": 72,
    "head_dim": 18,
}
_QWEN4 = DELTA_NET | {"linear_value_head_dim": 12, "hc_count": 3, "hc_lowrank": 10}
# With fewer heads, several groups would have a score of 0, and transformers breaks ties at random.
_QWEN4 |= {"indexer_n_heads": 18, "indexer_kv_heads": 1, "indexer_head_dim": 10}
_QWEN4 |= {"indexer_budget": 20, "indexer_compress_ratio": 4}
_QWEN4 |= {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.25}}
_NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 20, "heads_per_ngram": 2}
_NGRAMS |= {"ngram_vocab_size_base": 90, "split_ngram_parts": 4}
HYBRIDS = {
    "qwen4_text": _QWEN4 | {"indexer_budget": 18, "indexer_compress_ratio": 2},
    "qwen4_exp_text": _QWEN4 | _SHARED_EXPERT | _NGRAMS | {"output_gate_type": "sigmoid"},
    "lfm2": _SHORT_CONV
    | {"conv_bias": True, "block_multiple_of": 12, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": _SHORT_CONV
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
    | {"num_dense_layers": 1, "routed_scaling_factor": 1.5, "conv_L_cache": 4},
    "nemotron_h": {
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "M*-MEM",
        "head_dim": 24,
        "n_groups": 2,
        "mamba_num_heads": 6,
        "mamba_head_dim": 70,
        "ssm_state_size": 20,
        "chunk_size": 16,
        "use_bias": True,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 28,
        "moe_shared_expert_intermediate_size": 36,
        "moe_latent_size": 40,
    },
    "qwen3_5_text": DELTA_NET | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA_NET | _SHARED_EXPERT | {"linear_conv_kernel_dim": 3},
    "qwen3_next": DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [2], "norm_topk_prob": False},
}
LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "head_dim": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 42,
    "qk_nope_head_dim": 18,
    "qk_rope_head_dim": 6,
    "v_head_dim": 22,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 28,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LATENTS = {
    "deepseek_v3": LATENT
    | {"attention_bias": True, "n_shared_experts": 2}
    | {"rope_parameters": _YARN | {"rope_theta": 5000.0, "mscale": 0.7, "mscale_all_dim": 1.3}},
    "glm4_moe_lite": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}
    | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
}
FAMILIES = (
    HYBRIDS
    | LATENTS
    | {
        "mistral": {"sliding_window": 24, "head_dim": 32},
        "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
        "gemma": {"head_dim": 32, "num_key_value_heads": 1},
        "gemma2": _GEMMA | _CAPS,
        "gemma3_text": GEMMA3,
        "gemma4_text": GEMMA4,
        "ministral3": MINISTRAL3,
        "phi3": {
            "sliding_window": 24,
            "pad_token_id": 0,
            "original_max_position_embeddings": 128,
            "rope_parameters": LONGROPE,
        },
        "gpt_oss": {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "intermediate_size": 44,
            "head_dim": 24,
            "sliding_window": 24,
            "swiglu_alpha": 1.3,
            "swiglu_limit": 1.5,
            "max_position_embeddings": 131_072,  # what its default YaRN settings imply
        },
        "glm4_moe": {
            "num_hidden_layers": 3,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "n_shared_experts": 2,
            "moe_intermediate_size": 28,
            "head_dim": 24,
            "attention_bias": True,
            "use_qk_norm": True,
        },
        "gpt2": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96},
    }
)


def save_family(folder, name, **fields):
    return save_tiny(folder, name, **copy.deepcopy(FAMILIES[name] | fields))  # configs edit theirs


def assert_matches(llm, model, length=LENGTH, max_tokens=8):
    """transformers sees the whole sequence at once, which pins its frequencies to that length."""
    tokens, ours = our_logprobs(llm, random_prompt(length - max_tokens), max_tokens)
    theirs = their_logprobs(model, tokens, attn_implementation="eager")  # which alone has the cap
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
