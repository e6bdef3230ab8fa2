"""Print a reply as it is generated, with no server."""

import asyncio

from minivllm import AsyncEngineArgs, AsyncLLM, SamplingParams
from minivllm.sampling_params import RequestOutputKind


async def main(engine: AsyncLLM) -> None:
    prompt = engine.renderer.render_chat(
        [{"role": "user", "content": "What is the capital of France?"}]
    )
    params = SamplingParams(temperature=0, max_tokens=48, output_kind=RequestOutputKind.DELTA)
    async for output in engine.generate(prompt, params, request_id="example"):
        print(output.outputs[0].text, end="", flush=True)
    print()


engine = AsyncLLM.from_engine_args(AsyncEngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct"))
try:
    asyncio.run(main(engine))
finally:
    engine.shutdown()
