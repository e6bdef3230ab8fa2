"""Tokenizes a request's text within its ticket: off the event loop, and no more than is needed."""

from __future__ import annotations

from minivllm.engine.async_llm import AsyncLLM
from minivllm.entrypoints.openai.admission import Ticket
from minivllm.protocol.inputs import TokensPrompt
from minivllm.protocol.sampling_params import SamplingParams

COST_OF_A_BYTE = 250  # the memory that a tokenizer takes while it works
_COST_OF_A_TOKEN = 40  # an int, and its place in a list


async def tokenize(
    engine: AsyncLLM,
    ticket: Ticket,
    text: str,
    params: SamplingParams | None,
    *,
    add_special_tokens: bool,
    param: str = "prompt",
) -> TokensPrompt:
    """With `params`, the text is a prompt, which must fit the context or be truncated to it."""
    if params is not None:
        trim = engine.input_processor.trim
        text = await ticket.run(lambda: trim(text, params, param), len(text))
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    ticket.check_affordable(size * COST_OF_A_BYTE, param)
    ids = await ticket.run(
        lambda: engine.renderer.encode(text, add_special_tokens=add_special_tokens, param=param),
        size,
    )
    ticket.charge(len(ids) * _COST_OF_A_TOKEN, param)
    return TokensPrompt(prompt=text, prompt_token_ids=ids)
