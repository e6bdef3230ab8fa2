"""A chat of two turns. The second turn reuses the first turn's KV from the prefix cache."""

from minivllm import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(temperature=0, max_tokens=48)
messages = []

for question in ["What is the capital of France?", "Which river flows through it?"]:
    messages.append({"role": "user", "content": question})
    [output] = llm.chat(messages, params, use_tqdm=False)
    answer = output.outputs[0].text
    messages.append({"role": "assistant", "content": answer})
    print(f"> {question}\n{answer}\n({output.num_cached_tokens} prompt tokens were cached)")
