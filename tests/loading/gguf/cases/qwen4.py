from tests.loading.gguf.cases import save_case
from tests.loading.gguf.cases.qwen import delta_net, experts
from tests.loading.test_loading import edit_config


def _qwen4_exp(folder, width):
    fields = delta_net(width) | experts(width) | {"shared_expert_intermediate_size": width}
    fields |= {"hc_count": 2, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
    fields |= {"indexer_n_heads": 18, "indexer_kv_heads": 1, "indexer_head_dim": width // 4}
    fields |= {"indexer_budget": 20, "indexer_compress_ratio": 4}
    fields |= {"ple_layer_ids": [1], "ple_embed_dim": width, "heads_per_ngram": 2}
    fields |= {"ngram_vocab_size_base": 20, "split_ngram_parts": 2}
    save_case(folder, "qwen4_exp_text", width, **fields)
    edit_config(folder, layer_types=delta_net(width)["layer_types"])  # as they are published


CASES = {"qwen4exp": _qwen4_exp}
