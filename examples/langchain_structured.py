"""LangChain's with_structured_output, in both of its ways (`pip install langchain-openai`).

minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/langchain_structured.py
"""

import os

from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

# A key goes only to the server that it was set for.
KEY_VARIABLE = "OPENAI_API_KEY" if "OPENAI_BASE_URL" in os.environ else "MINIVLLM_API_KEY"


class Capital(BaseModel):
    """The capital of a country."""

    city: str = Field(max_length=20)


llm = ChatOpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get(KEY_VARIABLE, "none"),
    model="",  # whichever the server has
    temperature=0,
)
for method in ("json_schema", "function_calling"):
    structured = llm.with_structured_output(Capital, method=method)
    print(repr(structured.invoke("What is the capital of France? Answer in JSON.")))
