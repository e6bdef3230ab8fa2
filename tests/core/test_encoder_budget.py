"""Media in the scheduler. The fake worker checks that what it needs was encoded, and is kept."""

import random

import pytest

from minivllm.core import encoder_budget
from minivllm.protocol.media import MediaItem
from tests.core.fake import Harness, expected_output


def item(name, start, length=4, cost=10, is_bidirectional=False):
    return MediaItem(name.encode(), {}, cost, start, length, is_bidirectional)


def encoded(core):
    return [len(step.to_encode) for step in core.worker.steps]


def test_a_step_stops_before_the_item_that_its_budget_lacks():
    core = Harness(budget=25)
    core.add([1] * 20, 1, media=[item(name, 4 * i + 1) for i, name in enumerate("abcd")])
    core.run()
    assert encoded(core) == [2, 2]
    assert [step.num_new_tokens for step in core.worker.steps] == [[9], [11]]


def test_waiting_for_the_encoder_preempts_nobody():
    core = Harness(budget=16)
    requests = [
        core.add([n, 1, 1, 1, 1, 1], 8, media=[item(f"{n}", 1, 2), item(f"{n}.", 3, 2, cost=99)])
        for n in range(1, 4)
    ]
    core.run()
    assert (max(encoded(core)), sum(encoded(core)), core.num_preemptions) == (1, 6, 0)
    assert all(request.tokens == expected_output(request.spec) for request in requests)


def test_without_chunks_a_prompt_is_encoded_whole():
    core = Harness(budget=16, chunked=False)
    for name in "ab":
        core.add([1] * 8, 1, media=[item(name, 0, cost=99), item(name * 2, 4, cost=99)])
    core.run()
    assert encoded(core) == [2, 2]


def test_only_the_same_item_in_the_same_place_shares_blocks():
    core = Harness()
    results = []
    for media in (item("a", 5), item("a", 5), item("b", 5), item("a", 6), item("a", 0, 0)):
        before, request = sum(encoded(core)), core.add([1] * 14, 1, media=[media])
        core.run()
        results.append((request.first.num_cached_tokens, sum(encoded(core)) - before))
    assert results == [(0, 1), (12, 0), (4, 1), (4, 0), (0, 0)]


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_with_a_small_cache_and_few_blocks(seed, monkeypatch):
    monkeypatch.setattr(encoder_budget, "CACHE_TOKENS", 5)
    rng = random.Random(seed)
    core = Harness(12, budget=rng.choice([3, 16]), depth=1 + seed % 2, threshold=seed % 3)
    requests = []
    for _ in range(10):
        starts = sorted(rng.sample([0, 5, 10], rng.randrange(4)))
        media = [item(rng.choice("abcde"), start, 5, rng.choice([1, 50])) for start in starts]
        requests.append(core.add([1] * rng.randrange(15, 18), 8, media=media))
        core.step()
    core.run()
    assert all(request.tokens == expected_output(request.spec) for request in requests)
    assert core.pool.num_free_blocks == 12


def test_a_chunk_stops_before_a_bidirectional_item_that_it_cannot_finish():
    core = Harness(budget=8)
    core.add([1] * 20, 1, media=[item("a", 3, 8, 1, True), item("b", 12, 7, 1, True)])
    core.run()
    assert [step.num_new_tokens for step in core.worker.steps] == [[3], [8], [8], [1]]


def test_room_for_drafts_never_keeps_a_bidirectional_item_out():
    core = Harness(budget=16)
    core.add([1] * 20, 1, media=[item("a", 2, 16, is_bidirectional=True)])
    steps = [core.core.scheduler.schedule(3, None) for _ in range(3)]
    assert [step.num_new_tokens for step in steps] == [[2], [16], [2]]


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_with_bidirectional_items_as_long_as_a_step(seed):
    rng = random.Random(seed)
    options = {"depth": 1 + seed % 2, "policy": rng.choice(["fcfs", "priority"])}
    core = Harness(20, windows=(None, 6), budget=rng.choice([5, 7, 16]), **options)
    requests = []
    for _ in range(10):
        starts = sorted(rng.sample([0, 5, 10], rng.randrange(4)))
        media = [item(rng.choice("ab"), start, 5, rng.choice([1, 50]), True) for start in starts]
        prompt = [1] * rng.randrange(15, 18)
        requests.append(core.add(prompt, 8, media=media, priority=rng.randrange(3)))
        core.step()
    core.run()
    assert all(request.tokens == expected_output(request.spec) for request in requests)
