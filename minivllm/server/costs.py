"""Estimates of the memory that a request takes, in bytes, for the budget --max-queued-bytes.

Each estimate covers every process that holds a copy: the API server, the engine core and the
workers. tests/server/test_memory_bound.py checks the estimates against a real server.
"""

from __future__ import annotations

import msgspec

from minivllm.config import ModelConfig, VllmConfig
from minivllm.engine.input_processor import ProcessedRequest
from minivllm.protocol.pooling import PoolingParams
from minivllm.protocol.sampling_params import TOKEN_ID_FIELDS, SamplingParams

JSON_VALUE = 50  # bytes per value of a parsed JSON body
JSON_CONTAINER = 300  # bytes per JSON list or object
VALIDATED_CONTAINER = 1000  # most bytes per JSON object that becomes a pydantic model
DECODING_A_TOKEN, DECODING_A_BYTE = 100, 12
RENDERING_A_BYTE = 3  # copies of a conversation's text, while the chat template joins it
TOKENIZING_A_BYTE = 250  # bytes per byte of text, held only while the tokenizer runs
TOKEN_ID = 40  # bytes per token id: a Python int and its list entry
TOOL_SCHEMA_BYTE = 500  # most bytes per schema byte, in a grammar that lists each parameter
EMBEDS_BYTE = 5  # bytes per base64 character of prompt_embeds, decoded and sent to the core
POOLED_VALUE = 24  # bytes per float32 of a pooling result: in the core, in transit, in the reply

_PREPAID_TOKENS = 64  # output tokens per prompt that are charged before generation starts
_CHOICE = 4096  # bytes per choice, for its objects in the output processor and the scheduler
_PROMPT_TOKEN = 64
_PROMPT_TOKEN_PER_CHOICE = 16  # each choice has its own prompt list and block hashes
_PROMPT_LOGPROB = 200  # prompt logprobs arrive from the core as Python lists
_OUTPUT_TOKEN = 128
_OUTPUT_LOGPROB = 32
_RULE = 200  # bytes per logit_bias entry, stop string or bad word, not counting its text
_RULE_TOKEN = 80  # bytes per id in allowed_token_ids, stop_token_ids or a bad word
_SENT_CHARACTER = 8  # bytes per character of a stop string or grammar, serialized and decoded
_MATCHER_BYTE = 2  # bytes per character of a grammar, for each choice
_COMPILED_BYTE, _MAX_COMPILED = 200, 96 * 2**20
_EXTRA_ARGS_BYTE = 32  # bytes per byte of vllm_xargs' JSON, where two bytes may decode into a list


def of_bad_words(params: SamplingParams) -> int:
    """The tokens of bad_words, shared by all prompts. Each word is tokenized in two forms."""
    return 2 * TOKEN_ID * sum(len(word.encode()) for word in params.bad_words or ())


def of_request(request: ProcessedRequest, config: VllmConfig, is_first: bool) -> int:
    """One prompt and its choices, with the prepaid output. The first pays for the grammar."""
    core, params = request.core, request.core.params
    length = len(core.prompt_token_ids)
    texts = [*(params.stop or ()), *(params.bad_words or ()), core.cache_salt or ""]
    id_lists = [getattr(params, name) for name in TOKEN_ID_FIELDS] + core.bad_words_token_ids
    shared = (
        length * _PROMPT_TOKEN
        + (len(texts) + len(id_lists) + len(params.logit_bias or ())) * _RULE
        + sum(len(ids or ()) for ids in id_lists) * _RULE_TOKEN
        + sum(map(len, texts)) * _SENT_CHARACTER
    )
    if params.extra_args:
        shared += len(msgspec.json.encode(params.extra_args)) * _EXTRA_ARGS_BYTE
    # A request's choices share one copy of its options, except in separate worker processes.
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
    return cost + num_prepaid_tokens(params) * of_output_token(params)


def of_pooling(num_tokens: int, params: PoolingParams, config: ModelConfig) -> int:
    """One pooling prompt's token ids and token types, and its result."""
    assert config.pooling
    task = str(params.task)
    width = params.dimensions or config.pooling.width(task, config.hf_fields["hidden_size"])
    num_values = width * (num_tokens if "token_" in task else 1)
    return 2 * num_tokens * TOKEN_ID + num_values * POOLED_VALUE


def num_prepaid_tokens(params: SamplingParams) -> int:
    """The output tokens that `of_request` covers. Later ones are charged as they are generated."""
    most = params.n * (params.max_tokens or 1)
    # A beam search keeps its output in the core until it ends, so all of it is charged up front.
    return most if params.use_beam_search else min(most, _PREPAID_TOKENS)


def of_output_token(params: SamplingParams) -> int:
    if params.logprobs is None:
        return _OUTPUT_TOKEN
    # A beam's logprobs stay in the core, as lists, until the search ends.
    each = _PROMPT_LOGPROB if params.use_beam_search else _OUTPUT_LOGPROB
    return _OUTPUT_TOKEN + (params.logprobs + 2) * each
