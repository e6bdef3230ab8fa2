"""A prompt's way into the engine, within its request's ticket."""

from __future__ import annotations

from minivllm.engine.async_llm import AsyncLLM
from minivllm.engine.request_stream import RequestStream
from minivllm.engine.supervision.load_balancer import pinned_rank
from minivllm.protocol.inputs import PromptType, TokensPrompt
from minivllm.protocol.lora import LoRARequest
from minivllm.protocol.pooling import PoolingParams
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.server import costs
from minivllm.server.admission import Ticket

_FIRST_OUTPUT_TOKENS = 64  # per prompt, charged before it starts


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

    def encode() -> list[int]:
        with ticket.borrow(size * costs.TOKENIZING_A_BYTE, param):
            return engine.renderer.encode(text, add_special_tokens=add_special_tokens, param=param)

    ids = await ticket.run(encode, size)
    ticket.charge(len(ids) * costs.TOKEN_ID, param)
    return TokensPrompt(prompt=text, prompt_token_ids=ids)


async def submit(
    engine: AsyncLLM,
    ticket: Ticket,
    name: str,
    prompt: PromptType,
    params: SamplingParams | PoolingParams,
    lora: LoRARequest | None = None,
    priority: int = 0,
    is_first: bool = True,
) -> RequestStream:
    """It goes where the request's headers say, and is aborted with the ticket."""
    request = await engine.input_processor.process_async(name, prompt, params, priority)
    request.core.cache_salt = ticket.cache_salt
    checked = request.core.params
    each = costs.of_output_token(checked)
    paid = checked.n * (checked.max_tokens or 1)
    if not checked.use_beam_search:  # whose output stays in the core, unseen, until it is whole
        paid = min(paid, _FIRST_OUTPUT_TOKENS)
    ticket.charge(costs.of_request(request, engine.vllm_config, is_first) + paid * each)

    def reserve() -> int:
        """Outputs are charged as they grow, since most stay far below max_tokens."""
        nonlocal paid
        more = paid // 4 + 1
        ticket.charge_output(more * each)
        paid += more
        return more

    stream = await engine.submit(request, lora, ticket.headers, pinned_rank(ticket.headers))
    stream.limit_output(paid, reserve)
    ticket.cleanup.callback(stream.abort)
    await ticket.take_turns()
    return stream
