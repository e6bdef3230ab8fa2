import json
from collections import Counter

import pytest

from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench.datasets import Dataset, DatasetArgs, Words

PROMPTS = ["Café?", "two\nlines\u2028apart", "龜 🫠"]
RECORDS = [{"prompt": prompt, "output_tokens": i + 1} for i, prompt in enumerate(PROMPTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(scope="module")
def words(tokenizer):
    return Words(tokenizer, len(tokenizer))


@pytest.fixture
def sample(words, tmp_path):
    def run(content=None, seed=0, for_chat=False, **fields):
        if content is not None:
            path = tmp_path / "data"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            fields = {"dataset_name": "custom", "dataset_path": str(path), **fields}
        dataset = Dataset(DatasetArgs(**{"num_prompts": 3, **fields}), seed, has_tokenizer=True)
        return dataset.sample(words, for_chat=for_chat)

    return run


def conversation(*turns):
    return {"conversations": [{"from": "human", "value": turn} for turn in turns]}


def test_random_text_has_exactly_the_length_and_shares_the_prefix(sample, tokenizer):
    samples = sample(num_prompts=50, input_len=200, random_prefix_len=30)
    assert {len(tokenizer.encode(s.text)) for s in samples} == {230}
    assert len({tuple(s.token_ids[:30]) for s in samples}) == 1
    assert len({tuple(s.token_ids[30:35]) for s in samples}) == 50


def test_random_lengths_cover_the_range_and_follow_the_seed(sample):
    fields = {"num_prompts": 200, "input_len": 10, "output_len": 4, "random_range_ratio": 0.5}
    samples = sample(**fields)
    assert {len(s.token_ids) for s in samples} == set(range(5, 16))
    assert {s.output_len for s in samples} == set(range(2, 7))
    assert samples == sample(**fields) != sample(seed=1, **fields)


def test_prefix_repetition_spreads_all_prompts_over_the_prefixes(sample):
    samples = sample(dataset_name="prefix_repetition", num_prompts=25)
    assert sorted(Counter(tuple(s.token_ids[:256]) for s in samples).values()) == [2] * 5 + [3] * 5
    assert {(len(s.token_ids), s.output_len) for s in samples} == {(512, 128)}
    assert len({s.text for s in samples}) == 25


def test_sharegpt_keeps_usable_first_exchanges(sample):
    usable = conversation(" the" * 6, " a" * 9, "a later turn")
    unusable = [conversation("alone"), conversation("Hi", " a" * 9), conversation(" a" * 1025, "b")]
    content = json.dumps([*unusable, usable], indent=2)

    samples = sample(content, dataset_name=None)
    assert [(s.text, s.output_len) for s in samples] == [(" the" * 6, 9)] * 3
    samples = sample(content, dataset_name="sharegpt", output_len=2, no_oversample=True)
    assert [s.output_len for s in samples] == [2]
    with pytest.raises(ConfigError, match="No conversation"):
        sample(json.dumps(unusable), dataset_name="sharegpt")


def test_custom_prompts_get_the_chat_template_once(sample):
    templated = sample(JSONL, disable_shuffle=True)[0]
    assert templated.text.endswith("Café?<|im_end|>\n<|im_start|>assistant\n")
    assert sorted(s.text for s in sample(JSONL, for_chat=True)) == sorted(PROMPTS)


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        JSONL.encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.encode("utf-16-be"),
        JSONL.replace("\n", "\r\n"),
        JSONL.replace("\n", "\r"),
        "\n" + JSONL.replace("\n", "  \n\n"),
        JSONL.replace("\n", "\n\ufeff"),
        JSONL.rstrip(),
        JSONL.replace("1}", "1.0}").replace("2}", '"2"}'),
        json.dumps(RECORDS, indent=2),
    ],
    ids=range(11),
)
def test_files_read_alike_however_they_were_saved(sample, content):
    samples = sample(content, skip_chat_template=True, disable_shuffle=True, custom_output_len=-1)
    assert [(s.text, s.output_len) for s in samples] == list(zip(PROMPTS, [1, 2, 3], strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL + '\r\n{"prompt": oops}\n', "line 5: not valid JSON"),
        (JSONL + '{"prompt": "cut', "line 4: not valid JSON"),
        (JSONL + '{"text": "a"}', r'line 4: expected the key "prompt", found \["text"\]'),
        (JSONL + '{"prompt": null}', 'line 4: "prompt" must be a string'),
        (JSONL + '{"prompt": ""}', 'line 4: "prompt" is empty'),
        (JSONL + '{"prompt": "\\ud83d"}', "line 4: .*surrogate"),
        (JSONL + '"a"', "line 4: expected a JSON object"),
        ('[{"prompt": "a"},\n{"prompt": "b"}\n', "line 2: the array does not end"),
        ('{"prompt": "a"}\n{"prompt": "é"}'.encode("cp1252"), "line 2: not Unicode"),
        ("\n", "is empty"),
        ("[]", "is empty"),
    ],
    ids=range(11),
)
def test_bad_files_are_refused_with_line_and_cause(sample, content, message):
    with pytest.raises(ConfigError, match=message):
        sample(content)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dataset_name": "burstgpt"}, "dataset 'burstgpt'"),
        ({"dataset_name": "custom"}, "Pass --dataset-path"),
        ({"dataset_name": "random", "dataset_path": "x"}, "reads no --dataset-path"),
        ({"dataset_path": "missing.json"}, "Cannot read --dataset-path"),
        ({"dataset_path": "x", "input_len": 5}, "--input-len belongs to the dataset random"),
        ({"custom_output_len": 5}, "--custom-output-len belongs"),
        ({"output_len": 5, "random_output_len": 6}, "differ"),
        ({"random_range_ratio": 1.0}, "below 1"),
        ({"dataset_name": "prefix_repetition"}, "3 prompts cannot use 10 prefixes"),
    ],
)
def test_flags_that_do_not_fit_are_refused(sample, fields, message):
    with pytest.raises(ConfigError, match=message):
        sample(**fields)
