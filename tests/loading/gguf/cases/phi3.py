import numpy as np

from tests.loading.gguf.cases import save_case


def _phi3(folder, width):
    """Like Phi-4-mini. llama.cpp ignores a sliding window, so this one is longer than the tests."""
    pairs = width * 3 // 32
    rope = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
    rope |= {"short_factor": np.linspace(1, 2, pairs).tolist()}
    rope |= {"long_factor": np.linspace(1.2, 8, pairs).tolist()}
    fields = {"original_max_position_embeddings": 64, "sliding_window": 512, "pad_token_id": 0}
    save_case(folder, "phi3", width, rope_parameters=rope, tie_word_embeddings=True, **fields)


CASES = {"phi3": _phi3}
