"""Gemma 4's mmproj in CI, with an audio tower as E2B's has. As a module, this remakes it."""

import json
import tempfile
from pathlib import Path

import pytest
import torch

from tests.engine.media.images import models
from tests.loading.gguf import cases, llama_cpp
from tests.loading.gguf.files import FIXTURES
from tests.loading.gguf.test_mmproj import edit_json, image_logprobs
from tests.loading.test_loading import edit_weights

FOLDER = FIXTURES / "gemma4-vision"
SMALL = {"mm_processor_kwargs": {"max_soft_tokens": 70}}


@pytest.mark.slow
def test_an_image_gives_the_logprobs_of_the_source():
    tokens, logprobs = json.loads((FOLDER / "source.json").read_text())
    ours = image_logprobs(FOLDER, models.GEMMA_IMAGE, **SMALL)
    assert ours[0] == tokens
    torch.testing.assert_close(ours[1], torch.tensor(logprobs), rtol=0, atol=1e-3)


def save_source(folder):
    import transformers

    text = json.loads(Path(cases.save("gemma4-unified", folder, 32), "config.json").read_text())
    text |= {
        "model_type": "gemma4_text",
        "vocab_size": 267,
        "use_bidirectional_attention": "vision",
    }
    del text["architectures"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    vision |= {"patch_size": 4, "position_embedding_size": 64, "use_clipped_linears": True}
    audio = sizes | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16}
    ids = {"image_token_id": 264, "boi_token_id": 265, "eoi_token_id": 266}
    config = transformers.Gemma4Config(
        text_config=dict(text), vision_config=vision, audio_config=audio, **ids
    )
    settings = {"patch_size": 4, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    models._save(folder, config, [], models.GEMMA_IMAGE, settings)
    cases.save_tokenizer(folder, [models.GEMMA_IMAGE, "<|image>", "<image|>"])
    edit_json(folder / "config.json", lambda whole: whole["text_config"].update(text))

    def rounded(weights):
        for name, weight in weights.items():
            if name.endswith(("put_min", "put_max")):
                weight.fill_(-2 if name.endswith("min") else 1.5)
            weight.copy_((weight * 0.3 if "q_norm" in name else weight).half())

    edit_weights(folder, rounded)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as parent:
        save_source(source := Path(parent, "tiny"))
        llama_cpp.convert(source, FOLDER / "tiny-F16.gguf")
        llama_cpp.convert(source, FOLDER / "mmproj-tiny-F16.gguf", "--mmproj")
        tokens, logprobs = image_logprobs(source, models.GEMMA_IMAGE, **SMALL)
    (FOLDER / "source.json").write_text(json.dumps([tokens, logprobs.tolist()]) + "\n")
