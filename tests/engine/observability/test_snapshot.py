"""What the dashboard is told of the KV blocks and the replicas."""

import asyncio

from minivllm import SamplingParams
from minivllm.core.block_pool import MAP_CELLS, BlockPool
from minivllm.engine.supervision.supervisor import CorePhase
from tests.engine.supervision.test_recovery import run, until


def test_map_tells_the_four_states_apart():
    pool = BlockPool(5)
    used, shared, cached, freed = (pool.get_new_block() for _ in range(4))
    for block in (used, shared, cached):
        pool.cache_block(block, bytes([block]))
    pool.touch(shared)
    pool.free_block(cached)
    pool.free_block(freed)

    counts = {"u": 1, "s": 1, "c": 1, "f": 2}
    assert pool.describe() == {"counts": counts, "cells": "uscff", "blocks_per_cell": 1}


def test_map_of_a_large_pool_samples_all_that_was_used():
    pool = BlockPool(100 * MAP_CELLS)
    for _ in range(2 * MAP_CELLS + 1):
        pool.get_new_block()

    shown = pool.describe()

    assert (shown["blocks_per_cell"], len(shown["cells"])) == (3, MAP_CELLS)
    assert shown["cells"].count("u") == 2 * MAP_CELLS // 3 + 1


async def with_maps(engine):
    while True:
        replicas = (await engine.dashboard_snapshot())["replicas"]
        if all(replica["blocks"] for replica in replicas):
            return replicas


def test_each_replica_gives_its_own_map_also_after_a_restart(start_rigged):
    engine = start_rigged(data_parallel_size=2, block_size=4)

    async def main():
        prompt, params = {"prompt_token_ids": list(range(9))}, SamplingParams(max_tokens=1)
        async for _ in engine.generate(prompt, params, "a", data_parallel_rank=1):
            pass
        assert [each["blocks"]["counts"]["c"] for each in await with_maps(engine)] == [0, 2]

        second = engine._core.supervisors[1]
        second.ask_for_blocks()
        second.client.kill()
        await until(lambda: second.phase is not CorePhase.SERVING)
        replicas = await with_maps(engine)
        assert [(r["state"], r["blocks"]["counts"]["c"]) for r in replicas] == [("serving", 0)] * 2

    run(main())


def test_looking_at_an_idle_engine_logs_nothing(start_rigged, monkeypatch, log):
    log.set_level("INFO", "minivllm")
    monkeypatch.setattr("minivllm.engine.observability.status_line.STATUS_INTERVAL", 0.01)
    engine = start_rigged()

    async def main():
        await with_maps(engine)
        await asyncio.sleep(0.1)

    run(main())
    assert "tokens/s" not in log.text
