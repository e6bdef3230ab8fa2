"""The stage `hybrid`: models with recurrent layers, by the gated delta rule and by Mamba-2."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.model_speed import Model
from minivllm.tools.check_gpu.speculation import COIN, FIXED, REPEATING, check_drafts
from minivllm.tools.check_gpu.stage import Failure, StageContext


def check_hybrids(stage: StageContext) -> None:
    check_recurrent_layers(stage)
    model, plan = Model(stage, stage.plan.delta_net), stage.plan
    peer = model.measure_transformers()
    if engine := model.start("Qwen3.5: start-up"):
        with engine:
            for batch in plan.batches:
                with stage.row(f"Qwen3.5: decode, batch {batch}") as row:
                    model.measure_decode(row, engine, batch)
                    row.beside(peer if batch == 1 else None, "transformers")
            with stage.row(f"Qwen3.5: prefill {plan.prefills[-1]:,}") as row:
                model.measure_workload(row, engine, 1, plan.prefills[-1], 1)


def check_recurrent_layers(stage: StageContext) -> None:
    for name, fields in {"Qwen3.5": stage.plan.delta_net, "Nemotron-H": stage.plan.mamba}.items():
        checkpoint = Checkpoint(stage, fields)
        with stage.row(f"{name} matches transformers") as row:
            checkpoint.check(row)
        # A recurrent state must forget the drafts that were rejected.
        with stage.row(f"{name} matches transformers: some drafts accepted") as row:
            check_drafts(row, checkpoint, REPEATING, are_good=False)
        if fields is stage.plan.delta_net:
            check_mtp(stage, checkpoint)


def check_mtp(stage: StageContext, checkpoint: Checkpoint) -> None:
    _add_mtp_head(checkpoint.folder / "model.safetensors")
    with stage.row("Qwen3.5 matches transformers: its MTP head") as row:
        check_drafts(row, checkpoint, FIXED | {"method": "mtp"}, are_good=False)
    with stage.row("Qwen3.5 matches transformers: its MTP head, by default") as row:
        with checkpoint.start() as engine:
            answers = engine.generate(checkpoint.requests(stage.plan.decode_steps // 4, **COIN))
            if not engine.info.overlaps_drafts:
                raise Failure("The head is unused, or its steps do not overlap.")
        checkpoint.compare(row, answers)
        row.note += f"; the policy chose {engine.num_drafted} draft tokens"


def _add_mtp_head(path: Path) -> None:
    """Its layer is a copy of the model's attention layer."""
    tensors = load_file(path)
    layer = next(name for name in tensors if "self_attn" in name).partition("self_attn")[0]
    head = {f"layers.0.{n.removeprefix(layer)}": x for n, x in tensors.items() if layer in n}
    norm = head["layers.0.input_layernorm.weight"]
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = norm
    head["fc.weight"] = torch.eye(len(norm), dtype=norm.dtype).repeat(1, 2)
    save_file(tensors | {f"mtp.{name}": x.clone() for name, x in head.items()}, path)
