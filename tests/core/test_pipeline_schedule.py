"""On the fake worker: the queue of steps in flight gives every stage one."""

import pytest

from tests.core.fake import Harness, expected_output


def pipeline(stages, **options):
    return Harness(**{"num_blocks": 999, "seqs": 32} | options, stages=stages, depth=stages)


@pytest.mark.parametrize(("stages", "count"), [(2, 2), (2, 9), (3, 4), (4, 4), (4, 13), (8, 30)])
@pytest.mark.parametrize("together", [True, False])
def test_decoding_keeps_every_stage_busy_with_an_even_share(stages, count, together):
    engine = pipeline(stages, budget=512)
    requests = []
    for index in range(count):
        requests.append(engine.add([index + 1] * 3, max_tokens=80))
        for _ in range(0 if together else index % 3):
            engine.step()
    for _ in range(6 * stages):
        engine.step()
    del engine.worker.depths[:]
    before = [len(request.tokens) for request in requests]

    for _ in range(10 * stages):
        engine.step()

    assert engine.worker.depths == [stages] * 10 * stages
    sizes = {len(step.slots) for step in engine.worker.steps[-10 * stages :]}
    assert sizes <= {count // stages, -(-count // stages)}
    assert {len(r.tokens) - n for r, n in zip(requests, before, strict=True)} == {10}
    engine.run()
    assert all(request.tokens == expected_output(request.spec) for request in requests)


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    engine = pipeline(4, budget=8)
    request = engine.add(range(1, 81), max_tokens=2)
    engine.run()
    assert engine.worker.depths == [4] * 7 + [3, 2, 1] + [1]
    assert request.tokens == expected_output(request.spec)


def test_nothing_is_computed_past_the_end_of_a_request():
    engine = pipeline(3)
    requests = [engine.add([i] * 4, max_tokens=50, eos_token_ids=[0, 1]) for i in range(2, 9)]
    engine.run()
    assert {request.end for request in requests} == {"stop"}
    assert engine.computed_tokens() == sum(3 + len(request.tokens) for request in requests)
