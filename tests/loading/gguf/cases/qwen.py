from tests.loading.gguf.cases import save_case
from tests.spec_decode.mtp_heads import Head

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}


def experts(width):
    return {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": width}


def delta_net(width):
    """Two key heads with two value heads each, which the converter puts in another order."""
    return {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": max(width // 4, 32),
        "linear_value_head_dim": max(width // 4, 32),
        "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5},
        "tie_word_embeddings": True,
    }


def _qwen2(folder, width):
    save_case(folder, "qwen2", width, tie_word_embeddings=True, rope_parameters=dict(_YARN))


def _qwen3(folder, width):
    save_case(folder, "qwen3", width, head_dim=width // 2)


def _qwen3_moe(folder, width):
    save_case(folder, "qwen3_moe", width, norm_topk_prob=True, **experts(width))


def _hybrid(model_type, has_experts):
    def save(folder, width):
        moe = experts(width) | {"shared_expert_intermediate_size": width} if has_experts else {}
        save_case(folder, model_type, width, **delta_net(width) | moe)
        Head(folder).save()

    return save


CASES = {
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _hybrid("qwen3_5_text", has_experts=False),
    "qwen35moe": _hybrid("qwen3_5_moe_text", has_experts=True),
    "qwen3next": _hybrid("qwen3_next", has_experts=True),
}
