from tests.loading.gguf.cases import save_case

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_YARN |= {"rope_theta": 500.0, "truncate": True}  # llama.cpp always truncates


def _gpt_oss(folder, width):
    fields = {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 24}
    save_case(folder, "gpt_oss", width, rope_parameters=dict(_YARN), **fields)


CASES = {"gpt-oss": _gpt_oss}
