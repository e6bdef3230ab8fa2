import pytest

from minivllm.spec_decode.eagle3 import Eagle3Proposer
from tests.generation import load


def config_for(head, depth=3, **keys):
    config = {"method": "eagle3", "model": head, "num_speculative_tokens": depth}
    return config | {"adaptive": False} | keys


def with_head(model, head, depth=3, **options):
    options = {"max_model_len": 128, "num_gpu_blocks_override": 100, "max_num_seqs": 8} | options
    return load(model, **{"speculative_config": config_for(head, depth)} | options)


@pytest.fixture
def drafts(monkeypatch):
    """The logits of each draft token, by the tokens before it and how many of those are drafts."""
    found, draw = {}, Eagle3Proposer.sample_next

    def spy(self, drafts, layout, logits):
        offsets = [0] * len(drafts) if layout.offsets is None else layout.offsets.tolist()
        for draft, offset, row in zip(drafts, offsets, logits, strict=True):
            before = self.runner.inputs.history[draft.slot, : draft.end + offset].tolist()
            found[tuple(before), len(draft.token_ids)] = row.clone()
        draw(self, drafts, layout, logits)

    monkeypatch.setattr(Eagle3Proposer, "sample_next", spy)
    return found
