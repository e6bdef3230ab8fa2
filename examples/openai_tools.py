"""A tool call from start to end, and a reply parsed into a class (`pip install openai`).

minivllm serve HuggingFaceTB/SmolLM2-1.7B-Instruct
python examples/openai_tools.py
"""

import json
import os

from openai import OpenAI
from pydantic import BaseModel, Field

# Use OPENAI_API_KEY only with OPENAI_BASE_URL, so a real OpenAI key is not sent to localhost.
KEY_VARIABLE = "OPENAI_API_KEY" if "OPENAI_BASE_URL" in os.environ else "MINIVLLM_API_KEY"

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get(KEY_VARIABLE, "none"),
)
settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 100}


def get_weather(city: str) -> dict:
    return {"city": city, "celsius": 18, "sky": "sunny"}


function = {
    "name": "get_weather",
    "description": "Gives the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
tools = [{"type": "function", "function": function}]
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

# The model chooses whether to call a tool. Pass tool_choice="required" to force a call.
message = (
    client.chat.completions.create(messages=messages, tools=tools, **settings).choices[0].message
)
if message.tool_calls:
    messages.append(message)
    for call in message.tool_calls:
        print(f"Call: {call.function.name}({call.function.arguments})")
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    reply = client.chat.completions.create(messages=messages, tools=tools, **settings)
    message = reply.choices[0].message
print("Answer:", message.content)


class Capital(BaseModel):
    city: str = Field(max_length=20)


question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
parsed = client.chat.completions.parse(messages=question, response_format=Capital, **settings)
print(repr(parsed.choices[0].message.parsed))
