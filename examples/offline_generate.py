"""Complete a batch of prompts."""

from minivllm import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The capital of France is", "Water boils at", "The largest planet is"]

for output in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, stop="\n")):
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
