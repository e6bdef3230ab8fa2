"""Any order of arrivals, aborts and steps, on a pool so small that requests must give way."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from minivllm.core import state_snapshots
from minivllm.core.kv_connector import KVConnector
from minivllm.protocol.cache import NO_BLOCK
from tests.core.fake import EOS, POISON, Harness, expected_output, spec_of

LONGEST = 26
# Prompts are cut from few stems, so that they often share a prefix.
STEMS = [[1] * 16, [1] * 6 + [2] * 10, list(range(3, 19)), [POISON] * 16]


class Core(RuleBasedStateMachine):
    @initialize(
        block_size=st.sampled_from([1, 2, 4, 5]),
        windows=st.sampled_from([(None,), (None,), (3,), (None, 6), (1, 7, None)]),
        spare_blocks=st.sampled_from([0, 1, 3, 10, 60]),
        seqs=st.integers(1, 6),
        budget=st.sampled_from([1, 3, 8, LONGEST]),
        shape=st.sampled_from([(1, 1), (1, 1), (1, 2), (1, 2), (2, 1), (2, 2), (3, 3), (5, 5)]),
        caching=st.booleans(),
        chunked=st.booleans(),
        threshold=st.sampled_from([0, 0, 2]),
        policy=st.sampled_from(["fcfs", "priority"]),
        max_loras=st.integers(1, 2),
        store_delays=st.sampled_from([(), (), (0,), (1,), (0, 3)]),
        folder=st.booleans(),
        shared=st.booleans(),
        overlaps_drafts=st.sampled_from([False, True, True]),
        lookahead=st.sampled_from([0, 0, 3]),
        snapshot_blocks=st.sampled_from([0, 0, 1, 3]),
    )
    def start(self, spare_blocks, shape, lookahead, **options):
        options["stages"], options["depth"] = shape
        if not options["chunked"]:
            options |= {"budget": LONGEST, "threshold": 0}
        options["caching"] |= bool(options["store_delays"])
        spec = spec_of(options["block_size"], options["windows"])
        self.engine = Harness(spec.blocks_for(LONGEST, options["budget"]) + spare_blocks, **options)
        self.engine.worker.lookahead = 0 if self.engine.worker.is_pipeline else lookahead

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.integers(1, 16),
        n=st.sampled_from([1, 1, 3]),
        max_tokens=st.integers(1, 10),
        priority=st.integers(0, 2),
        cache_salt=st.sampled_from([None, None, "a"]),
        adapter=st.sampled_from([None, None, None, "x", "y", "z"]),
        eos_token_ids=st.sampled_from([[], [EOS]]),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    )
    def add(self, stem, length, n, **fields):
        parent = self.engine.add(stem[:length], **fields)
        for choice in range(1, n):
            self.engine.add(stem[:length], choice_index=choice, parent_id=parent.id, **fields)

    @precondition(lambda self: self.engine.requests)
    @rule(data=st.data())
    def abort(self, data):
        self.engine.abort(
            self.engine.requests[data.draw(st.sampled_from(list(self.engine.requests)))]
        )

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.engine.step()

    @precondition(lambda self: not self.engine.worker.is_pipeline)
    @rule(lookahead=st.sampled_from([0, 1, 5]))
    def speculate(self, lookahead):
        self.engine.worker.lookahead = lookahead

    @rule()
    def reset_prefix_cache(self):
        assert self.engine.core.reset_prefix_cache() == (not self.engine.core.scheduler.running)

    @precondition(lambda self: self.engine.worker.stores.ranks)
    @rule(every=st.integers(1, 4))
    def damage_stored_blocks(self, every):
        self.engine.worker.stores.damage(every)

    @invariant()
    def every_block_is_free_or_held(self):
        manager, pool = self.engine.core.scheduler.kv_cache, self.engine.pool
        held = Counter(b for a in manager._allocations.values() for t in a.tables for b in t)
        for connector in self.engine.core.scheduler.resources:
            if isinstance(connector, KVConnector):
                held.update(block for fetch in connector._fetches.values() for block in fetch.held)
                held.update(block for block, _ in connector._loading.values())
        del held[NO_BLOCK]
        assert pool.ref_counts == [held[block] for block in range(pool.num_blocks)]
        assert pool.num_free_blocks == pool.num_blocks - len(held)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        self.engine.run()
        stats = self.engine.step().stats
        assert (stats.num_running, stats.num_waiting, stats.kv_cache_usage) == (0, 0, 0)
        for request in self.engine.requests.values():
            spec, expected = request.spec, expected_output(request.spec)
            if request.end == "abort":
                assert request.tokens == expected[: len(request.tokens)]
            elif spec.prompt_token_ids[0] == POISON:
                assert (request.end, request.tokens) == ("error", [])
            else:
                assert request.tokens == expected
                assert request.end == ("stop" if expected[-1] in spec.eos_token_ids else "length")
                if spec.params.prompt_logprobs is not None:
                    positions = [entry.rank for entry in request.first.prompt_logprobs]
                    assert positions == list(range(1, len(spec.prompt_token_ids)))


@pytest.fixture(autouse=True)
def _snapshots_as_often_as_these_short_requests_need(monkeypatch):
    sizes = {"HEADER_TOKENS": 2, "REPLY_INTERVAL": 4, "PROMPT_INTERVAL": 6, "MIN_BRANCH_TOKENS": 2}
    for name, size in sizes.items():
        monkeypatch.setattr(state_snapshots, name, size)


TestCore = Core.TestCase
TestCore.settings = settings(
    max_examples=600, stateful_step_count=30, deadline=None, derandomize=True
)
