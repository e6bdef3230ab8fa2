"""An agent with a tool, on the Responses API (`pip install openai-agents`).

minivllm serve HuggingFaceTB/SmolLM2-1.7B-Instruct
python examples/agent.py
"""

import asyncio
import os
from typing import Literal

from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

# Use OPENAI_API_KEY only with OPENAI_BASE_URL, so a real OpenAI key is not sent to localhost.
KEY_VARIABLE = "OPENAI_API_KEY" if "OPENAI_BASE_URL" in os.environ else "MINIVLLM_API_KEY"

set_tracing_disabled(True)  # or the library uploads a trace of each run to OpenAI


@function_tool
def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """Gives the current weather in a city."""
    print(f"Call: get_weather({city!r})")
    return '{"celsius": 18, "sky": "sunny"}'


async def main() -> None:
    async with AsyncOpenAI(
        base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
        api_key=os.environ.get(KEY_VARIABLE, "none"),
    ) as client:
        model = OpenAIResponsesModel((await client.models.list()).data[0].id, client)
        # The library goes back to tool_choice "auto" after the first call.
        settings = ModelSettings(tool_choice="get_weather", temperature=0, max_tokens=40)
        agent = Agent("Forecaster", tools=[get_weather], model=model, model_settings=settings)
        result = await Runner.run(agent, "What is the weather in Paris?")
        print("Answer:", result.final_output)


asyncio.run(main())
