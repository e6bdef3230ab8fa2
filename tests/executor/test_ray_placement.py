import importlib
import sys

import pytest

from minivllm.config.parallel import ParallelConfig
from minivllm.executor.ray.placement import ActorInfo, Bundles, place_workers, plan_bundles
from minivllm.protocol.errors import ConfigError


@pytest.mark.parametrize(
    ("nodes", "tp", "pp", "replicas", "expected"),
    [
        ([8, 8], 8, 2, 1, Bundles(2, 8, 1)),
        ([0, 2, 6], 4, 1, 1, Bundles(1, 4, 1)),  # the head has no card
        ([8, 8], 16, 1, 1, Bundles(2, 8, 1)),
        ([6, 2], 4, 2, 1, Bundles(4, 2, 1)),
        ([3, 1], 4, 1, 1, Bundles(4, 1, 1)),
        ([8, 8], 4, 1, 4, Bundles(1, 4, 1)),
        ([3, 3], 2, 1, 3, Bundles(2, 1, 1)),  # whole groups would leave the third no room
        ([8, 8], 8, 1, 3, None),
        ([0], 1, 1, 1, None),
    ],
)
def test_a_tensor_parallel_group_is_split_only_where_it_must_be(nodes, tp, pp, replicas, expected):
    assert plan_bundles(nodes, ParallelConfig(tp, pp), replicas, 1) == expected


@pytest.mark.parametrize(
    ("tp", "pp", "replicas", "threads", "expected"),
    [
        (2, 1, 1, None, Bundles(1, 2, 8)),
        (1, 2, 1, None, Bundles(2, 1, 16)),
        (2, 1, 4, None, Bundles(1, 2, 4)),
        (2, 1, 1, 16, Bundles(2, 1, 16)),
        (1, 1, 1, 17, None),
    ],
)
def test_workers_get_an_even_share_of_the_cpus(tp, pp, replicas, threads, expected):
    assert plan_bundles([16, 16], ParallelConfig(tp, pp), replicas, threads) == expected


def test_workers_on_a_node_see_each_others_cards_and_use_their_own():
    cards = [("a", "3"), ("a", "1"), ("b", "0"), ("b", "GPU-7f")]
    placements = place_workers([ActorInfo(node, node, 8, 64, gpu) for node, gpu in cards], 1, 1)
    assert [visible for _, visible in placements] == ["3,1", "3,1", "0,GPU-7f", "0,GPU-7f"]
    assert [
        (placement.host, visible.split(",")[placement.gpu]) for placement, visible in placements
    ] == cards
    assert {(placement.local_world_size, placement.num_threads) for placement, _ in placements} == {
        (2, 8)
    }


def test_cpu_workers_leave_cores_and_memory_for_the_other_replicas():
    placements = place_workers(
        [ActorInfo("a", "a", 32, 16, None)] * 2, 8, 4
    )  # two threads to a core
    assert [
        (placement.local_world_size, placement.num_threads, cards)
        for placement, cards in placements
    ] == [(4, 4, "")] * 2
    [(placement, _)] = place_workers(
        [ActorInfo("a", "a", 2, 16, None)], 2, 1
    )  # ray start --num-cpus 2
    assert placement.num_threads == 2


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "minivllm.executor.ray.launcher", raising=False)
    with pytest.raises(ConfigError, match=r"pip install 'minivllm\[ray\]'"):
        importlib.import_module("minivllm.executor.ray.launcher")
