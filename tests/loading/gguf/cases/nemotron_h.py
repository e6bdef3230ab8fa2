import json
from pathlib import Path

from tests.loading.gguf.cases import save_case


def _save(folder, width, pattern, **fields):
    fields |= {"n_groups": 2, "mamba_num_heads": 4, "mamba_head_dim": width // 2}
    fields |= {"ssm_state_size": 16, "chunk_size": 16, "num_hidden_layers": len(pattern)}
    save_case(folder, "nemotron_h", width, hybrid_override_pattern=pattern, **fields)
    # As published. The converter takes any config with the experts' fields for a model with them.
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | {"num_hidden_layers": len(pattern)}
    unused = ("layers_block_type", "layer_types")
    if "E" not in pattern:
        unused += ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
    config = {name: value for name, value in config.items() if name not in unused}
    path.write_text(json.dumps(config | {"hybrid_override_pattern": pattern}))


def _moe(folder, width):
    fields = {"n_routed_experts": 3, "num_experts_per_tok": 2, "routed_scaling_factor": 2.5}
    sizes = ("moe_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size")
    _save(folder, width, "M*E", **fields | dict.fromkeys(sizes, width))


CASES = {"nemotron_h": lambda folder, width: _save(folder, width, "M*-"), "nemotron_h_moe": _moe}
