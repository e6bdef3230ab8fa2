from tests.loading.gguf.cases import save_case


def _gpt2(folder, width):
    save_case(folder, "gpt2", width, max_position_embeddings=128, n_ctx=128)


CASES = {"gpt2": _gpt2}
