"""Continue several prompts at once, then score given texts, on a running server.

minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/openai_completions.py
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

prompts = ["The capital of France is", "Water boils at"]
reply = client.completions.create(model=model, prompt=prompts, max_tokens=8, temperature=0)
for choice in reply.choices:
    print(repr(prompts[choice.index] + choice.text))

# With echo and no new tokens, the logprobs are those of the prompt. Its first token has none.
texts = ["The sky is blue.", "The sky is spoon."]
reply = client.completions.create(model=model, prompt=texts, max_tokens=0, echo=True, logprobs=0)
for choice in reply.choices:
    print(f"{sum(choice.logprobs.token_logprobs[1:]):7.2f}  {choice.text}")
