"""A proposer that knows the answers, and spoils as many of their tokens as it is told to."""

import random

from minivllm.spec_decode.proposer import Proposer
from tests.generation import generate, load


class Scripted(Proposer):
    def initialize(self):
        self.answers, self.share_wrong, self._random = {}, 0.0, random.Random(0)

    def extend(self, drafts):
        for draft in drafts:
            request = draft.request
            answer = self.answers[_key(request.prompt_token_ids, request.choice_index)]
            index = draft.end - len(request.prompt_token_ids)
            token_id = answer[index] if index < len(answer) else 7
            is_wrong = self._random.random() < self.share_wrong
            draft.add((token_id + is_wrong) % request.vocab_size)


def config_for(num_speculative_tokens):
    """It always drafts as much as fits."""
    config = {"method": "custom_class", "model": f"{__name__}.Scripted", "adaptive": False}
    return config | {"num_speculative_tokens": num_speculative_tokens}


def load_scripted(model, num_speculative_tokens=4, **options):
    return load(model, speculative_config=config_for(num_speculative_tokens), **options)


def script(llm, results, share_wrong):
    """`results` are those of a plain run, whose prompts all differ."""
    proposer = proposer_of(llm)
    proposer.share_wrong = share_wrong
    for result in results:
        for choice in result.outputs:
            proposer.answers[_key(result.prompt_token_ids, choice.index)] = list(choice.token_ids)


def proposer_of(llm):
    return llm.collective_rpc(lambda worker: worker.runner.drafter.proposer)[0]


def counts(llm):
    """The draft tokens that were checked so far, and those that were accepted."""
    values = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return tuple(values[f"vllm:spec_decode_num_{name}_tokens"] for name in ("draft", "accepted"))


def counted(llm, prompts, params):
    """The results, and the counts for them alone."""
    before = counts(llm)
    results = generate(llm, prompts, params)
    return results, *(now - then for now, then in zip(counts(llm), before, strict=True))


def _key(prompt, choice_index):
    return tuple(prompt), choice_index
