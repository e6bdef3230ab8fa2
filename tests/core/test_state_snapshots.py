"""Where snapshots of recurrent state are taken. The fake worker checks that each is right."""

import pytest

from tests.core.fake import END_OF_MESSAGE, Harness, expected_output

SYSTEM = [*range(10, 51), END_OF_MESSAGE]  # 42 tokens


def hybrid(**options):
    return Harness(**{"num_blocks": 400, "budget": 256, "snapshot_blocks": 5} | options)


def hit(engine, prompt, max_tokens=2, **fields):
    request = engine.add(prompt, max_tokens, **fields)
    engine.run()
    assert request.tokens == expected_output(request.spec)
    return request.first.num_cached_tokens


def test_the_next_turn_starts_before_the_header_that_the_template_rewrites():
    engine, turn = hybrid(), [*SYSTEM, *[60] * 30]
    assert hit(engine, [*turn, 90, 91]) == 0
    assert hit(engine, [*turn, *[61] * 40]) == 64  # 74 tokens, less 8, in whole blocks


def test_a_new_chat_starts_after_the_system_prompt():
    engine = hybrid()
    assert [hit(engine, [*SYSTEM, *[user] * 30]) for user in (60, 61)] == [0, 40]


def test_where_two_prompts_branch_the_third_starts():
    engine, shared = hybrid(), [20] * 150
    assert [hit(engine, [*shared, *[own] * 30]) for own in (60, 61, 62)] == [0, 0, 148]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("lookahead", [0, 5])
def test_a_reply_leaves_one_snapshot(depth, lookahead):
    engine, prompt = hybrid(depth=depth), [20] * 30
    engine.worker.lookahead = lookahead
    request = engine.add(prompt, 180)
    engine.run()
    assert sum(len(step.state_saves) for step in engine.worker.steps) == 4  # at 20, 64, 128, 192
    assert sum(b"state" in key for key in engine.pool._block_of) == 2 * 5
    assert {len(key) for key in engine.pool._block_of} == {34}  # as the KV folder's files have it
    assert hit(engine, [*prompt, *request.tokens, 9]) == 192


def test_a_long_prompt_has_periodic_snapshots():
    engine = hybrid(num_blocks=400, block_size=32, budget=2000, depth=1)
    plan = engine.core.scheduler.kv_cache._cuts
    request = engine.core.scheduler.requests[engine.add([20] * 5000).id]
    assert plan(request, 0, 0) == [2048, 4096, 4992]


def test_chats_that_arrive_together_compute_the_system_prompt_once():
    engine = hybrid()
    requests = [engine.add([*SYSTEM, *[user] * 10]) for user in range(60, 66)]
    engine.run()
    assert [request.first.num_cached_tokens for request in requests] == [0] + [40] * 5


@pytest.mark.parametrize("caching", [True, False])
def test_choices_share_the_prompt(caching):
    engine = hybrid(caching=caching)
    first = engine.add([20] * 50)
    other = engine.add([20] * 50, choice_index=1, parent_id=first.id)
    engine.run()
    assert (other.first.num_cached_tokens, other.tokens) == (40, expected_output(other.spec))


def test_without_caching_nothing_is_saved():
    engine = hybrid(caching=False)
    hit(engine, [*SYSTEM, *[60] * 30], 70)
    assert not any(step.state_saves for step in engine.worker.steps)
    assert engine.worker.steps[0].num_new_tokens == [72]


def test_lack_of_room_skips_a_snapshot():
    engine = hybrid(num_blocks=14)
    assert [hit(engine, [20] * 50) for _ in range(2)] == [0, 0]
    assert engine.num_preemptions == 0


def test_a_snapshot_that_lost_a_block_is_a_miss():
    engine = hybrid()
    hit(engine, [20] * 50)
    engine.pool.forget([key for key in engine.pool._block_of if b"state" in key][-1])
    assert [hit(engine, [20] * 50) for _ in range(2)] == [0, 40]


def test_a_snapshot_comes_back_from_the_store():
    engine = hybrid(store_delays=(1,))
    hit(engine, [*SYSTEM, *[60] * 30])
    assert engine.core.reset_prefix_cache()
    assert hit(engine, [*SYSTEM, *[61] * 30]) == 40


def test_a_request_that_loads_a_snapshot_is_not_starved_by_a_steady_load():
    engine, prompt = hybrid(num_blocks=40, store_delays=(1,), snapshot_blocks=14), [20] * 50
    hit(engine, prompt)
    assert engine.core.reset_prefix_cache()
    for step in range(60):
        if step == 12:
            request = engine.add(prompt, 2)
        engine.add([30 + step] * 4, 12)
        engine.step()
    assert (request.end, request.first.num_cached_tokens) == ("length", 40)


def test_a_request_that_waits_for_a_snapshot_lets_others_pass():
    engine = hybrid()
    for prompt in [*SYSTEM, *[60] * 20], [*SYSTEM, *[61] * 20], [22] * 5:
        engine.add(prompt)
    engine.step()
    assert engine.worker.steps[0].num_new_tokens == [40, 5]


def test_drafts_go_on_beside_a_prefill():
    engine = hybrid(budget=32)
    engine.worker.lookahead = 3
    stream = engine.add([20] * 4, 40)
    engine.step()
    engine.add([21] * 200)
    engine.run()
    mixed = [step for step in engine.worker.steps if not all(step.samples)]
    assert len(mixed) > 5
    assert all(step.drafts for step in mixed[:5])
    assert stream.tokens == expected_output(stream.spec)


def test_with_drafts_in_flight_a_request_misses_no_step_at_a_snapshot_or_at_its_end():
    engine = Harness(200, depth=2, snapshot_blocks=1, overlaps_drafts=True)
    engine.worker.lookahead = 4
    requests = [engine.add([1 + i] * 5, max_tokens=150, choice_index=i) for i in range(3)]
    engine.run()
    assert all(request.tokens == expected_output(request.spec) for request in requests)
    steps = engine.worker.steps
    assert sum(len(step.state_saves) for step in steps) == 6
    assert sum(bool(step.drafts_in_flight) for step in steps) > len(steps) / 2
    sizes = [len(step.slots) for step in steps]
    assert sizes == sorted(sizes, reverse=True)
