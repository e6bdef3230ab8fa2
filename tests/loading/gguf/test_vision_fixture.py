"""An mmproj file in CI. Run as a module, this remakes its fixture, as make_fixtures.py does."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from minivllm import ConfigError, EngineArgs
from minivllm.cli.main import main
from tests.engine.media.images import models
from tests.loading.gguf import cases, llama_cpp
from tests.loading.gguf.files import FIXTURES, fixture, mixed_types, rewrite
from tests.loading.gguf.test_mmproj import image_logprobs
from tests.loading.test_loading import edit_weights

FOLDER = FIXTURES / "vision"
MODEL, MMPROJ = FOLDER / "tiny-F16.gguf", FOLDER / "mmproj-tiny-F16.gguf"
PIXELS = {"mm_processor_kwargs": {"min_pixels": 256, "max_pixels": 2048}}


def takes_images(model, **options):
    config = EngineArgs(str(model), **options).create_engine_config().model_config
    return config.multimodal_config.max_images > 0


@pytest.mark.slow
def test_an_image_gives_the_logprobs_of_the_source():
    tokens, logprobs = json.loads((FOLDER / "source.json").read_text())
    ours = image_logprobs(FOLDER, models.QWEN_IMAGE, **PIXELS)
    assert ours[0] == tokens
    torch.testing.assert_close(ours[1], torch.tensor(logprobs), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_quantized_tower_with_the_names_of_older_files(tmp_path):
    def swap(tensors):
        for up in [name for name in tensors if "ffn_up" in name]:
            down = up.replace("ffn_up", "ffn_down")
            tensors[up], tensors[down] = tensors[down], tensors[up]

    old = rewrite(MMPROJ, tmp_path / "old.gguf", edit=swap, type_of=mixed_types)
    floats = rewrite(old, tmp_path / "floats.gguf", edit=swap)
    ours, theirs = (
        image_logprobs(MODEL, models.QWEN_IMAGE, mmproj=m, **PIXELS) for m in (old, floats)
    )
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_verify(capsys):
    flags = ["--prompt-len", "60", "--max-tokens", "3", "--device", "cpu", "--dtype", "float32"]
    assert main(["verify", str(MODEL), *flags]) == 0, "".join(capsys.readouterr())


def test_only_a_tower_that_fits_is_used(tmp_path, log):
    assert takes_images(MODEL)
    assert not takes_images(MODEL, language_model_only=True)
    model = shutil.copy(MODEL, tmp_path)
    assert not takes_images(model)
    assert takes_images(model, mmproj=str(MMPROJ))
    other = rewrite(MMPROJ, tmp_path / "mmproj-F16.gguf", {"clip.vision.projection_dim": 4096})
    assert not takes_images(model)
    assert "is for a model with a hidden size of 4096" in log.text
    with pytest.raises(ConfigError, match="Use the model's own mmproj"):
        takes_images(model, mmproj=other)
    with pytest.raises(ConfigError, match="for a qwen3 model minivllm runs none"):
        takes_images(fixture("qwen3"), mmproj=str(MMPROJ))


def save_source(folder):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    text = sizes | {"vocab_size": cases.VOCAB_SIZE, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "max_position_embeddings": 1024, "eos_token_id": 2}
    text["rope_parameters"] = {"rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"hidden_size": 16, "intermediate_size": 32, "depth": 3, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 25, "patch_size": 4}
    config = transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=vision | {"deepstack_visual_indexes": [1]},
        image_token_id=264,
        tie_word_embeddings=True,
    )
    settings = {"patch_size": 4, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
    models._save(folder, config, [], models.QWEN_IMAGE, settings)
    cases.save_tokenizer(folder, ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"])
    edit_weights(folder, lambda all: all.update({k: w.half().float() for k, w in all.items()}))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as parent:
        save_source(source := Path(parent, "tiny"))
        llama_cpp.convert(source, MODEL)
        llama_cpp.convert(source, MMPROJ, "--mmproj")
        tokens, logprobs = image_logprobs(source, models.QWEN_IMAGE, **PIXELS)
    (FOLDER / "source.json").write_text(json.dumps([tokens, logprobs.tolist()]) + "\n")
