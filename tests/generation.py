"""Running token ids through an LLM, and through transformers."""

import random

import torch

from minivllm import LLM, SamplingParams

# For a quantized checkpoint: these kernels round neither its weights nor its activations.
EXACT = {"attention_backend": "reference"}


def load(model, **options):
    return LLM(model, **{"skip_tokenizer_init": True, "device": "cpu"} | options)


def random_prompt(length, seed=0, vocab_size=256):
    rng = random.Random(seed)
    return [rng.randrange(3, vocab_size) for _ in range(length)]


def generate(llm, prompts, params):
    return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)


def our_logprobs(llm, prompt, max_tokens=8):
    """The tokens, prompt and greedy output together, and the logprob of all but the first."""
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    (result,) = generate(llm, [prompt], params)
    tokens = prompt + list(result.outputs[0].token_ids)
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return tokens, torch.tensor([e[t].logprob for e, t in zip(entries, tokens[1:], strict=True)])


def their_logits(model, tokens, dtype=torch.float32, **options):
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **options)
        return reference(torch.tensor([tokens])).logits[0].float()


def their_logprobs(model, tokens, dtype=torch.float32, **options):
    logprobs = their_logits(model, tokens, dtype, **options)[:-1].log_softmax(-1)
    return logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def bits(result):
    """All that must not depend on scheduling."""

    def plain(entries):
        return [e and [(t, x.logprob, x.rank) for t, x in e.items()] for e in entries or []]

    choices = [(list(c.token_ids), plain(c.logprobs), c.finish_reason) for c in result.outputs]
    return choices, plain(result.prompt_logprobs)
