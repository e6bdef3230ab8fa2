from tests.loading.gguf.cases import save_case
from tests.loading.test_loading import edit_config, edit_weights
from tests.spec_decode.mtp_heads import Head

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_YARN |= {"rope_theta": 500.0, "mscale": 0.7, "mscale_all_dim": 0.7}


def experts(width):
    fields = {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    return fields | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}


def latent(width):
    fields = {"q_lora_rank": width, "kv_lora_rank": width, "v_head_dim": width // 2}
    fields |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), width // 4)
    return fields | {"num_attention_heads": 2, "num_key_value_heads": 2, **experts(width)}


def _deepseek_v3(folder, width):
    groups = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}
    save_case(folder, "deepseek_v3", width, rope_parameters=dict(_YARN), **latent(width) | groups)
    edit_config(folder, scoring_func="sigmoid")  # as it is published


def _without_copies(weights):
    for name in ("embed_tokens", "shared_head.head"):
        del weights[f"model.layers.2.{name}.weight"]


def _with_head(model_type, sizes, **fields):
    def save(folder, width):
        save_case(folder, model_type, width, **sizes(width) | fields)
        Head(folder).save()
        if fields.get("tie_word_embeddings"):
            edit_weights(folder, _without_copies)
        edit_config(folder, num_nextn_predict_layers=1, scoring_func="sigmoid")

    return save


CASES = {
    "deepseek2": _deepseek_v3,
    "deepseek2-glm": _with_head("glm4_moe_lite", latent, tie_word_embeddings=True),
    "glm4moe": _with_head(
        "glm4_moe", experts, attention_bias=True, use_qk_norm=True, routed_scaling_factor=2.5
    ),
}
