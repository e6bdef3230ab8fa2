"""Constrain the output to a pydantic model, and then to a list of choices."""

from pydantic import BaseModel, Field

from minivllm import LLM, SamplingParams
from minivllm.sampling_params import StructuredOutputsParams


class City(BaseModel):
    name: str = Field(max_length=30)
    country: str = Field(max_length=30)
    is_capital: bool


llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")


def ask(question: str, form: StructuredOutputsParams) -> str:
    params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=form)
    [output] = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
    return output.outputs[0].text


answer = ask("Describe Paris in JSON.", StructuredOutputsParams(json=City))
print(repr(City.model_validate_json(answer)))
print(ask("What colour is grass?", StructuredOutputsParams(choice=["red", "green", "blue"])))
