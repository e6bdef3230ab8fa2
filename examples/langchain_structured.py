"""LangChain's with_structured_output, with both of its methods (`pip install langchain-openai`).

minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/langchain_structured.py
"""

import os

from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

# Use OPENAI_API_KEY only with OPENAI_BASE_URL, so a real OpenAI key is not sent to localhost.
KEY_VARIABLE = "OPENAI_API_KEY" if "OPENAI_BASE_URL" in os.environ else "MINIVLLM_API_KEY"


class Capital(BaseModel):
    """The capital of a country."""

    city: str = Field(max_length=20)


llm = ChatOpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get(KEY_VARIABLE, "none"),
    model="",  # an empty name selects the served model
    temperature=0,
)
for method in ("json_schema", "function_calling"):
    structured = llm.with_structured_output(Capital, method=method)
    print(repr(structured.invoke("What is the capital of France? Answer in JSON.")))
