"""A model divided among ranks that are threads of this process, with gloo between them."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import torch
from torch.distributed import HashStore, ProcessGroupGloo
from torch.utils._python_dispatch import BaseTorchDispatchMode

from minivllm import EngineArgs
from minivllm.config import ModelConfig
from minivllm.kernels.cpu import CpuKernels, native_module
from minivllm.kernels.cpu_graph import NativeGraph
from minivllm.kernels.ranks import Ranks
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.cached import cached_layers
from minivllm.loading.build import build_model
from minivllm.loading.loader import load_weights
from minivllm.worker.kv_cache import KVCacheLayout

BLOCK, LONGEST = 16, 64


def model_config(folder, **options):
    options = {"dtype": "float32", "max_model_len": 512} | options
    return ModelConfig.from_args(EngineArgs(model=str(folder), **options))


def on_meta(config, **ranks):
    kernels = Kernels(torch.device("meta"), getattr(torch, config.dtype))
    kernels.ranks = Ranks(**ranks)
    return kernels


def loopback_group(store, rank, size):
    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=60)
    return ProcessGroupGloo(store, rank, size, options)


class Shards:
    def __init__(self, folder, tp=1, pp=1, ep=False, partition=(), backend="cpu", **options):
        self.config, self._backend = model_config(folder, **options), backend
        self.stages = [self._stage(tp, stage, pp, ep, partition) for stage in range(pp)]
        self.ranks = [rank for stage in self.stages for rank in stage]

    def logits(self, tokens, chunk=LONGEST, recorded=False):
        """[tokens, vocabulary], once all ranks of the last stage are known to agree to the bit."""
        rows = []
        for start in range(0, len(tokens), chunk):
            step, result = tokens[start : start + chunk], None
            for stage in self.stages:
                result, *others = _together(stage, _forward, step, start, result, recorded)
                assert all(torch.equal(result, other) for other in others)
            rows.append(result)
        return torch.cat(rows)

    def _stage(self, tp, stage, pp, ep, partition):
        store = HashStore()

        def build(rank):
            config, dtype = self.config, getattr(torch, self.config.dtype)
            kernels = Kernels(torch.device("cpu"), dtype)
            if self._backend == "cpu":
                kernels = CpuKernels(native_module("auto"), dtype, 1)
            group = loopback_group(store, rank, tp) if tp > 1 else None
            kernels.ranks = Ranks(rank, tp, stage, pp, ep, partition, tp_group=group)
            model = build_model(config, kernels)
            load_weights(model, config)
            model.set_max_length(config.max_model_len)
            layout = KVCacheLayout(cached_layers(model), kernels, BLOCK)
            layout.allocate(len(layout.spec.kv_groups) * LONGEST // BLOCK)
            return SimpleNamespace(model=model, kernels=kernels, spec=layout.spec)

        return _together(range(tp), build)


def _together(ranks, function, *args):
    # Recordings on several threads garble torch's global flag for "a dispatch mode is on", after
    # which no compiled code would be reused. Leaving a mode here restores it.
    with BaseTorchDispatchMode(), ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(lambda rank: function(rank, *args), ranks))


@torch.inference_mode()
def _forward(rank, tokens, start, stream, recorded):
    """The inputs are larger than the step, as a runner's are when it records."""
    count, groups = len(tokens), len(rank.spec.kv_groups)
    size = LONGEST if recorded else count

    def ints(values):
        return torch.from_numpy(np.array(values, np.int32))

    positions = ints([start + i if i < count else 0 for i in range(size)])
    batch = ForwardBatch(
        token_ids=ints(tokens + [0] * (size - count)),
        positions=positions,
        query_start=ints([0, count]),
        seq_lens=ints([start + count]),
        slots=ints([0]),
        block_tables=ints(range(groups * LONGEST // BLOCK)).view(groups, 1, -1),
        slot_mapping=ints(range(groups))[:, None] * LONGEST + positions,
        max_query_len=size,
        stream=stream
        if stream is None
        else torch.nn.functional.pad(stream, (0, 0, 0, size - count)),
    )
    if recorded:
        rank.graph = NativeGraph(rank.kernels, lambda: rank.model(batch))
    hidden = rank.graph.replay(count)[:count] if recorded else rank.model(batch)
    return rank.model.compute_logits(hidden) if rank.kernels.ranks.is_last_stage else hidden.clone()
