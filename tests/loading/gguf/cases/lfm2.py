from tests.loading.gguf.cases import save_case

_LAYERS = {"layer_types": ["conv", "full_attention"]}


def _lfm2(folder, width):
    """The MLP's width is two thirds of intermediate_size."""
    fields = {"intermediate_size": width * 3 // 2, "block_multiple_of": 32}
    save_case(folder, "lfm2", width, **_LAYERS | fields)


def _lfm2_moe(folder, width):
    fields = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    save_case(folder, "lfm2_moe", width, num_dense_layers=1, **_LAYERS | fields)


CASES = {"lfm2": _lfm2, "lfm2moe": _lfm2_moe}
