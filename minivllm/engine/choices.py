"""Splits a request for `n` choices into `n` core requests.

The split happens in the core's process, so the prompt crosses between processes only once.
"""

from __future__ import annotations

import copy
from dataclasses import replace

from minivllm.protocol.core import EngineCoreRequest


def split_into_choices(request: EngineCoreRequest) -> list[EngineCoreRequest]:
    if request.params.n == 1 or request.params.use_beam_search:  # a beam search yields all choices
        return [request]
    params = request.params  # all choices share the params and the prompt
    if params.prompt_logprobs is not None:
        params = copy.copy(params)
        params.prompt_logprobs = None  # only choice 0 computes prompt logprobs
    return [request] + [
        replace(
            request,
            request_id=choice_id,
            params=params,
            output_token_ids=[],
            choice_index=index,
            parent_id=request.request_id,
        )
        for index, choice_id in enumerate(request.choice_ids()[1:], start=1)
    ]


def resume_choices(
    request: EngineCoreRequest, outputs: dict[int, list[int]]
) -> list[EngineCoreRequest]:
    """The choices whose indexes are in `outputs`, each with its output so far."""
    choices = split_into_choices(request)
    if request.params.use_beam_search:  # a beam search has no partial output, so it restarts
        return choices
    return [replace(choices[index], output_token_ids=ids) for index, ids in outputs.items()]
