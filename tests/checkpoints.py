"""Tiny random-weight checkpoints, built and saved by transformers."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}

_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# For save_tiny.
MIXTRAL = {"architecture": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = {
    "architecture": "qwen3_moe",
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "norm_topk_prob": True,
}


def save_tiny(folder, architecture="llama", tokenizer=False, shard_size="1GB", **config_fields):
    """Returns the folder. With `tokenizer`, it has SmolLM2's tokenizer and chat template."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    fields = _TINY | ({"vocab_size": 49152} if tokenizer else {}) | config_fields
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **fields))
    kinds = fields.get("layer_types") or ()
    with torch.no_grad():
        # Large enough that attention is sharp, so a wrong rotation, window or scale shows.
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # some heads remember hundreds of tokens
                parameter.copy_(torch.linspace(-7, 0, len(parameter)))
            elif "norm" in name and not parameter.any() and "linear_attention" in kinds:
                parameter.normal_(0, 0.2)  # it is added to 1
            elif parameter.ndim >= 2:
                parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
            else:
                parameter.normal_(1 if "norm" in name or ".ln_" in name else 0, 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return str(folder)
