"""The scheduler's side of KV offload. The state machine covers it in any order of events."""

import pytest

from tests.core.fake import Harness, expected_output

PROMPT = list(range(1, 22))  # five blocks and a token


def stored(**options):
    """An engine whose workers have PROMPT, and whose prefix cache is empty."""
    engine = Harness(**{"store_delays": (0,)} | options)
    engine.add(PROMPT, max_tokens=1)
    engine.run()
    assert engine.core.reset_prefix_cache()
    engine.worker.steps.clear()
    return engine


def step_until_loading(engine):
    while not engine.worker.stores.num_loads:
        engine.step()


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("delays", [(0,), (2, 0, 5)])
def test_a_stored_prefix_is_not_computed_again(depth, delays):
    engine = stored(depth=depth, store_delays=delays)
    request = engine.add(PROMPT, max_tokens=3)
    engine.run()

    assert request.tokens == expected_output(request.spec)
    assert (request.first.num_cached_tokens, engine.computed_tokens()) == (20, 3)


def test_without_a_folder_only_evicted_blocks_are_kept():
    engine = Harness(num_blocks=7, store_delays=(0,), folder=False)
    engine.add(PROMPT, max_tokens=1)
    engine.run()
    assert not engine.worker.stores.ranks[0].kept

    engine.add([50] * 15, max_tokens=1)  # takes the two empty blocks, and the prompt's last two
    engine.run()
    request = engine.add(PROMPT, max_tokens=1)
    stats = [engine.step().stats for _ in range(4)]

    assert request.first.num_cached_tokens == 20
    names = ("prefix_cache_hits", "external_cache_queries", "external_cache_hits")
    assert [sum(getattr(each, name) for each in stats) for name in names] == [12, 9, 8]


def test_a_request_that_waits_for_blocks_holds_up_nobody():
    engine = stored(store_delays=(20,))
    waiter, other = engine.add(PROMPT), engine.add([7, 8], max_tokens=10)
    for _ in range(10):
        engine.step()
    assert (other.end, waiter.tokens) == ("length", [])

    engine.run()
    assert waiter.first.num_cached_tokens == 20


def test_those_who_overtake_it_leave_its_slot():
    engine = stored(store_delays=(3,), seqs=1)
    requests = [engine.add(PROMPT), engine.add([7, 8])]
    engine.run()
    assert engine.finish_order[1:] == requests


def test_requests_with_one_prefix_share_its_load():
    engine = stored(store_delays=(2,))
    requests = [engine.add([*PROMPT, token]) for token in range(4)]
    engine.run()

    assert [request.first.num_cached_tokens for request in requests] == [20] * 4
    assert engine.worker.stores.num_loads == 5


def test_a_window_loads_only_what_it_sees():
    engine = stored(windows=(None, 4))
    request = engine.add(PROMPT)
    engine.run()
    assert (request.first.num_cached_tokens, engine.worker.stores.num_loads) == (20, 5 + 1)


def test_a_block_that_one_rank_fails_to_load_is_computed():
    engine = stored(store_delays=(0, 1))
    kept = engine.worker.stores.ranks[1].kept
    kept[list(kept)[3]] = None
    request = engine.add(PROMPT)
    engine.run()

    assert request.tokens == expected_output(request.spec)
    assert request.first.num_cached_tokens == 12


@pytest.mark.parametrize("resets", [False, True])
def test_an_abort_during_a_load_frees_no_block_that_is_still_written(resets):
    engine = stored(store_delays=(6,), num_blocks=8)
    aborted = engine.add(PROMPT)
    step_until_loading(engine)
    engine.abort(aborted)
    assert not resets or engine.core.reset_prefix_cache()
    other = engine.add([7, 8], max_tokens=28)  # grows into every block
    engine.run()

    assert other.tokens == expected_output(other.spec)
    assert engine.pool.num_free_blocks == 8


def test_a_preempted_request_gets_its_blocks_back():
    computed = []
    for delays in ((), (0,)):
        engine = Harness(num_blocks=8, store_delays=delays, folder=False)
        requests = [engine.add([token] * 12, max_tokens=20) for token in (1, 2)]
        engine.run()
        assert engine.num_preemptions == 1
        assert all(request.tokens == expected_output(request.spec) for request in requests)
        computed.append(engine.computed_tokens())
    assert computed == [2 * 31 + 16, 2 * 31]


def test_blocks_that_may_be_wrong_leave_the_store_too():
    engine = Harness(store_delays=(0,))
    request = engine.add(PROMPT)
    while not request.tokens:
        engine.step()
    assert len(engine.worker.stores.ranks[0].kept) == 5

    scheduler = engine.core.scheduler
    scheduler.kv_cache.forget(scheduler.requests[request.id])
    engine.abort(request)
    engine.run()
    assert not engine.worker.stores.ranks[0].kept
