"""N-gram speculative decoding: text copied from the prompt comes several tokens per step."""

from minivllm import LLM, SamplingParams

NOTE = """Dear all, the meeting about the new library has moved to Tuesday at ten. \
Please bring your notes on the budget, and tell Maria if you cannot come."""

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config={"method": "ngram"})
question = f"{NOTE}\n\nRepeat this note, word for word."
params = SamplingParams(temperature=0, max_tokens=48)
[output] = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
print(output.outputs[0].text)

for metric in llm.get_metrics():
    if metric.name.startswith("vllm:spec_decode"):
        print(metric.name, getattr(metric, "values", None) or getattr(metric, "value", 0))
