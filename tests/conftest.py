import pytest

from tests.checkpoints import SMOLLM, save_tiny


@pytest.fixture(scope="session")
def smollm():
    return SMOLLM


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a tiny random Llama, and SmolLM2's tokenizer and chat template."""
    return save_tiny(tmp_path_factory.mktemp("tiny-llama"), tokenizer=True)
