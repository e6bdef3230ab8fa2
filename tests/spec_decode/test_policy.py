"""The policy on simulated machines, whose clocks and costs are known."""

import random
from types import SimpleNamespace

import pytest

from minivllm import SamplingParams
from minivllm.config.speculative import SpeculativeConfig
from minivllm.protocol.core import EngineCoreRequest, EngineInfo
from minivllm.spec_decode.policy import AdaptivePolicy
from minivllm.spec_decode.proposer import PENDING, Draft

RIGHT, WRONG = 5, 0


def narrow(rows):
    """A processor: bound by memory up to 4 rows."""
    return 0.1 * (1 + (rows / 4) ** 3) ** (1 / 3)


def wide(rows):
    return 0.1 * (1 + (rows / 100) ** 3) ** (1 / 3)


class Simulation:
    """It is the proposer too. A token is right with the chance that `chance_at(step)` gives."""

    def __init__(self, cost, requests, relative_cost, *, prompt=50, overlap=0.0, on_device=False):
        self.is_on_device = on_device
        self.config = SpeculativeConfig("draft_model")
        self.cost, self.relative_cost, self.overlap = cost, relative_cost, overlap
        self.policy = AdaptivePolicy(
            self, EngineInfo("", "", "", 0, 256, 2048, 0, 0, 0, 1 + bool(overlap))
        )
        self.policy.clock = lambda: self.now
        self.policy.note_rate(prompt * requests, cost(prompt * requests))
        params = SamplingParams(max_tokens=10**6)
        self.request = EngineCoreRequest("", [0] * prompt, params, 10)
        self.contexts = [[0] * (prompt + 1) for _ in range(requests)]
        self.filled = [0] * requests
        self.now, self.rng = 0.0, random.Random(0)

    def backlog(self, draft):
        missing = len(draft.context) - self.filled[draft.slot] - 2
        return max(0, missing) if self.relative_cost else 0

    def extend(self, drafts):
        self.now += self.relative_cost * self.cost(len(drafts) + sum(map(self.backlog, drafts)))
        for draft in drafts:
            self.filled[draft.slot] = draft.end
            for _ in range(1 if self.relative_cost else draft.room):
                if self.is_on_device:
                    draft.token_ids.append(PENDING)
                else:
                    draft.add(self.guess(), 0.7)

    def guess(self):
        return RIGHT if self.rng.random() < self.chance else WRONG

    def run(self, chance, steps):
        """The rate over that of plain steps."""
        self.chance, policy, count = chance, self.policy, len(self.contexts)
        began, tokens = self.now, 0
        for _ in range(steps):
            room, started = policy.lookahead(count), self.now
            drafts = [Draft(i, self.request, c, room) for i, c in enumerate(self.contexts) if room]
            chosen = policy.draft(drafts, count)
            drawn = {slot: [RIGHT] for slot in range(count)}
            for slot, token_ids in chosen.items():
                guesses = [self.guess() if token == PENDING else token for token in token_ids]
                drawn[slot] *= 1 + [*guesses, WRONG].index(WRONG)
            rows, drafting = count + sum(map(len, chosen.values())), self.now - started
            seconds = self.cost(rows) * (1 + self.overlap * bool(room))
            seconds *= self.rng.lognormvariate(0, 0.05)
            self.now += seconds
            layout = SimpleNamespace(slots=self.contexts, num_tokens=rows)
            policy.learn_acceptance(drafts, chosen, drawn)
            policy.learn_costs(drafts, drawn, layout, seconds, drafting)
            policy.note_rate(rows, seconds)
            for slot, token_ids in drawn.items():
                self.contexts[slot] += token_ids
                tokens += len(token_ids)
        return tokens / count * self.cost(count) / (self.now - began)


def best_fixed(cost, requests, relative_cost, chance):
    return max(
        sum(chance**i for i in range(k + 1))
        / (cost(requests * (1 + k)) / cost(requests) + k * relative_cost)
        for k in range(9)
    )


@pytest.mark.slow
@pytest.mark.parametrize("chance", [0, 0.3, 0.7, 0.98])
@pytest.mark.parametrize(
    ("relative_cost", "on_device"),
    [(0, False), (0.08, False), (0.08, True)],
    ids=["free", "model", "model on the device"],
)
@pytest.mark.parametrize(("cost", "requests"), [(narrow, 1), (narrow, 32), (wide, 1), (wide, 8)])
def test_it_is_near_the_best_fixed_length_and_never_much_slower(
    cost, requests, relative_cost, on_device, chance
):
    rate = Simulation(cost, requests, relative_cost, on_device=on_device).run(chance, 400)
    assert rate > 0.9 * best_fixed(cost, requests, relative_cost, chance)
    assert rate > 0.95


def test_the_passes_of_a_device_are_timed_once_they_have_run():
    simulation = Simulation(wide, 1, 0.3, on_device=True)
    simulation.run(0.9, 100)
    simulation.relative_cost = 0.05  # only the clock tells the policy
    simulation.run(0.9, 20)
    simulation.relative_cost = 0.3
    assert simulation.policy._pass_cost() == pytest.approx(0.05, rel=0.2)


def test_neither_a_catch_up_nor_compiling_counts_as_a_pass_of_the_device():
    simulation = Simulation(wide, 1, 0.08, on_device=True)
    extend, delays = simulation.extend, [10.0, 10.0]

    def slow_at_first(drafts):
        if not drafts[0].token_ids:
            simulation.now += delays.pop() if delays else 0
        extend(drafts)

    simulation.extend = slow_at_first
    simulation.run(0.9, 20)
    assert not delays
    assert simulation.run(0.9, 50) > 2


def test_under_load_the_draft_model_never_runs():
    simulation = Simulation(narrow, 32, 0.08)
    simulation.run(0.7, 300)
    assert not any(simulation.filled)


def test_it_drafts_again_when_drafts_become_right():
    simulation = Simulation(narrow, 1, 0.08)
    simulation.run(0, 100)
    simulation.run(0.9, 300)
    assert simulation.run(0.9, 200) > 0.9 * best_fixed(narrow, 1, 0.08, 0.9)


def test_losing_the_overlap_of_steps_counts():
    assert Simulation(wide, 8, 0, overlap=0.2).run(0, 600) > 0.97


def test_a_long_prompt_is_caught_up_on_only_for_a_long_answer():
    simulation = Simulation(narrow, 1, 0.08, prompt=4000)
    simulation.run(0.7, 100)
    assert not any(simulation.filled)
    simulation.run(0.7, 300)
    assert all(simulation.filled)
