"""Splits a request for `n` choices into `n` core requests.

The split happens in the core's process, so the prompt crosses between processes only once.
"""

from __future__ import annotations

import copy
from dataclasses import replace

from minivllm.protocol.core import EngineCoreRequest


def split_into_choices(
    request: EngineCoreRequest, outputs: dict[int, list[int]] | None = None
) -> list[EngineCoreRequest]:
    """`outputs` resumes a request: only the choices that it lists, each with its output so far."""
    params = request.params  # all choices share the params and the prompt
    if params.use_beam_search:  # one search yields all choices, and has no partial output to resume
        return [request]
    if params.n > 1 and params.prompt_logprobs is not None:
        params = copy.copy(params)
        params.prompt_logprobs = None  # only choice 0 computes prompt logprobs
    choices = [request] + [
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
    if outputs is None:
        return choices
    return [replace(choices[index], output_token_ids=ids) for index, ids in outputs.items()]
