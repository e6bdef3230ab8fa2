import random

import pytest
from tokenizers import Tokenizer, decoders, models

from minivllm import SamplingParams
from minivllm.engine.text.detokenizer import Detokenizer, StopMatcher
from minivllm.engine.text.tokenizer import Vocabulary
from tests.engine.text.small_tokenizers import byte_level, sentencepiece, word_level

FAMILIES = {
    "byte-level": byte_level,
    "sentencepiece": sentencepiece,
    "metaspace": lambda: sentencepiece(metaspace=True),
}
FRAGMENTS = ["the", " the", " cat", " ", "  ", "\n", "é", "龜", "🫠", "a", "\ufffd", "</s>", "z"]


@pytest.fixture(scope="module", params=FAMILIES)
def tokenizer(request):
    return FAMILIES[request.param]()


def pieces(tokenizer, prompt, output, **fields):
    detokenizer = Detokenizer(Vocabulary(tokenizer), prompt, SamplingParams(**fields))
    return [*map(detokenizer.decode, output), detokenizer.flush()]


def random_ids(tokenizer, rng):
    return tokenizer.encode("".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12)))).ids


@pytest.mark.parametrize("skip", [True, False])
def test_output_is_what_decoding_adds_to_the_prompt(tokenizer, skip):
    rng = random.Random(0)
    for _ in range(300):
        prompt = rng.choice([[0], [0, *random_ids(tokenizer, rng)]])
        output = random_ids(tokenizer, rng)

        text = "".join(pieces(tokenizer, prompt, output, skip_special_tokens=skip))

        assert tokenizer.decode(prompt, skip) + text == tokenizer.decode(prompt + output, skip)


def test_any_tokens_give_the_text_of_their_bytes(tokenizer):
    rng, vocabulary = random.Random(1), Vocabulary(tokenizer)
    prompt = tokenizer.encode("the").ids
    for _ in range(300):
        output = rng.choices(range(2, vocabulary.size), k=rng.randint(1, 20))
        data = b"".join(vocabulary.spell(token).data for token in output)

        assert "".join(pieces(tokenizer, prompt, output)) == data.decode(errors="replace")


def test_invalid_bytes_decode_as_a_byte_level_tokenizer_decodes_them():
    rng, tokenizer = random.Random(2), byte_level()
    for _ in range(300):
        output = rng.choices(range(tokenizer.get_vocab_size()), k=rng.randint(1, 20))

        assert "".join(pieces(tokenizer, [0], output)) == tokenizer.decode(output)


def test_a_character_comes_whole_with_its_last_byte(tokenizer):
    output = tokenizer.encode("鱻🦀").ids

    streamed = [piece for piece in pieces(tokenizer, [0], output)[:-1] if piece]

    assert len(output) > 4
    assert streamed == ["鱻", "🦀"]


def test_prompt_that_ends_inside_a_character_does_not_leak(tokenizer):
    *prompt, last_byte = tokenizer.encode("the cat 🦀").ids
    [letter] = (i for i in range(tokenizer.get_vocab_size()) if tokenizer.id_to_token(i) == "b")

    assert "".join(pieces(tokenizer, prompt, [letter])) == "b"
    assert "".join(pieces(tokenizer, prompt, [last_byte, letter])) == "\ufffdb"


def test_a_run_of_invalid_bytes_is_not_held_back(tokenizer):
    last_byte = tokenizer.encode("🦀").ids[-1]

    assert pieces(tokenizer, [0], [last_byte] * 50) == ["\ufffd"] * 50 + [""]


def test_spaces_between_special_tokens_can_be_left_out():
    def text(**fields):
        return "".join(pieces(word_level(), [2], [3, 0, 1, 2], **fields))

    assert text() == " hat cat"
    assert text(skip_special_tokens=False) == " hat <s> </s> cat"
    assert (
        text(skip_special_tokens=False, spaces_between_special_tokens=False) == " hat <s></s> cat"
    )


def test_the_usual_decoders_are_replaced_by_a_look_up(tokenizer):
    assert Vocabulary(tokenizer).is_context_free


def test_a_decoder_that_looks_at_neighbours_is_not():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b</w>": 1, "c</w>": 2}))
    tokenizer.decoder = decoders.BPEDecoder()  # the space after a word comes with the next token
    rng = random.Random(4)
    for _ in range(100):
        output = [1, *rng.choices(range(3), k=10)]

        assert "a" + "".join(pieces(tokenizer, [0], output)) == tokenizer.decode([0, *output])


def first_stop(text, stops, held_off):
    """The specification: the stop that ends first, past `held_off` characters."""
    for end in range(held_off + 1, len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return max(found, key=len), end
    return None, len(text)


@pytest.mark.parametrize("include_stop", [False, True])
def test_stop_matcher_finds_the_first_stop_however_the_text_is_cut(include_stop):
    rng = random.Random(3)

    def word(low, high):
        return "".join(rng.choices("abc", k=rng.randint(low, high)))

    for _ in range(3000):
        stops = [word(1, 5) for _ in range(rng.choice([1, 2, 3, 12]))]
        parts = [word(0, 3) for _ in range(10)]
        num_held_off = rng.choice([0, 0, 3])
        text = "".join(parts)
        stop, end = first_stop(text, stops, len("".join(parts[:num_held_off])))

        matcher, sent = StopMatcher(stops, include_stop), ""
        for i, part in enumerate(parts):
            sent += matcher.feed(part, may_stop=i >= num_held_off)
            if matcher.matched:
                break
            held = "".join(parts[: i + 1]).removeprefix(sent)
            assert any(stop.startswith(held) for stop in stops)  # nothing else waits

        assert matcher.matched == stop
        assert sent + matcher.flush() == text[: end if include_stop else end - len(stop or "")]
