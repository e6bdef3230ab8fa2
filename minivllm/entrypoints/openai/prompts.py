"""A prompt's way into the engine, within its request's ticket."""

from __future__ import annotations

from minivllm.engine.async_llm import AsyncLLM
from minivllm.engine.request_stream import RequestStream
from minivllm.engine.router import pinned_rank
from minivllm.entrypoints.openai.admission import Ticket
from minivllm.protocol.inputs import PromptType, TokensPrompt
from minivllm.protocol.lora import LoRARequest
from minivllm.protocol.pooling import PoolingParams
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
    """Off the event loop. With `params`, the text must fit the context or be truncated to it."""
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


async def submit(
    engine: AsyncLLM,
    ticket: Ticket,
    name: str,
    prompt: PromptType,
    params: SamplingParams | PoolingParams,
    lora: LoRARequest | None = None,
    priority: int = 0,
) -> RequestStream:
    """It goes where the request's headers say, and is aborted with the ticket."""
    stream = await engine.add_request(
        name,
        prompt,
        params,
        lora_request=lora,
        priority=priority,
        trace_headers=ticket.headers,
        data_parallel_rank=pinned_rank(ticket.headers),
    )
    ticket.cleanup.callback(stream.abort)
    await ticket.take_turns()
    return stream
