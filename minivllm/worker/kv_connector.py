"""WorkerKVConnector: keeps a runner's KV blocks in host memory and in a folder, and loads them.

It stands between the executor and the runner. The step's thread only copies blocks out of the
cache and into it, in the device's order. Other threads wait for the device and for the disk.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from minivllm.protocol.kv_transfer import Blocks, KVLookup, KVReport, KVTransfers
from minivllm.protocol.step import ModelRunnerOutput, PendingOutput, SchedulerOutput, TokenMasks
from minivllm.worker.capacity import format_bytes
from minivllm.worker.kv_folder import Block, KVFolder
from minivllm.worker.kv_identity import settings_digest
from minivllm.worker.model_runner import ModelRunner
from minivllm.worker.weight_store import WeightStore

logger = logging.getLogger(__name__)

LOAD_BYTES = 128 << 20  # the most that is read ahead, and so the most that one step copies in
BACKLOG_BYTES = 1 << 30  # while more than this waits for the disk, further blocks are not written
TOUCH_SECONDS = 5.0  # a file's time is renewed at most this often
PATIENCE_SECONDS = 10.0  # a disk that takes longer over one answer has missed
IDLE_SECONDS = 0.002  # a step with nothing to compute waits this long for the disk


class WorkerKVConnector:
    """A block's name is the identity of the weights and settings, followed by its key."""

    def __init__(self, runner: ModelRunner, weights: WeightStore, rank: int) -> None:
        options = runner.config.kv_transfer_config
        assert options is not None
        extra, parallel = options.kv_connector_extra_config, runner.config.parallel_config
        self._runner, self._weights = runner, weights
        self._block_shape = self._cache()[:, 0].shape
        self._block_bytes = size = self._block_shape.numel()
        num_workers = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        host_bytes, root = extra["cpu_bytes_to_use"], extra["shared_storage_path"]
        self._host_blocks = host_bytes // num_workers // size
        self._host: OrderedDict[bytes, Future[Block]] = OrderedDict()  # the next to go is first
        self._unwritten: dict[bytes, Future[Block]] = {}
        self._copier, self._writer, self._finder, self._readers = (
            ThreadPoolExecutor(count, "kv") for count in (1, 1, 1, 4)
        )
        self._source = self._target = None
        self._settings = self._identity = b""
        if root:
            is_writer = options.kv_role != "kv_consumer"
            folder = KVFolder(root, extra["max_disk_bytes"], size, is_writer=is_writer)
            self._source = folder if options.kv_role != "kv_producer" else None
            self._target = folder if is_writer else None
            self._settings = settings_digest(runner, rank)
            if is_writer:
                self._writer.submit(folder.make_room)
        self._lookups: deque[tuple[int, Future[Any], float]] = deque()  # with their deadlines
        self._unread: deque[tuple[int, bytes, Future[Block] | None]] = deque()
        self._reads: deque[tuple[tuple[int, bytes], Future[Any], float]] = deque()
        self._hung: Future[Any] | None = None
        places = [f"{format_bytes(host_bytes)} of host memory"] * bool(host_bytes)
        places += [f"{format_bytes(extra['max_disk_bytes'])} in {root}"] * bool(root)
        logger.info("KV offload: %s", " and ".join(places))

    def execute_model(self, step: SchedulerOutput) -> None:
        self._step = step
        if step.kv_transfers:
            self._before_forward(step.kv_transfers)
        if step.slots:
            self._runner.execute_model(step)

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        step = self._step
        wait = self._runner.sample_tokens(masks) if step.slots else ModelRunnerOutput
        if not step.kv_transfers:
            return wait
        self._save(step.kv_transfers.used, are_evicted=False)
        if not step.slots:
            futures.wait([task[1] for task in (*self._lookups, *self._reads)], IDLE_SECONDS)
        report = self._finish()

        def wait_and_report() -> ModelRunnerOutput:
            output = wait()
            output.kv_reports.append(report)
            return output

        return wait_and_report

    def flush(self) -> None:
        self._writer.submit(int).result()

    def clear(self) -> None:
        """Forget what these weights and settings have stored."""
        self._identify()
        self._host.clear()
        if self._target:
            self._writer.submit(self._target.clear, self._identity).result()

    def distrust_weights(self) -> None:
        """They may be changed unseen, so blocks from before and after must not meet."""
        self._settings = uuid.uuid4().bytes

    def shutdown(self) -> None:
        for threads in (self._finder, self._readers):
            threads.shutdown(wait=False, cancel_futures=True)
        for threads in (self._copier, self._writer):
            threads.shutdown()

    def _before_forward(self, transfers: KVTransfers) -> None:
        if transfers.cancels:
            for queue in (self._lookups, self._unread, self._reads):
                queue.clear()
        self._identify()
        for key in transfers.dropped:
            self._host.pop(self._identity + key, None)
            if self._target:
                removed = self._writer.submit(self._target.remove, self._identity + key)
                self._finder.submit(removed.result)  # no later lookup may find it
        for block, key in transfers.loads:  # before the evictions, which could push them out
            name = self._identity + key
            self._unread.append((block, key, self._host.get(name) or self._unwritten.get(name)))
            if name in self._host:  # the device will have it, and give it back when it is evicted
                self._host.move_to_end(name, last=False)
        self._save(transfers.evicted, are_evicted=True)
        for lookup in transfers.lookups:
            found = self._finder.submit(self._find, lookup, self._identity)
            self._lookups.append((lookup.lookup_id, found, time.monotonic() + PATIENCE_SECONDS))
        self._read_ahead()

    def _identify(self) -> None:
        facts = self._settings + self._weights.state.identity.encode()
        if (identity := hashlib.sha256(facts).digest()[:16]) != self._identity:
            self._identity = identity
            self._host.clear()

    def _save(self, blocks: Blocks, *, are_evicted: bool) -> None:
        folder, cache, now = self._target, self._cache(), time.time()
        has_room = len(self._unwritten) * self._block_bytes < BACKLOG_BYTES
        for block, key in blocks:
            name = self._identity + key
            to_host, to_disk = are_evicted and self._host_blocks > 0, False
            if folder and name not in self._unwritten:
                if (last_used := folder.last_used.get(name)) is None:
                    to_disk = has_room
                    if not has_room:
                        folder.warn(f"{folder.path} is too slow, so some KV blocks are left out.")
                elif has_room and abs(now - last_used) >= TOUCH_SECONDS:
                    folder.last_used[name] = now
                    self._writer.submit(folder.touch, name)
            if not to_host and not to_disk:
                continue
            data = self._host.get(name) or self._unwritten.get(name)
            data = data or self._copier.submit(self._runner.transfer.read(cache[:, block]))
            if to_host:
                self._host[name] = data
                self._host.move_to_end(name)
                if len(self._host) > self._host_blocks:
                    self._host.popitem(last=False)
            if to_disk:
                self._unwritten[name] = data
                self._writer.submit(self._write, name, data)

    @torch.inference_mode()
    def _finish(self) -> KVReport:
        report, cache = KVReport(), self._cache()
        while self._lookups and self._is_over(*self._lookups[0][1:]):
            lookup_id, found, _ = self._lookups.popleft()
            report.found[lookup_id] = _result(found) or []
        while self._reads and self._is_over(*self._reads[0][1:]):
            (block, key), read, _ = self._reads.popleft()
            if copy_to := _result(read):
                copy_to(cache[:, block])
            report.loaded[key] = copy_to is not None
        self._read_ahead()
        return report

    def _read_ahead(self) -> None:
        while self._unread and len(self._reads) * self._block_bytes < LOAD_BYTES:
            block, key, data = self._unread.popleft()
            read = self._readers.submit(self._read, self._identity + key, data)
            self._reads.append(((block, key), read, time.monotonic() + PATIENCE_SECONDS))

    def _is_over(self, task: Future[Any], deadline: float) -> bool:
        """While the disk hangs, nobody waits for it."""
        if task.done() or (self._hung and not self._hung.done()):
            return True
        if self._source and time.monotonic() > deadline:
            self._source.warn(f"{self._source.path} does not answer. Recomputing its KV blocks.")
            self._hung = task
        return self._hung is task

    def _cache(self) -> Tensor:
        return self._runner.kv_cache.view(torch.uint8)

    # These run in other threads.

    def _find(self, lookup: KVLookup, identity: bytes) -> list[bytes]:
        def has(key: bytes) -> bool:
            name, folder = identity + key, self._source
            if name in self._host:
                return True
            return folder is not None and (name in self._unwritten or folder.has(name))

        found = [*itertools.takewhile(has, lookup.chain), *filter(has, lookup.others)]
        if self._target:  # somebody may have deleted files that we wrote
            for key in {*lookup.chain, *lookup.others}.difference(found):
                self._target.last_used.pop(identity + key, None)
        return found

    def _read(self, name: bytes, data: Future[Block] | None) -> Callable[[Tensor], None] | None:
        block = data.result() if data else self._source.read(name) if self._source else None
        if block is None:
            return None
        return self._runner.transfer.prepare_write(block.reshape(self._block_shape))

    def _write(self, name: bytes, data: Future[Block]) -> None:
        assert self._target is not None
        try:
            self._target.write(name, data.result())
        finally:
            del self._unwritten[name]


def _result(task: Future[Any]) -> Any:
    if task.done():
        return task.result()
    task.cancel()
    return None
