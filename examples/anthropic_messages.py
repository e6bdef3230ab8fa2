"""Anthropic's client against a running server (`pip install anthropic`).

minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/anthropic_messages.py
"""

import os

from anthropic import Anthropic

# Read MINIVLLM_* variables, so that a key for Anthropic's service is never picked up.
client = Anthropic(
    base_url=os.environ.get("MINIVLLM_URL", "http://127.0.0.1:8000"),  # without /v1
    api_key=os.environ.get("MINIVLLM_API_KEY", "none"),
)
request = {
    "model": client.models.list().data[0].id,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
}
greedy = {"temperature": 0}  # fields that the client lacks go in extra_body

print(client.messages.count_tokens(**request).input_tokens, "tokens in the prompt")
with client.messages.stream(max_tokens=30, extra_body=greedy, **request) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print()

# A forced tool call is constrained to the tool's schema, so even a small model gets it right.
city = {"type": "string", "maxLength": 20}
schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
reply = client.messages.create(
    max_tokens=60,
    tools=[{"name": "look_up", "description": "Looks up a city.", "input_schema": schema}],
    tool_choice={"type": "tool", "name": "look_up"},
    extra_body=greedy,
    **request,
)
print(reply.content[0].name, reply.content[0].input)
