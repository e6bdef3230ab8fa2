from tests.loading.gguf.cases import save_case

_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def _llama(folder, width):
    save_case(folder, "llama", width, rope_parameters=dict(_LLAMA3), attention_bias=True)


CASES = {"llama": _llama}
