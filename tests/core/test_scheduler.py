import subprocess
import sys

import pytest

from tests.core.fake import Harness, expected_output


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    engine = Harness(budget=8)
    stream = engine.add([1], max_tokens=10)
    engine.step()
    engine.add(range(20, 40), max_tokens=1)

    for _ in range(3):
        engine.step()

    assert [step.num_new_tokens for step in engine.worker.steps[1:]] == [[1, 7], [1, 7], [1, 6]]
    assert len(stream.tokens) == 4


def test_the_worked_example_of_the_paged_attention_page():
    engine = Harness(num_blocks=5, block_size=4, budget=8)
    engine.add([1, 2, 3, 4, 10, 11], max_tokens=3)
    engine.add([1, 2, 3, 4, 20, 21, 22, 23, 24], max_tokens=3)
    evicted = []
    engine.pool.on_evict = lambda block, key: evicted.append((len(engine.worker.steps) + 1, block))
    engine.step()
    engine.step()
    engine.add(range(30, 37), max_tokens=3)
    engine.run()

    steps = engine.worker.steps
    assert [step.num_new_tokens for step in steps] == [[6, 2], [1, 3], [1, 1], [1, 7], [1], [1]]
    blocks = [[block for *_, block in step.new_blocks] for step in steps]
    assert blocks == [[0, 1, 0, 2], [3], [], [4, 1], [], [3]]
    assert evicted == [(4, 1)]
    assert engine.pool.describe()["counts"]["c"] == 4


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    engine = Harness(budget=10, chunked=False)
    engine.add(range(1, 7), max_tokens=1)
    engine.add(range(11, 17), max_tokens=1)
    engine.run()
    assert [step.num_new_tokens for step in engine.worker.steps] == [[6], [6]]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", "012"), ("priority", "120")])
def test_order_of_service(policy, order):
    engine = Harness(seqs=1, policy=policy)
    for priority in (5, -1, -1):
        engine.add([1, 2], priority=priority)
    engine.run()
    assert "".join(request.id for request in engine.finish_order) == order


@pytest.mark.parametrize(("policy", "winner"), [("fcfs", "0"), ("priority", "1")])
def test_the_last_in_rank_is_preempted_and_resumes_with_the_same_output(policy, winner):
    engine = Harness(num_blocks=4, policy=policy)
    older = engine.add([1, 2, 3, 4], max_tokens=8, priority=1)  # each grows to three blocks
    engine.step()
    newer = engine.add([21, 22, 23, 24], max_tokens=8, priority=0)
    engine.run()

    assert engine.num_preemptions == 1
    assert engine.finish_order[0].id == winner
    assert [older.tokens, newer.tokens] == [expected_output(r.spec) for r in (older, newer)]
    assert engine.pool.num_free_blocks == 4


def test_a_request_resumes_from_its_output_so_far():
    engine = Harness()
    whole = engine.add([1, 2, 3], max_tokens=9)
    engine.run()
    resumed = engine.add([1, 2, 3], max_tokens=9, output_token_ids=whole.tokens[:5])
    engine.run()
    assert resumed.tokens == whole.tokens


def cached_tokens(engine, prompt, **fields):
    request = engine.add(prompt, max_tokens=1, **fields)
    engine.run()
    return request.first.num_cached_tokens


def test_a_prefix_hit_is_whole_blocks_and_never_the_last_token():
    engine = Harness()
    assert cached_tokens(engine, range(8)) == 0
    assert cached_tokens(engine, range(8)) == 4
    assert cached_tokens(engine, range(11)) == 8
    assert cached_tokens(engine, [9, 9, 9, 9, 4, 5, 6, 7, 8]) == 0  # same block, other parent
    assert cached_tokens(engine, range(11), cache_salt="tenant") == 0
    assert cached_tokens(engine, range(11), prompt_logprobs=0) == 0
    assert engine.core.reset_prefix_cache()
    assert cached_tokens(engine, range(11)) == 0


def test_eviction_takes_the_least_recently_used_prefix_and_its_end_first():
    engine = Harness(num_blocks=5)
    a, b = [1] * 9, [2] * 9
    for prompt in (a, b, a, [3] * 5):
        cached_tokens(engine, prompt)
    assert cached_tokens(engine, a) == 8
    assert cached_tokens(engine, b) == 4


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    engine = Harness()
    for last in range(4):
        engine.add([7] * 12 + [last], max_tokens=1)
    engine.run()
    assert engine.computed_tokens() == 12 + 4


@pytest.mark.parametrize("depth", [1, 2])
def test_choices_share_the_prompt_and_copy_its_last_block(depth):
    engine = Harness(caching=False, depth=depth)
    parent = engine.add(range(11), max_tokens=3)
    for choice in (1, 2):
        engine.add(range(11), max_tokens=3, choice_index=choice, parent_id=parent.id)
    engine.step()
    engine.step()

    assert len(engine.worker.steps[1].block_copies) == 2
    assert engine.pool.num_blocks - engine.pool.num_free_blocks == 2 + 3
    engine.run()
    assert engine.computed_tokens() == 10 + 3 * 3


def test_a_sliding_window_gives_its_old_blocks_back():
    engine = Harness(num_blocks=5, windows=(6,), budget=4)
    request = engine.add(range(40), max_tokens=40)
    engine.run()
    assert request.tokens == expected_output(request.spec)
    assert engine.num_preemptions == 0


def test_an_abort_as_the_request_finishes_frees_it_once_and_spares_the_slots_next_holder():
    engine = Harness(seqs=1, depth=2)
    first = engine.add([1, 2], max_tokens=1)
    engine.step()  # its only token is in flight
    engine.abort(first)
    engine.abort(first)
    second = engine.add([3, 4])
    engine.run()
    assert (first.tokens, second.tokens) == ([], expected_output(second.spec))
    assert engine.pool.usage == 0


def test_the_core_imports_no_torch():
    code = "import sys, minivllm.core.engine_core; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_endless_urgent_requests_cannot_starve_another():
    core = Harness(seqs=1, policy="priority")
    patient, gone = core.add([1, 2], max_tokens=20, priority=9), core.add([3], priority=10)
    core.abort(gone)

    for _ in range(200):
        core.add([5, 6], max_tokens=1)
        core.step()

    assert patient.tokens == expected_output(patient.spec)
    assert core.finish_order.index(patient) == 32
    assert all(request.spec is not gone.spec for request in core.core.scheduler.waiting)
