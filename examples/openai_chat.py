"""Chat with a running server through the official client (`pip install openai`).

minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/openai_chat.py
"""

import os

from openai import OpenAI

# Use OPENAI_API_KEY only with OPENAI_BASE_URL, so a real OpenAI key is not sent to localhost.
KEY_VARIABLE = "OPENAI_API_KEY" if "OPENAI_BASE_URL" in os.environ else "MINIVLLM_API_KEY"

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get(KEY_VARIABLE, "none"),
)
model = client.models.list().data[0].id

messages = [{"role": "user", "content": "What is the capital of France?"}]
reply = client.chat.completions.create(model=model, messages=messages, max_tokens=40, temperature=0)
print(reply.choices[0].message.content)

# A second turn, streamed. Fields that OpenAI lacks go in extra_body.
messages.append({"role": "assistant", "content": reply.choices[0].message.content})
messages.append({"role": "user", "content": "Name one thing to see there."})
for chunk in client.chat.completions.create(
    model=model,
    messages=messages,
    max_tokens=40,
    stream=True,
    stream_options={"include_usage": True},
    extra_body={"top_k": 20},
):
    if chunk.choices:
        print(chunk.choices[0].delta.content, end="", flush=True)
    else:
        print(f"\n({chunk.usage.completion_tokens} tokens)")
