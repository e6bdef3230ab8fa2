import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import SamplingParams
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, random_prompt

PROMPTS = [random_prompt(40), random_prompt(7, seed=1)]
PARAMS = SamplingParams(seed=3, max_tokens=8, ignore_eos=True, logprobs=2)
# Wide enough that its matrices fill whole pages, and with rows that need padding.
SHAPE = {"hidden_size": 128, "intermediate_size": 232, "tie_word_embeddings": True}


def answers(llm):
    return [bits(result) for result in generate(llm, PROMPTS, PARAMS)]


def tensors_of(folder):
    return load_file(f"{folder}/model.safetensors")


def save_trained(folder, old, only=""):
    """A copy of `old` in which the tensors whose names hold `only` have moved."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes((old / "config.json").read_bytes())
    generator = torch.Generator().manual_seed(1)
    tensors = {
        name: t + 0.05 * torch.randn(t.shape, generator=generator) if only in name else t
        for name, t in tensors_of(old).items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="package")
def old(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("old"), **SHAPE)
    return folder


@pytest.fixture(scope="package")
def new(tmp_path_factory, old):
    return save_trained(tmp_path_factory.mktemp("new"), old)
