from tests.loading.gguf.cases import save_case, save_tokenizer
from tests.loading.test_loading import edit_config, edit_weights
from tests.models import test_gemma4

_S, _F = "sliding_attention", "full_attention"
_VOCAB_SIZE = 264  # the converter cuts the embedding to the tokenizer's size


def _rope(**full):
    return {_F: {"rope_theta": 5000.0} | full, _S: {"rope_type": "default", "rope_theta": 100.0}}


def _save(folder, model_type, width, **fields):
    def centered(weights):  # they are added to 1
        weights.update({name: w - 1 for name, w in weights.items() if "norm" in name})

    save_case(folder, model_type, width, vocab_size=_VOCAB_SIZE, **fields)
    edit_weights(folder, centered)


def _gemma(folder, width):
    _save(folder, "gemma", width, num_key_value_heads=1)


def _gemma2(folder, width):
    fields = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "sliding_window": 24}
    _save(folder, "gemma2", width, query_pre_attn_scalar=width // 4, **fields)


def _gemma3(folder, width):
    """Only every sixth layer is full, and the file cannot say otherwise."""
    fields = {"num_hidden_layers": 6, "sliding_window": 24, "query_pre_attn_scalar": width // 4}
    fields |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    rope = _rope(rope_type="linear", factor=8.0)
    _save(folder, "gemma3_text", width, rope_parameters=rope, **fields)


def _save_gemma4(folder, width, model_type="gemma4_text", **own):
    def softened(weights):  # unscaled scores would make attention one-hot
        weights.update(
            {name: w * 2 / width**0.5 for name, w in weights.items() if "q_norm" in name}
        )

    fields = {"hidden_size": width, "intermediate_size": width, "vocab_size": _VOCAB_SIZE}
    fields |= {"head_dim": width // 4, "global_head_dim": width // 2, "sliding_window": 24}
    fields |= {"layer_types": [_S, _F], "final_logit_softcapping": 3.0}
    fields |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    fields |= {"rope_parameters": _rope(rope_type="proportional", partial_rotary_factor=0.25)}
    fields |= {"hidden_size_per_layer_input": 0} | own
    test_gemma4.save(folder, fields, model_type)
    published = ("global_head_dim", "num_global_key_value_heads")  # transformers saves neither
    edit_config(folder, **{name: fields[name] for name in published})
    edit_weights(folder, softened)
    save_tokenizer(folder)


def _gemma4_shared(folder, width):
    """Like E2B."""
    fields = {"num_hidden_layers": 3, "layer_types": [_S, _F, _F], "num_kv_shared_layers": 1}
    fields |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": _VOCAB_SIZE}
    fields |= {"attention_k_eq_v": False, "num_global_key_value_heads": None}
    _save_gemma4(folder, width, use_double_wide_mlp=True, **fields)


def _gemma4_moe(folder, width):
    fields = {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": width}
    _save_gemma4(folder, width, enable_moe_block=True, **fields)


def _gemma4_unified(folder, width):
    """Dense, like 31B."""
    _save_gemma4(folder, width, "gemma4_unified_text")
    edit_config(folder, architectures=["Gemma4UnifiedForConditionalGeneration"])


CASES = {
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4-shared": _gemma4_shared,
    "gemma4-moe": _gemma4_moe,
    "gemma4-unified": _gemma4_unified,
}
