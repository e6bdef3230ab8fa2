"""Vision towers that llama.cpp's converter has put in an mmproj file, against their sources."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image

from minivllm import LLM, SamplingParams
from tests.engine.media.images import models
from tests.loading.gguf import llama_cpp
from tests.loading.test_loading import edit_weights
from tests.models.families import GEMMA4

pytestmark = pytest.mark.full
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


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
    named = {"architectures": ["VLlama3ForCausalLM"]}  # as in the published config
    edit_json(Path(source, "config.json"), lambda config: config["text_config"].update(named))
    assert_same_on_an_image(source, tmp_path / "gguf", "<image>")


def test_smolvlm(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"]), source)
    (folder := tmp_path / "gguf").mkdir()
    llama_cpp.convert(source, folder / "mmproj-SmolVLM-Q8_0.gguf", "--mmproj", outtype="q8_0")
    llama_cpp.convert(source, folder / "SmolVLM-Q8_0.gguf", outtype="q8_0", any_tokenizer=False)
    llm = LLM(str(folder), max_model_len=512, mm_processor_kwargs={"do_image_splitting": False})
    for color in ("red", "blue"):
        image = {"type": "image_pil", "image_pil": Image.new("RGB", (200, 200), color)}
        content = [image, {"type": "text", "text": "What color is this image? Answer in one word."}]
        params = SamplingParams(temperature=0, max_tokens=64)
        (result,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
        assert color in result.outputs[0].text.lower()
        assert result.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("name", ["qwen2_5_vl", *models.QWEN3])
def test_qwen(name, tmp_path):
    folder = tmp_path / "source"
    if name == "qwen2_5_vl":  # GGUF has no place for another window than the published one
        source = models.save_qwen(folder, depth=4, fullatt_block_indexes=[1, 3], window_size=112)
    else:
        source = models.save_qwen3(folder, name, mlp_only_layers=[])
    if name == "qwen3_vl_moe":  # the converter takes only the published layout

        def transposed(weights):
            weights.update({k: w.mT.contiguous() for k, w in weights.items() if ".experts." in k})

        edit_weights(source, transposed)
    limits = {"min_pixels": 4096, "max_pixels": 40000}
    assert_same_on_an_image(
        source, tmp_path / "gguf", models.QWEN_IMAGE, mm_processor_kwargs=limits
    )


@pytest.mark.parametrize("name", ["causal", "bidirectional"])
def test_gemma4(name, tmp_path, monkeypatch):
    """The text model has only what GGUF has a place for."""
    text, tower = models.GEMMAS[name]
    rope = copy.deepcopy(GEMMA4["rope_parameters"])
    del rope["full_attention"]["factor"]
    own = {"rope_parameters": rope, "vocab_size": 49172, "pad_token_id": 2}  # the tokenizer's
    monkeypatch.setitem(models.GEMMAS, name, (text | own, tower))
    source = models.save_gemma4(tmp_path / "source", name)
    heads = {"global_head_dim": GEMMA4["global_head_dim"]}
    edit_json(Path(source, "config.json"), lambda config: config["text_config"].update(heads))
    settings = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    edit_json(
        Path(source, "processor_config.json"), lambda own: own["image_processor"].update(settings)
    )
    (folder := tmp_path / "gguf").mkdir()
    llama_cpp.convert(source, folder / "mmproj-model-F32.gguf", "--mmproj", outtype="f32")
    llama_cpp.convert(source, folder / "model.gguf", outtype="f32")
    options = {"tokenizer": source, "mm_processor_kwargs": {"max_soft_tokens": 70}}
    ours, theirs = (image_logprobs(m, models.GEMMA_IMAGE, **options) for m in (folder, source))
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=1e-3)
