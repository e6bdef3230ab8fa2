"""LLM.beam_search as a request with `use_beam_search`, whose choices are the best sequences."""

from __future__ import annotations

from minivllm.engine.text.renderer import Renderer
from minivllm.protocol.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from minivllm.protocol.errors import RequestError
from minivllm.protocol.outputs import RequestOutput
from minivllm.protocol.sampling_params import SamplingParams


def as_sampling_params(params: BeamSearchParams, max_logprobs: int) -> SamplingParams:
    if not isinstance(params, BeamSearchParams):
        name = type(params).__name__
        raise RequestError(f"params must be a BeamSearchParams, got {name}.", "params")
    fields = vars(params).copy()
    width = fields.pop("beam_width")
    if not isinstance(width, int) or width < 1:
        raise RequestError(f"beam_width must be at least 1, got {width!r}.", "beam_width")
    # Like vLLM, take two candidate tokens per beam, as far as max_logprobs allows.
    count = 2 * width if max_logprobs == -1 else min(2 * width, max_logprobs)
    return SamplingParams(
        n=width, use_beam_search=True, logprobs=count, skip_special_tokens=False, **fields
    )


def as_beam_search_output(result: RequestOutput, renderer: Renderer) -> BeamSearchOutput:
    prompt = result.prompt_token_ids
    prompt_text = renderer.decode(prompt) if renderer.vocabulary else None
    distinct = {tuple(choice.token_ids): choice for choice in result.outputs}
    if result.outputs[0].finish_reason == "error":
        raise RuntimeError(f"The beam search failed. {result.outputs[0].stop_reason}")
    return BeamSearchOutput(
        [
            BeamSearchSequence(
                prompt + choice.token_ids,
                choice.logprobs or [],
                choice.cumulative_logprob or 0.0,
                None if prompt_text is None else prompt_text + choice.text,
                choice.finish_reason,
                choice.stop_reason,
            )
            for choice in distinct.values()
        ]
    )
