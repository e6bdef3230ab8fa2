"""The logits of every draft, against the two libraries that train heads and save them.

Each pins another torch or transformers, so they are installed apart and without dependencies.
"""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from minivllm import SamplingParams
from tests.checkpoints import save_tiny
from tests.generation import generate, random_prompt
from tests.spec_decode.eagle3.conftest import with_head
from tests.spec_decode.eagle3.heads import run_target

pytestmark = pytest.mark.full

DEPTH = 3
LAYER = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


@pytest.fixture(scope="module", autouse=True)
def _libraries(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("libraries"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    packages = ["specforge==0.2.0", "speculators==0.9.0", "loguru"]
    subprocess.run([*pip, "--target", folder, *packages], check=True)
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.syspath_prepend(folder)
        # Its reader of training sets needs packages that the model does not.
        patch.setitem(sys.modules, "speculators.train.data", mock.Mock(BatchType=dict))
        yield


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Deep enough that the default layers are three different ones."""
    from transformers import AutoModelForCausalLM

    folder = save_tiny(tmp_path_factory.mktemp("target"), num_hidden_layers=8)
    return folder, AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def randomise(head):
    """Returns the target's ids of the tokens that it drafts."""
    torch.manual_seed(2)
    for weight in head.parameters():
        weight.normal_(*((1, 0.2) if weight.ndim == 1 else (0, 1.5 / weight.shape[1] ** 0.5)))
    ids = torch.randperm(256)[: head.lm_head.out_features].sort().values
    if head.d2t is not None:
        head.d2t.copy_(ids - torch.arange(len(ids)))
        head.t2d.copy_(torch.isin(torch.arange(256), ids))
    return ids


def compare(target, folder, drafts, ids, inputs_of, their_logits, length=DEPTH):
    """`their_logits` gives [DEPTH, positions, drafted], as the library trains on a sequence."""
    params = SamplingParams(seed=0, max_tokens=12, ignore_eos=True)
    llm = with_head(target[0], str(folder), length, max_num_batched_tokens=16)
    generate(llm, [random_prompt(40)], params)
    assert {depth for _, depth in drafts} == set(range(length))
    for (tokens, depth), logits in drafts.items():
        padded = torch.tensor([[*tokens, *[0] * DEPTH]])
        with torch.no_grad():
            theirs = their_logits(run_target(target[1], padded, inputs_of)[0], padded[:, 1:])
        expected = theirs[depth][0, len(tokens) - 2 - depth]
        torch.testing.assert_close(logits[ids], expected, rtol=0, atol=2e-4)
        assert logits.isfinite().sum() == len(ids)


@pytest.mark.parametrize(
    ("fields", "inputs_of", "has_embedding"),
    [
        ({}, (2, 4, 5), False),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}}, (1, 3, 7), True),
        ({"fc_norm": True, "hidden_size": 48, "target_hidden_size": 64}, (2, 4, 5), True),
    ],
)
def test_specforge(target, tmp_path, drafts, fields, inputs_of, has_embedding):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
    from transformers import LlamaConfig

    head = LlamaForCausalLMEagle3(LlamaConfig(**LAYER | fields, draft_vocab_size=100))
    ids = randomise(head)
    stored = head.state_dict()
    if not has_embedding:
        stored.pop("embed_tokens.weight").copy_(target[1].get_input_embeddings().weight.detach())
    head.save_pretrained(tmp_path, state_dict=stored)

    def their_logits(hidden, tokens):
        length, cache, found = tokens.shape[1], [[], []], []
        state = head.project_hidden_states(hidden)
        mask = head.prepare_decoder_attention_mask(None, state, 1, length, 0)
        for depth in range(DEPTH):
            embeddings = head.embed_input_ids(tokens.roll(-depth, 1))
            state = head.backbone(embeddings, state, cache, mask, torch.arange(length)[None])
            found.append(head.compute_logits(state))
        return found

    compare(target, tmp_path, drafts, ids, inputs_of, their_logits)


@pytest.mark.parametrize(
    ("kind", "window", "fields"),
    [
        ("llama", {}, {"norm_before_residual": True}),
        ("llama", {}, {"draft_vocab_size": 256, "norm_before_fc": True, "norm_output": True}),
        ("qwen3", {}, {"fc_norm": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 6, 7]}),
        ("llama", {"sliding_window": 13, "layer_types": ["sliding_attention"]}, {}),
    ],
)
def test_speculators(target, tmp_path, drafts, kind, window, fields):
    from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig
    from transformers import AutoConfig

    layer = AutoConfig.for_model(kind, **LAYER | window, attn_implementation="eager")
    fields = {"draft_vocab_size": 100} | fields
    head = Eagle3DraftModel(Eagle3SpeculatorConfig(transformer_layer_config=layer, **fields))
    ids = randomise(head)
    head.save_pretrained(tmp_path)
    found = []
    head.lm_head.register_forward_hook(lambda _, __, logits: found.append(logits))

    def their_logits(hidden, tokens):
        head(hidden, tokens, document_ids=torch.zeros_like(tokens), ttt_steps=DEPTH)
        return found[-DEPTH:]

    inputs_of = fields.get("eagle_aux_hidden_state_layer_ids", (2, 4, 5))
    # In training, a window does not move on with the draft, so only first tokens can agree.
    compare(target, tmp_path, drafts, ids, inputs_of, their_logits, 1 if window else DEPTH)
