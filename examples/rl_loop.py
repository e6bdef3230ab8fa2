"""A policy learns to give short answers: rollouts from minivllm, gradients from transformers."""

import torch
from transformers import AutoModelForCausalLM

from minivllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(MODEL, dtype="float32", max_model_len=128)
policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5)
question = [{"role": "user", "content": "What is the capital of France?"}]

for step in range(4):
    [rollout] = llm.chat(question, SamplingParams(n=8, max_tokens=24), use_tqdm=False)
    lengths = torch.tensor([float(len(choice.token_ids)) for choice in rollout.outputs])
    print(f"Step {step}: {lengths.mean():.1f} tokens an answer")

    llm.sleep(level=2)  # free the weights and KV cache for the trainer
    for choice, advantage in zip(rollout.outputs, lengths.mean() - lengths, strict=True):
        ids = torch.tensor([rollout.prompt_token_ids + choice.token_ids])
        labels = ids.clone()
        labels[0, : len(rollout.prompt_token_ids)] = -100
        nll = policy(ids, labels=labels).loss * len(choice.token_ids)
        (advantage * nll).backward()
    optimizer.step()
    optimizer.zero_grad()

    llm.wake_up(["weights"])
    llm.update_weights(policy.state_dict())
    llm.wake_up(["kv_cache"])
