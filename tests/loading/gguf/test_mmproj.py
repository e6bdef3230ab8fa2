"""Vision towers that llama.cpp's converter has put in an mmproj file, against their sources."""

import json
from pathlib import Path

import pytest
import torch

from minivllm import LLM, SamplingParams
from tests.engine.media.images import models
from tests.loading.gguf import llama_cpp
from tests.loading.test_loading import edit_weights

pytestmark = pytest.mark.full


def image_logprobs(model, placeholder, **options):
    llm = LLM(str(model), dtype="float32", device="cpu", max_model_len=512, **options)
    image = {"image": models.picture(0)}
    prompt = {"prompt": f"See {placeholder} and tell me what is in it.", "multi_modal_data": image}
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
    (result,) = llm.generate(prompt, params, use_tqdm=False)
    steps = result.outputs[0].logprobs
    return result.prompt_token_ids, torch.tensor([[x.logprob for x in s.values()] for s in steps])


def convert_both(source, folder):
    """The converter needs the processor's mean and deviation, which may be left to defaults."""
    folder.mkdir()
    llama_cpp.convert(source, folder / "mmproj-model-F32.gguf", "--mmproj", outtype="f32")
    return llama_cpp.convert(source, folder / "model.gguf", outtype="f32", any_tokenizer=False)


def edit_json(path, edit):
    content = json.loads(Path(path).read_text())
    edit(content)
    Path(path).write_text(json.dumps(content))


def assert_same_on_an_image(source, folder, placeholder, **options):
    def with_normalization(settings):
        settings |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}

    edit_json(Path(source, "preprocessor_config.json"), with_normalization)
    ours = image_logprobs(convert_both(source, folder), placeholder, **options)
    theirs = image_logprobs(source, placeholder, **options)
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=1e-3)


def test_idefics3(tmp_path):
    source = models.save_idefics3(tmp_path / "source")
    assert_same_on_an_image(source, tmp_path / "gguf", "<image>")


@pytest.mark.parametrize("name", ["qwen2_5_vl", *models.QWEN3])
def test_qwen(name, tmp_path):
    folder = tmp_path / "source"
    source = models.save_qwen(folder) if name == "qwen2_5_vl" else models.save_qwen3(folder, name)
    if name == "qwen2_5_vl":  # GGUF has no place for another window than the published one
        edit_json(folder / "config.json", lambda c: c["vision_config"].update(window_size=112))
    if name == "qwen3_vl_moe":  # the converter takes only the published layout

        def transposed(weights):
            weights.update({k: w.mT.contiguous() for k, w in weights.items() if ".experts." in k})

        edit_weights(source, transposed)
    limits = {"min_pixels": 4096, "max_pixels": 40000}
    assert_same_on_an_image(
        source, tmp_path / "gguf", models.QWEN_IMAGE, mm_processor_kwargs=limits
    )
