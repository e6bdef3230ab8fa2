"""Estimates of the memory that a request takes, in bytes, for the budget --max-queued-bytes.

Each covers every process that holds a copy: the API server, the engine core and the workers.
tests/server/test_memory_bound.py checks them against a real server.
"""

from __future__ import annotations

import msgspec

from minivllm.config import VllmConfig
from minivllm.engine.input_processor import ProcessedRequest
from minivllm.protocol.sampling_params import SamplingParams

JSON_VALUE = 50  # parsed
JSON_CONTAINER = 300  # a list or an object
VALIDATED_CONTAINER = 1000  # at most, once it has become a message or a block
DECODING_A_TOKEN, DECODING_A_BYTE = 100, 12
TOKENIZING_A_BYTE = 250  # held only while the tokenizer works
TOKEN_ID = 40  # an int, and its place in a list
EMBEDS_BYTE = 5  # of base64, decoded and sent to the core
POOLED_VALUE = 24  # a float32 in the core, on the wire and in the reply

_CHOICE = 4096  # its objects in the output processor and the scheduler
_PROMPT_TOKEN = 64
_PROMPT_TOKEN_PER_CHOICE = 16  # each choice has its own list of the prompt, and of its hashes
_PROMPT_LOGPROB = 200  # they cross from the core as Python lists
_OUTPUT_TOKEN = 128
_OUTPUT_LOGPROB = 32
_RULE = 200  # an entry of logit_bias, or a stop string or bad word apart from its text
_RULE_TOKEN = 80  # an id in allowed_token_ids, stop_token_ids or a bad word
_SENT_CHARACTER = 8  # of a stop string or a grammar, on the wire and decoded again
_MATCHER_BYTE = 2  # per character of a grammar, for each choice
_COMPILED_BYTE, _MAX_COMPILED = 200, 96 * 2**20
_EXTRA_ARGS_BYTE = 64  # one byte of msgpack may decode into a list


def of_bad_words(params: SamplingParams) -> int:
    """Their tokens, which all prompts share. Each is tokenized with and without a space."""
    return 2 * TOKEN_ID * sum(len(word.encode()) for word in params.bad_words or ())


def of_request(request: ProcessedRequest, config: VllmConfig, is_first: bool) -> int:
    """One prompt and its choices, before any output. The first also pays for the grammar of all."""
    core, params = request.core, request.core.params
    length = len(core.prompt_token_ids)
    texts = [*(params.stop or ()), *(params.bad_words or ()), core.cache_salt or ""]
    id_lists = [params.allowed_token_ids, params.stop_token_ids, *core.bad_words_token_ids]
    shared = (
        length * _PROMPT_TOKEN
        + (len(texts) + len(id_lists) + len(params.logit_bias or ())) * _RULE
        + sum(len(ids or ()) for ids in id_lists) * _RULE_TOKEN
        + sum(map(len, texts)) * _SENT_CHARACTER
    )
    if params.extra_args:
        shared += len(msgspec.msgpack.encode(params.extra_args)) * _EXTRA_ARGS_BYTE
    # A request's choices share one copy, except in workers that are processes of their own.
    parallel, copies = config.parallel_config, 1
    if parallel.distributed_executor_backend != "uni":
        running = min(params.n, config.scheduler_config.max_num_seqs or params.n)
        copies += running * parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    cost = shared * copies + params.n * (_CHOICE + length * _PROMPT_TOKEN_PER_CHOICE)
    if params.prompt_logprobs is not None:
        cost += length * (params.prompt_logprobs + 3) * _PROMPT_LOGPROB
    if core.constraint and core.constraint.grammar:
        size = len(core.constraint.grammar)
        cost += size * (_SENT_CHARACTER + params.n * _MATCHER_BYTE)
        cost += min(size * _COMPILED_BYTE, _MAX_COMPILED) if is_first else 0
    return cost


def of_output_token(params: SamplingParams) -> int:
    if params.logprobs is None:
        return _OUTPUT_TOKEN
    # A beam's logprobs stay in the core, as lists, until the search ends.
    each = _PROMPT_LOGPROB if params.use_beam_search else _OUTPUT_LOGPROB
    return _OUTPUT_TOKEN + (params.logprobs + 2) * each
