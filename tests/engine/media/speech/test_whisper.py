"""A tiny random Whisper with 128 mel bins: against transformers, and against itself."""

from unittest import mock

import numpy as np
import pytest
import torch

from minivllm import SamplingParams
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.sampling_params import BeamSearchParams
from tests.engine.media.speech.sounds import noise
from tests.generation import bits, load
from tests.worker.gpu.simulate import PlainKernels, rehearse, runner_of

END, START, ENGLISH, TRANSCRIBE, NO_TIMESTAMPS = 200, 201, 202, 206, 210
TIMED = [START, ENGLISH, TRANSCRIBE]
PLAIN = [*TIMED, NO_TIMESTAMPS]
SMALL = {"num_gpu_blocks_override": 64}
GREEDY = SamplingParams(temperature=0, max_tokens=20, logprobs=1)


@pytest.fixture(scope="module")
def theirs():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END)
    sizes = {"vocab_size": 262, "num_mel_bins": 128, "d_model": 32, "encoder_layers": 3}
    sizes |= {"decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 40}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"max_source_positions": 50, "max_target_positions": 64}  # a window of one second
    torch.manual_seed(0)
    config = WhisperConfig(**ends, **sizes, decoder_start_token_id=START)
    model = WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            parameter.normal_(0, 1.5 / parameter[0].numel() ** 0.5)
        else:
            parameter.normal_("norm.weight" in name, 0.2)
    rules = {"is_multilingual": True, "no_timestamps_token_id": NO_TIMESTAMPS}
    rules |= {"suppress_tokens": [*range(0, 200, 2), *range(201, 210)], "_from_model_config": False}
    rules |= {"begin_suppress_tokens": list(range(1, 190, 2)), "max_initial_timestamp_index": 5}
    vars(model.generation_config).update(rules)
    return model


@pytest.fixture(scope="module")
def model(theirs, tmp_path_factory):
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    return str(folder)


@pytest.fixture(scope="module")
def llm(model):
    return load(model, **SMALL)


def prompt(tokens, seed=0, seconds=0.7):
    return {
        "prompt_token_ids": tokens,
        "multi_modal_data": {"audio": (noise(seconds, seed), 16000)},
    }


def run(llm, prompts, params=GREEDY):
    return llm.generate(prompts, params, use_tqdm=False)


def assert_matches(llm, theirs, headers, params=GREEDY):
    from transformers import WhisperFeatureExtractor, WhisperTimeStampLogitsProcessor

    extract, rules = WhisperFeatureExtractor(128, chunk_length=1), theirs.generation_config
    prompts = [prompt(header, seed, 1 - seed / 20) for seed, header in enumerate(headers)]
    results = run(llm, prompts, params)
    for header, given, result in zip(headers, prompts, results, strict=True):
        sound, (output,) = given["multi_modal_data"]["audio"][0], result.outputs
        features = extract(sound, sampling_rate=16000, return_tensors="pt").input_features
        tokens = torch.tensor([header + list(output.token_ids)])
        logits = theirs(features, decoder_input_ids=tokens).logits[0, len(header) - 1 : -1]
        ordered = WhisperTimeStampLogitsProcessor(rules, len(header))
        for i, (token, row) in enumerate(zip(output.token_ids, logits, strict=True)):
            expected = row.log_softmax(0)[token].item()
            assert output.logprobs[i][token].logprob == pytest.approx(expected, abs=1e-3)
            if header != [START]:
                row[rules.suppress_tokens + rules.begin_suppress_tokens * (i == 0)] = -torch.inf
                row[NO_TIMESTAMPS] = -torch.inf
            if header[-1] == TRANSCRIBE:
                row = ordered(tokens[:, : len(header) + i], row[None])[0]
            assert token == row.argmax()
    return [result.outputs[0].token_ids for result in results]


@pytest.mark.parametrize("options", [{}, {"attention_backend": "reference"}], ids=["c++", "torch"])
def test_logprobs_and_rules_are_transformers(model, theirs, options):
    timed = [[208, seed, *TIMED] for seed in range(8)]
    outputs = assert_matches(load(model, **SMALL, **options), theirs, [PLAIN, [START], *timed])
    assert max(sum(token > NO_TIMESTAMPS for token in output) for output in outputs[2:]) >= 4


class BiasedKernels(PlainKernels):
    def linear(self, x, matrix, bias=None):
        return super().linear(x, matrix) + bias


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"optimization_level": 2}, marks=pytest.mark.full)],
    ids=["graphs", "compiled"],
)
def test_the_gpu_runner_replays_cross_attention(model, theirs, options):
    graphs = {"cudagraph_capture_sizes": [4, 24]}
    llm = rehearse(model, BiasedKernels, max_model_len=64, compilation_config=graphs, **options)
    assert runner_of(llm).graphs
    assert_matches(llm, theirs, [PLAIN, TIMED, TIMED])


@pytest.mark.full
def test_the_triton_kernels_serve_it(model, theirs):
    from tests.kernels.triton.backend import DEVICE

    sizes = {"max_model_len": 16, "max_num_batched_tokens": 8, "max_num_seqs": 2, **SMALL}
    llm = load(model, attention_backend="triton", device=DEVICE.type, enforce_eager=True, **sizes)
    assert_matches(
        llm, theirs, [PLAIN, TIMED], SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_gpu_blocks_override": 14, "disable_log_stats": False},
        {"max_num_batched_tokens": 7, "async_scheduling": True},
        {"enable_prefix_caching": False, "enforce_eager": True, "block_size": 8},
    ],
    ids=["preempted", "chunked", "uncached"],
)
def test_scheduling_changes_no_bit(model, llm, options):
    header = [208, *range(30), *TIMED]  # two whole blocks, which differ only by the audio
    prompts = [prompt(header, seed % 3) for seed in range(5)]
    common = {"seed": 1, "max_tokens": 28, "ignore_eos": True, "logprobs": 1}
    params = [SamplingParams(n=n, **common) for n in (1, 1, 2, 1, 2)]
    alone = []
    for each, own in zip(prompts, params, strict=True):
        llm.reset_prefix_cache()
        alone.append(bits(run(llm, each, own)[0]))
    assert alone[0] == alone[3] != alone[1]
    other = load(model, **SMALL | options)
    assert [bits(result) for result in run(other, prompts, params)] == alone
    assert other.reset_prefix_cache()  # so every block came back
    if "num_gpu_blocks_override" in options:
        assert next(m.value for m in other.get_metrics() if "num_preemptions" in m.name)


def test_the_same_audio_is_encoded_once(llm):
    llm.reset_prefix_cache()
    whisper = runner_of(llm).model
    with mock.patch.object(whisper, "encode", wraps=whisper.encode) as encode:
        run(llm, [prompt([START]), prompt(PLAIN)])
        run(llm, prompt(TIMED), SamplingParams(n=3))
        run(llm, prompt(PLAIN), SamplingParams(n=2, use_beam_search=True, max_tokens=5))
        assert encode.call_count == 1
        run(llm, [prompt(PLAIN, seed=1), prompt(PLAIN) | {"cache_salt": "another tenant"}])
        assert encode.call_count == 3


def test_beam_search_hears_the_audio(llm):
    (found,) = llm.beam_search([prompt(PLAIN)], BeamSearchParams(beam_width=1, max_tokens=6))
    assert found.sequences[0].tokens[4:] == list(
        run(llm, prompt(PLAIN))[0].outputs[0].token_ids[:6]
    )


def test_the_forms_of_a_prompt_agree(llm):
    sound = noise(0.7)
    stereo = {"audio": [(np.stack([sound, sound], axis=1), 16000)]}
    apart = {"encoder_prompt": {"prompt": "", "multi_modal_data": stereo}, "decoder_prompt": PLAIN}
    bare = {"prompt_token_ids": PLAIN, "multi_modal_data": {"audio": torch.from_numpy(sound)}}
    first, *others = map(bits, run(llm, [prompt(PLAIN), apart, bare]))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ((noise(0.6), 8000), "lasts 1.20 seconds"),
        ((noise(0.1) * np.nan, 16000), "one pair"),
        ((noise(0.1), 0), "one pair"),
        ((noise(0), 16000), "one pair"),
        ([(noise(0.1), 16000)] * 2, "one pair"),
        ("speech.wav", "one pair"),
    ],
)
def test_bad_audio_is_refused(llm, audio, message):
    with pytest.raises(RequestError, match=message):
        run(llm, {"prompt_token_ids": PLAIN, "multi_modal_data": {"audio": audio}})


def test_what_whisper_cannot_do_is_refused(llm, model):
    with pytest.raises(RequestError, match="transcribes speech"):
        run(llm, {"prompt_token_ids": PLAIN})
    with pytest.raises(ConfigError, match="--enable-lora"):
        load(model, enable_lora=True)
    with pytest.raises(ConfigError, match="--model-impl"):
        load(model, model_impl="transformers")
    with pytest.raises(ConfigError, match="too little memory"):
        load(model, num_gpu_blocks_override=4)  # the audio alone takes these


@pytest.mark.parametrize("axis", [0, 1])
def test_stereo_in_opposite_phase_is_heard_as_its_sound(llm, axis):
    sound = noise(0.7)
    stereo = {"audio": (np.stack([sound, -sound], axis), 16000)}
    mono, ours = run(llm, [prompt(PLAIN), prompt(PLAIN) | {"multi_modal_data": stereo}])
    assert bits(ours) == bits(mono)


def test_cross_attention_over_an_int8_cache(model, llm):
    engines = load(model, **SMALL, kv_cache_dtype="int8"), llm
    ours, exact = (run(each, [prompt(PLAIN)])[0].outputs[0] for each in engines)
    assert ours.token_ids == exact.token_ids
    assert 0 < abs(ours.cumulative_logprob - exact.cumulative_logprob) < 0.2
