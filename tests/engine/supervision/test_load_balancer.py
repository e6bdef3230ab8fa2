"""Which replica a request goes to."""

import itertools
import random

import pytest

from minivllm import RequestError, SamplingParams
from minivllm.engine.supervision.load_balancer import LoadBalancer, pinned_rank
from minivllm.protocol.core import EngineCoreRequest
from minivllm.protocol.media import MediaItem

IDS = itertools.count()
BOTH = [0, 1]


def request(tokens, n=1, **fields):
    return EngineCoreRequest(str(next(IDS)), list(tokens), SamplingParams(n=n), 100, **fields)


def serve(router, made, ranks=BOTH, output=()):
    rank = router.assign(made, ranks)
    router.remove(made, output)
    return rank


def keep_busy(router, rank, count):
    for _ in range(count):
        router.assign(made := request([0]), [rank])
        router.note_output(made.request_id)


def test_cached_prefix_outweighs_a_few_open_requests_but_not_many():
    router = LoadBalancer(16, [1000, 1000])
    serve(router, request(range(320)), [1])
    keep_busy(router, 1, 5)
    assert serve(router, request(range(400))) == 1
    keep_busy(router, 1, 40)
    assert serve(router, request(range(400))) == 0


def test_output_counts_as_cached():
    router = LoadBalancer(16, [1000, 1000])
    serve(router, request(range(32)), [0])
    serve(router, request(range(32)), [1], output=range(32, 200))
    keep_busy(router, 1, 2)
    assert serve(router, request(range(220))) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda name: {"cache_salt": name},
        lambda name: {"adapter": name},
        lambda name: {"media": [MediaItem(name.encode(), {}, 1, start=20, length=8)]},
        lambda name: {"media": [MediaItem(name.encode(), {}, 1)]},
    ],
)
def test_same_tokens_are_told_apart_by_what_keys_the_cache(make):
    router = LoadBalancer(16, [1000, 1000])
    for rank, name in enumerate("ab"):
        serve(router, request(range(320), **make(name)), [rank])
    assert [serve(router, request(range(320), **make(name))) for name in "baab"] == [1, 0, 0, 1]


def test_long_system_prompt_does_not_keep_a_replica_idle():
    router = LoadBalancer(16, [10000, 10000])
    ranks = []
    for number in range(12):
        ranks.append(router.assign(made := request([*range(8000), number]), BOTH))
        router.note_output(made.request_id)
    assert 5 <= sum(ranks) <= 7


def test_load_counts_waiting_tokens_and_choices():
    router = LoadBalancer(16, [0, 0])
    long = request(range(4000))
    assert router.assign(long, BOTH) == 0
    assert [router.assign(request([i]), BOTH) for i in range(3)] == [1, 1, 1]
    router.note_output(long.request_id)
    assert router.assign(request([9], n=8), BOTH) == 0
    assert router.assign(request([9]), BOTH) == 1


@pytest.mark.parametrize("lose", ["evict", "forget"])
def test_prefix_that_is_gone_attracts_nothing(lose):
    router = LoadBalancer(16, [20, 20])
    serve(router, request(range(320)), [1])
    keep_busy(router, 1, 1)
    router.forget(1) if lose == "forget" else serve(router, request(range(1, 321)), [1])
    assert serve(router, request(range(320))) == 0


def test_chats_stay_on_their_replica_and_spread_evenly():
    rng, router = random.Random(0), LoadBalancer(16, [10000] * 4)
    chats = [[*range(64), *rng.choices(range(100), k=100)] for _ in range(32)]
    homes, running = {}, {}
    for number in rng.choices(range(32), k=600):
        if made := running.pop(number, None):
            router.remove(made, output := rng.choices(range(100), k=40))
            chats[number] += output + rng.choices(range(100), k=30)
        else:
            running[number] = made = request(chats[number])
            rank = router.assign(made, range(4))
            router.note_output(made.request_id)
            assert homes.setdefault(number, rank) == rank
    assert all(5 <= list(homes.values()).count(rank) <= 11 for rank in range(4))


def test_header():
    assert [pinned_rank(h) for h in ({}, {"x-data-parallel-rank": "0"})] == [None, 0]
    with pytest.raises(RequestError, match="must be an integer, got 'one'"):
        pinned_rank({"x-data-parallel-rank": "one"})
