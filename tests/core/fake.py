"""A worker whose "KV" is the tokens themselves, so that a wrong or stale block is caught."""

import itertools
import zlib
from dataclasses import replace
from types import SimpleNamespace

from minivllm.config import (
    CacheConfig,
    KVTransferConfig,
    LoRAConfig,
    ParallelConfig,
    SchedulerConfig,
)
from minivllm.core.engine_core import EngineCore
from minivllm.protocol.cache import RECURRENT, CacheGroup, KVCacheSpec
from minivllm.protocol.core import EngineCoreRequest, EngineInfo, TokenLogprobs
from minivllm.protocol.media import overlapping
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.protocol.step import ModelRunnerOutput
from tests.core.fake_store import FakeStores

EOS, POISON = 0, 99  # a prompt that starts with POISON fails at its first sample
END_OF_MESSAGE = 7


def next_token(tokens, choice=0):
    return zlib.crc32(bytes([choice, *tokens])) % 12


def expected_output(request):
    tokens, output = list(request.prompt_token_ids), []
    while len(output) < request.params.max_tokens and not set(output) & set(request.eos_token_ids):
        output.append(next_token(tokens + output, request.choice_index))
    return output


def spec_of(block_size, windows, is_recurrent=False):
    groups = [*map(CacheGroup.attending, windows), *[RECURRENT] * is_recurrent]
    return KVCacheSpec(block_size, 1, tuple(groups))


class FakeExecutor:
    death_fd = None
    is_pipeline = False

    def __init__(self, info, spec):
        self.info, self.kv_cache_spec = info, spec
        self.held, self.tables, self.blocks = {}, {}, {}
        self.states = {}  # by slot, all that the state has seen: the KV of its last token
        self.num_logged = {}
        self.steps = []
        self.adapter_of, self.in_adapter_slot = {}, {}
        self.encodings = set()
        self.lookahead = 0
        self.unsettled = []  # for each step in flight, the requests that it draws for
        self.depths = []  # the steps in flight, each time that the core waited
        self.stores = FakeStores([])

    def propose_drafts(self, step):
        """A third of their tokens are wrong."""
        assert not self.unsettled or self.info.overlaps_drafts
        drafts = {}
        spare = self.info.max_num_batched_tokens - len(step.slots)
        for slot, room in step.max_draft_tokens.items():
            held, draft = self.held[slot], []
            room = min(room, spare - sum(map(len, drafts.values())))
            while len(draft) < room:
                right = next_token(held.token_ids + draft, held.request.choice_index)
                draft.append(right + (right % 3 == 1))
            drafts |= {slot: draft} if draft else {}
        return drafts

    def execute_model(self, step):
        assert sum(step.num_new_tokens) <= self.info.max_num_batched_tokens
        assert len(set(step.slots)) == len(step.slots)
        self.steps.append(step)
        self.stores.before_forward(step.kv_transfers, self.blocks)
        for slot in step.released:
            del self.held[slot], self.tables[slot]
        for admitted in step.admitted:
            assert admitted.slot not in self.held
            self.held[admitted.slot], self.tables[admitted.slot] = admitted, {}
        for slot, group, index, block in step.new_blocks:
            self.tables[slot][group, index] = block
        for slot, adapter_slot, adapter in step.adapters:
            self.adapter_of[slot], self.in_adapter_slot[adapter_slot] = adapter_slot, adapter
        for slot in step.slots:
            if adapter := self.held[slot].request.adapter:
                assert self.in_adapter_slot[self.adapter_of[slot]] == adapter
        for slot, draft in step.drafts.items():
            self.held[slot].token_ids += draft
        for admitted in step.admitted:
            self.states[admitted.slot], self.num_logged[admitted.slot] = None, 0
        for slot, blocks in step.state_restores:
            state = self.blocks[blocks[0]]["state"]
            assert [self.blocks[b] for b in blocks] == self._snapshot(state)
            self.states[slot] = state
        self.blocks |= {to: dict(self.blocks[source]) for source, to in step.block_copies}

        # As on a GPU, only the worker knows how many drafts the step in flight has accepted.
        assert self.unsettled or not step.drafts_in_flight
        self.starts = [
            start + (self.accepted[slot] if slot in step.drafts_in_flight else 0)
            for slot, start in zip(step.slots, step.num_computed_tokens, strict=True)
        ]
        assert all(self.accepted[slot] <= most for slot, most in step.drafts_in_flight.items())
        spans = list(zip(step.slots, self.starts, step.num_new_tokens, strict=True))
        if self.is_pipeline:  # its first stage knows no token but from the scheduler
            drawing = {id(held) for step_draws in self.unsettled for held in step_draws}
            for (slot, start, count), token_id in zip(spans, step.last_token_ids, strict=True):
                assert id(self.held[slot]) not in drawing
                assert token_id == self.held[slot].token_ids[start + count - 1]
        self.encodings |= {self.held[slot].request.media[i].digest for slot, i in step.to_encode}
        for slot, start, count in spans:
            items = overlapping(self.held[slot].request.media, start, start + count)
            assert {item.digest for item in items} <= self.encodings
            assert all(item.end <= start + count for item in items if item.is_bidirectional)
        if step.kept_encodings is not None:
            assert self.encodings >= set(step.kept_encodings)
            self.encodings = set(step.kept_encodings)
        for group, window in enumerate(each.tokens for each in self.kv_cache_spec.kv_groups):
            for slot, start, count in spans:
                for position in range(start, start + count):
                    block, offset = self._place(slot, group, position)
                    self.blocks.setdefault(block, {})[offset] = self._kv(slot, group, position)
            for slot, start, count in spans:
                for position in range(max(0, start - (window or start + 1) + 1), start + count):
                    block, offset = self._place(slot, group, position)
                    assert self.blocks[block][offset] == self._kv(slot, group, position)
        if self.info.snapshot_blocks:
            self._run_recurrent_layers(step, spans)

    def _run_recurrent_layers(self, step, spans):
        for slot, start, count in spans:
            state = self.states[slot]
            seen = len(state[-1]) if state else 0
            assert state == (self._kv(slot, "state", seen - 1) if seen else None)
            # Only the accepted drafts of the request's last step can be replayed.
            assert 0 <= start - seen <= self.num_logged[slot]
            self.num_logged[slot] = num_drafts = len(step.drafts.get(slot, ()))
            self.states[slot] = self._kv(slot, "state", start + count - num_drafts - 1)
        for slot, blocks in step.state_saves:
            assert slot in step.slots
            self.blocks |= dict(zip(blocks, self._snapshot(self.states[slot]), strict=True))

    def _snapshot(self, state):
        return [{"state": state, "part": i} for i in range(self.info.snapshot_blocks)]

    def sample_tokens(self, masks=None):
        step, output = self.steps[-1], ModelRunnerOutput(lookahead=self.lookahead)
        output.kv_reports = self.stores.after_forward(step.kv_transfers, self.blocks)
        self.accepted = {}
        columns = (step.slots, self.starts, step.num_new_tokens, step.samples)
        for slot, start, count, samples in zip(*columns, strict=True):
            held = self.held[slot]
            request, tokens = held.request, held.token_ids
            if held.prompt_logprobs_from is not None:
                end = min(start + count + 1, len(request.prompt_token_ids))
                positions = range(max(start + 1, held.prompt_logprobs_from), end)
                output.prompt_logprobs[slot] = [
                    TokenLogprobs([tokens[p]], [0], p) for p in positions
                ]
            assert samples == (start + count == len(tokens))
            if samples:
                draft = step.drafts.get(slot, [])
                known = len(tokens) - len(draft)
                del tokens[known:]
                while tokens[known:] == draft[: len(tokens) - known]:
                    tokens.append(next_token(tokens, request.choice_index))
                self.accepted[slot] = len(tokens) - known - 1
                assert len(tokens) <= len(request.prompt_token_ids) + request.params.max_tokens
                if tokens[0] == POISON:
                    output.errors[slot] = "poisoned"
                else:
                    output.token_ids[slot] = tokens[known:]
        self.unsettled.append([self.held[s] for s in itertools.compress(step.slots, step.samples)])

        def wait():
            self.depths.append(len(self.unsettled) + (self.steps[-1] is not self._sampled))
            self.unsettled.pop(0)
            return output

        self._sampled = step
        return wait

    def _place(self, slot, group, position):
        index, offset = divmod(position, self.kv_cache_spec.block_size)
        block = self.tables[slot][group, index]
        assert 0 <= block < self.info.num_blocks
        return block, offset

    def _kv(self, slot, group, position):
        held = self.held[slot]
        assert position < len(held.token_ids)
        request = held.request
        media = [(item.digest, item.start) for item in request.media if item.start <= position]
        return group, request.cache_salt, request.adapter, media, held.token_ids[: position + 1]


class Harness:
    """An EngineCore on the fake worker, and everything that it has said of each request."""

    def __init__(
        self,
        num_blocks=64,
        block_size=4,
        windows=(None,),
        seqs=8,
        budget=64,
        depth=1,
        caching=True,
        chunked=True,
        threshold=0,
        policy="fcfs",
        max_loras=0,
        store_delays=(),
        folder=True,
        stages=1,
        snapshot_blocks=0,
        shared=False,
        timed=False,
        overlaps_drafts=False,
    ):
        """With `store_delays` it offloads, to a worker for each, which answers that late."""
        extra = {"cpu_bytes_to_use": 1, "shared_storage_path": "folder" if folder else None}
        info = EngineInfo("cpu", "fake", "fake", 1000, seqs, budget, num_blocks, 0, 0, depth)
        info = replace(info, snapshot_blocks=snapshot_blocks, overlaps_drafts=overlaps_drafts)
        config = SimpleNamespace(
            model_config=SimpleNamespace(eos_token_ids=[END_OF_MESSAGE]),
            cache_config=CacheConfig(block_size, caching, None, None, None, num_blocks),
            scheduler_config=SchedulerConfig(
                seqs, budget, chunked, threshold, policy, None, True, 1, shared, timed
            ),
            lora_config=LoRAConfig(max_loras, 16, max_loras) if max_loras else None,
            kv_transfer_config=KVTransferConfig(None, "kv_both", extra) if store_delays else None,
            parallel_config=ParallelConfig(len(store_delays), stages),
        )
        config.settled = lambda _: config
        self.worker = FakeExecutor(info, spec_of(block_size, windows, snapshot_blocks > 0))
        self.worker.stores = FakeStores(store_delays * stages)
        self.worker.is_pipeline = stages > 1
        self.core = EngineCore(config, self.worker)
        self.pool = self.core.scheduler.kv_cache.block_pool
        self.requests, self.finish_order, self.num_preemptions = {}, [], 0

    def add(self, prompt, max_tokens=4, prompt_logprobs=None, **fields):
        params = SamplingParams(max_tokens=max_tokens, seed=0, prompt_logprobs=prompt_logprobs)
        spec = EngineCoreRequest(str(len(self.requests)), list(prompt), params, 100, **fields)
        self.requests[spec.request_id] = request = SimpleNamespace(
            id=spec.request_id, spec=spec, tokens=list(spec.output_token_ids), end=None, first=None
        )
        self.core.add_request(spec)
        return request

    def abort(self, request):
        self.core.abort_requests([request.id])
        request.end = request.end or "abort"

    def step(self):
        result = self.core.step()
        self.num_preemptions += result.stats.num_preemptions
        for output in result.outputs:
            request = self.requests[output.request_id]
            assert request.end is None
            request.tokens += output.token_ids
            request.end = output.finish_reason
            assert not (request.first and output.first)
            request.first = request.first or output.first
            self.finish_order += [request] if request.end else []
        return result

    def run(self):
        for _ in range(5000):
            if not self.core.has_work():
                return
            self.step()
        raise AssertionError("the requests do not end")

    def computed_tokens(self):
        return sum(sum(step.num_new_tokens) for step in self.worker.steps)
