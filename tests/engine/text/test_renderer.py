import json
import shutil

import pytest
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from minivllm import LLM, ConfigError, EngineArgs, RequestError, SamplingParams
from minivllm.engine.text.renderer import LONG_TEXT, Renderer, load_chat_template
from tests.checkpoints import save_tiny
from tests.engine.text.small_tokenizers import sentencepiece

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def renderer(llm):
    return llm.llm_engine.renderer


@pytest.fixture(scope="module")
def bos_llm(tmp_path_factory):
    """Its tokenizer and its template both write BOS, each of three files names another EOS, and
    the model has more ids than the tokenizer."""
    folder = tmp_path_factory.mktemp("bos")
    save_tiny(folder, vocab_size=512, eos_token_id=260)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [261, 262]}))
    backend = sentencepiece()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return LLM(folder, max_model_len=256, num_gpu_blocks_override=64)


def test_chat_gives_the_ids_that_transformers_gives(renderer):
    expected = renderer.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)

    assert renderer.render_chat(HELLO)["prompt_token_ids"] == expected["input_ids"]


def test_bos_comes_once_in_chat_and_in_text(bos_llm):
    params = SamplingParams(max_tokens=1)
    [chat] = bos_llm.chat([{"role": "user", "content": "the cat"}], params)
    [text] = bos_llm.generate("the cat", params)

    assert chat.prompt_token_ids == text.prompt_token_ids
    assert chat.prompt_token_ids.count(0) == 1


@pytest.mark.parametrize("eos", [1, 260, 261, 262])
def test_eos_of_the_tokenizer_and_of_both_configs_ends_a_request(bos_llm, eos):
    def complete(**fields):
        params = SamplingParams(logit_bias={eos: 100}, max_tokens=6, **fields)
        return bos_llm.generate("the", params)[0].outputs[0]

    ended = complete()
    assert (ended.text, ended.finish_reason, ended.stop_reason) == ("", "stop", None)
    assert complete(min_tokens=3).token_ids.index(eos) == 3
    assert complete(ignore_eos=True).token_ids == [eos] * 6


def test_ids_that_the_tokenizer_lacks_are_never_sampled(bos_llm):
    [output] = bos_llm.generate("the", SamplingParams(temperature=9, max_tokens=200, ignore_eos=1))

    assert max(output.outputs[0].token_ids) < len(bos_llm.get_tokenizer())
    with pytest.raises(RequestError, match="allowed_token_ids leaves no token"):
        bos_llm.generate("the", SamplingParams(allowed_token_ids=[500]))


def test_first_word_keeps_its_space_with_sentencepiece(bos_llm):
    cat = bos_llm.get_tokenizer().convert_tokens_to_ids("▁cat")
    params = SamplingParams(logit_bias={cat: 100}, max_tokens=2, logprobs=0)

    [choice] = bos_llm.generate("the", params)[0].outputs

    assert choice.text == " cat cat"
    assert choice.logprobs[0][cat].decoded_token == " cat"


def test_text_parts_equal_a_string(renderer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]

    assert renderer.render_chat(parts) == renderer.render_chat(HELLO)


def test_replayed_tool_calls_reach_the_template_as_objects(renderer):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 42}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": "ok", "tool_calls": []},
    ]
    template = (
        "{% for m in messages %}[{{ m.content }}]{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}{{ mood }}"
    )

    prompt = renderer.render_chat(
        messages, chat_template=template, chat_template_kwargs={"mood": "!"}
    )

    assert prompt["prompt"] == '[]{"x": 42}[ok]!'
    assert call["function"]["arguments"] == '{"x": 42}'


def test_a_call_that_was_cut_off_can_be_replayed(renderer):
    call = {"function": {"name": "f", "arguments": '{"x": 4'}}
    template = (
        "{% for m in messages if m.tool_calls %}"
        "{{ m.tool_calls[0].function.arguments }}{% endfor %}"
    )
    messages = [{"role": "assistant", "tool_calls": [call]}]

    assert renderer.chat_text(messages, chat_template=template) == str({"INVALID_JSON": '{"x": 4'})


def test_final_message_can_be_continued(renderer):
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]

    prompt = renderer.render_chat(
        messages, add_generation_prompt=False, continue_final_message=True
    )

    assert prompt["prompt"].endswith("assistant\nGood")


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "at least one message"),
        (["Hello"], {}, r"messages\[0\] must be an object"),
        ([{"role": "user", "text": "Hi"}], {}, "no content"),
        ([{"role": "user", "content": 3}], {}, "string or a list of text parts"),
        ([{"role": "user", "content": "\ud800"}], {}, "lone surrogate"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], {}, "must have a function"),
        (HELLO, {"chat_template": "{{ raise_exception('Take turns') }}"}, "Take turns"),
        (HELLO, {"chat_template": "{% if %}"}, "chat template failed"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt"),
        (HELLO, {"documents": [{"text": "A"}]}, "no place for documents"),
    ],
)
def test_bad_conversation_is_a_request_error(renderer, messages, options, message):
    with pytest.raises(RequestError, match=message):
        renderer.render_chat(messages, **options)


@pytest.mark.parametrize("repeats", [3, LONG_TEXT])
def test_a_users_truncation_does_not_cut_our_prompts(renderer, repeats):
    text = "one two three " * repeats
    expected = renderer.tokenizer.encode(text)
    renderer.tokenizer(text, truncation=True, max_length=2)

    assert renderer.encode(text) == expected


def test_token_bytes_join_to_the_text(renderer):
    token_ids = renderer.encode(" 龜🫠<|im_end|>")

    assert b"".join(map(renderer.token_bytes, token_ids)).decode() == " 龜🫠<|im_end|>"
    for bad in (-1, 49152):
        with pytest.raises(RequestError, match="out of vocabulary"):
            renderer.decode([5, bad])


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_folder_without_a_vocabulary_is_a_config_error(tmp_path, tiny_llama, architecture):
    config = EngineArgs(save_tiny(tmp_path, architecture)).create_engine_config().model_config
    with pytest.raises(ConfigError, match=r"no tokenizer files.*--skip-tokenizer-init"):
        Renderer(config)

    shutil.copy(f"{tiny_llama}/tokenizer_config.json", tmp_path)
    with pytest.raises(ConfigError, match="--skip-tokenizer-init"):
        Renderer(config)


def test_chat_template_is_text_or_a_file(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{{ messages }}", encoding="utf-8-sig")

    assert load_chat_template(str(path)) == load_chat_template("{{ messages }}") == "{{ messages }}"
    with pytest.raises(ConfigError, match=r"missing\.jinja"):
        load_chat_template("missing.jinja")


def test_a_template_may_use_the_tags_that_transformers_adds():
    text = "{% for m in messages %}{%- generation %}a{% endgeneration %}{% break %}{% endfor %}"
    assert load_chat_template(text) == text


def test_a_filter_that_jinja_lacks_is_refused_before_any_chat():
    with pytest.raises(ConfigError, match="line 2: No filter named 'tojsn'"):
        load_chat_template("\n{{ messages | tojsn }}")
