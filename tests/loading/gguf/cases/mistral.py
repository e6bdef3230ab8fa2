from tests.loading.gguf.cases import save_case
from tests.loading.gguf.cases.deepseek import latent
from tests.loading.test_loading import edit_config

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32}
_YARN |= {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}


def _mistral(folder, width):
    save_case(folder, "mistral", width, sliding_window=None, tie_word_embeddings=True)


def _mixtral(folder, width):
    save_case(folder, "mixtral", width, num_local_experts=3, num_experts_per_tok=2)


def _ministral3(folder, width):
    save_case(folder, "ministral3", width, rope_parameters=dict(_YARN), tie_word_embeddings=True)


def _mistral4(folder, width):
    """Its positions are not scaled. With that, llama.cpp and transformers differ from Mistral."""
    from transformers import AutoModelForCausalLM, Mistral4Config, Mistral4ForCausalLM

    AutoModelForCausalLM.register(Mistral4Config, Mistral4ForCausalLM, exist_ok=True)
    rope = _YARN | {"factor": 1.0, "original_max_position_embeddings": 1024}
    fields = latent(width) | {"head_dim": width // 2, "tie_word_embeddings": True}
    save_case(folder, "mistral4", width, rope_parameters=rope, **fields)
    edit_config(folder, architectures=["Mistral3ForConditionalGeneration"])


CASES = {"mistral": _mistral, "mixtral": _mixtral, "mistral3": _ministral3, "mistral4": _mistral4}
