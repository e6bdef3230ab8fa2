"""A conversation that the server keeps, through the Responses API (`pip install openai`).

minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/openai_responses.py
"""

import os

from openai import OpenAI

# Use OPENAI_API_KEY only with OPENAI_BASE_URL, so a real OpenAI key is not sent to localhost.
KEY_VARIABLE = "OPENAI_API_KEY" if "OPENAI_BASE_URL" in os.environ else "MINIVLLM_API_KEY"

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get(KEY_VARIABLE, "none"),
)
settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_output_tokens": 30}

first = client.responses.create(input="What is the capital of France?", **settings)
print(first.output_text)

for event in client.responses.create(
    input="Name one thing to see there.", previous_response_id=first.id, stream=True, **settings
):
    if event.type == "response.output_text.delta":
        print(event.delta, end="", flush=True)
print()
