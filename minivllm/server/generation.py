"""Generation: the choices of one HTTP request, over all its prompts, as one sequence of pieces."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any

from minivllm.engine.async_llm import AsyncLLM
from minivllm.engine.kv_transfer_params import KEY, for_prompt, for_reply
from minivllm.engine.request_stream import RequestStream
from minivllm.protocol.inputs import TokensPrompt
from minivllm.protocol.outputs import CompletionOutput, RequestOutput
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.server import costs
from minivllm.server.admission import Ticket
from minivllm.server.errors import GenerationError
from minivllm.server.fields import GenerationBody
from minivllm.server.http.bodies import measure_embedded_json
from minivllm.server.prompts import submit


@dataclass(slots=True)
class Piece:
    """What is new in one choice. If the request is not streamed, that is the whole choice."""

    index: int  # prompt number * n + choice number
    is_first: bool
    new: CompletionOutput
    request: RequestOutput  # for what concerns the prompt
    num_tokens: int  # of this choice, so far


class Generation:
    """Iterate once, for the pieces. The token counts are complete after the last."""

    def __init__(
        self, streams: list[RequestStream], params: SamplingParams, ticket: Ticket, model: str
    ) -> None:
        self.params, self.ticket = params, ticket
        self.model = model  # its name in the reply
        self._streams, self._n = streams, params.n
        self.num_choices = len(streams) * params.n
        self.num_prompt_tokens = self.num_cached_tokens = self.num_output_tokens = 0

    @staticmethod
    async def admit(
        engine: AsyncLLM, ticket: Ticket, num_prompts: int, make: Callable[[], SamplingParams]
    ) -> SamplingParams:
        """Make and check the params, and take places in the queue. Call it before tokenizing."""

        def check() -> SamplingParams:
            params = engine.input_processor.checked_params(make())
            if given := params.structured_outputs:
                texts = [given.json, given.structural_tag]
                measure_embedded_json(ticket, texts, "structured_outputs")
            ticket.charge(costs.of_bad_words(params), "bad_words")
            return params

        params = await ticket.run(check)
        ticket.hold_places(num_prompts * params.n)
        return params

    @classmethod
    async def start(
        cls,
        engine: AsyncLLM,
        request_id: str,
        prompts: list[TokensPrompt],
        params: SamplingParams,
        body: GenerationBody,
        ticket: Ticket,
    ) -> Generation:
        """Raises RequestError if a prompt is bad. What still runs is aborted with the ticket."""
        await ticket.add_salt(body.cache_salt)
        lora = body.check_model(engine)  # again, as it may have been unloaded since
        streams = []
        for number, prompt in enumerate(prompts):
            name = request_id if len(prompts) == 1 else f"{request_id}-{number}"
            own = params
            if body.kv_transfer_params:
                transfer = {KEY: for_prompt(body.kv_transfer_params, number)}
                own = replace(params, extra_args=(params.extra_args or {}) | transfer)
            with body.blaming_own_field():
                options = lora, body.priority, number == 0
                streams.append(await submit(engine, ticket, name, prompt, own, *options))
        model = lora.lora_name if lora else engine.model_config.served_model_name
        return cls(streams, params, ticket, model)

    def __aiter__(self) -> AsyncIterator[Piece]:
        return self._pieces(0) if len(self._streams) == 1 else self._merged()

    async def relay_text(self, write: Callable[[str], bool]) -> None:
        """Between two pieces of the only choice: a quick way for its text, as in RequestStream."""
        await self._streams[0].relay_text(write)

    async def whole(self) -> list[Piece]:
        """One piece per choice, in order, of a request that is not streamed."""
        return sorted([piece async for piece in self], key=lambda piece: piece.index)

    @staticmethod
    def transfer_fields(pieces: list[Piece]) -> dict[str, Any]:
        """What a prefill instance adds to its reply."""
        each = [piece.request.kv_transfer_params for piece in pieces if piece.new.index == 0]
        return {KEY: for_reply(each)} if any(each) else {}

    async def _pieces(self, number: int) -> AsyncIterator[Piece]:
        counts: dict[int, int] = {}  # tokens by choice
        counted_prompt = False
        stream = self._streams[number]
        async for output in stream:
            if stream.error:
                raise stream.error
            if not counted_prompt:
                counted_prompt = True
                self.num_prompt_tokens += len(output.prompt_token_ids)
                self.num_cached_tokens += output.num_cached_tokens
            for new in output.outputs:
                if new.finish_reason == "error":
                    raise GenerationError(f"The engine failed on this request: {new.stop_reason}")
                is_first = new.index not in counts
                count = counts[new.index] = counts.get(new.index, 0) + len(new.token_ids)
                self.num_output_tokens += len(new.token_ids)
                yield Piece(number * self._n + new.index, is_first, new, output, count)

    async def _merged(self) -> AsyncIterator[Piece]:
        # Bounded, so that for a slow client the outputs pile up in the engine, which merges them.
        queue: asyncio.Queue[Piece | Exception | None] = asyncio.Queue(len(self._streams))

        async def forward(number: int) -> None:
            try:
                async for piece in self._pieces(number):
                    await queue.put(piece)
                await queue.put(None)
            except Exception as error:
                await queue.put(error)

        for number in range(len(self._streams)):
            self.ticket.cleanup.callback(asyncio.create_task(forward(number)).cancel)
        for _ in self._streams:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
