"""Logprobs that a random model cannot be made to give on demand."""

import math
from types import SimpleNamespace

from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.outputs import Logprob
from minivllm.server.fields import GenerationBody
from minivllm.server.openai.logprobs import LogprobWriter


def writer():
    renderer = SimpleNamespace(token_bytes=lambda token: bytes([token]))
    engine = SimpleNamespace(renderer=renderer, tokenizer=object())
    return LogprobWriter(engine, ServerArgs(), GenerationBody())


def test_of_tokens_that_read_alike_the_likeliest_is_listed():
    position = {7: Logprob(-5.0, 9, "?"), 8: Logprob(-1.0, 1, "?"), 9: Logprob(-2.0, 2, "?")}
    written = writer().for_completion([7], [[position]], 0)[0]
    assert (written["token_logprobs"], written["top_logprobs"]) == ([-5.0], [{"?": -1.0}])


def test_minus_infinity_is_written_as_a_number():
    positions = [{7: Logprob(-math.inf, 9, "x")}]
    assert writer().for_completion([7], [positions], 0)[0]["token_logprobs"] == [-9999.0]
    assert writer().for_chat([7], positions, 0)["content"][0]["logprob"] == -9999.0
    assert writer().for_prompt(positions)[0][7]["logprob"] == -9999.0
