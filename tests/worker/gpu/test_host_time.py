"""The host's work for a step grows with neither context nor queue. It is counted, not timed."""

import functools
import sys
import tracemalloc

import pytest

from benchmarks import host_time
from benchmarks.free_model import write_free_model
from benchmarks.host_time import STEPS_PER_ROUND, Load, decoding_engine
from minivllm.core.scheduler import Scheduler

LOADS = {"short": Load(8, 32, 0), "long": Load(8, 8192, 0), "queue": Load(8, 32, 10_000)}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    model = write_free_model(tmp_path_factory.mktemp("model"), window=None)
    return {name: decoding_engine(model, load, 200) for name, load in LOADS.items()}


def work(engine):
    """Lines of Python, and the bytes that every step allocates: those show a copy in C."""
    lines, peaks, tracer = 0, [], sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        for _ in range(STEPS_PER_ROUND):
            tracemalloc.clear_traces()
            engine.step()
            peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()
    return lines, min(peaks)


def grows(engines, name):
    (lines, size), (more_lines, more_size) = work(engines["short"]), work(engines[name])
    return more_lines > 1.05 * lines or more_size > 1.5 * size


@pytest.mark.parametrize("name", ["long", "queue"])
def test_a_step_does_no_more_work(engines, name):
    assert not grows(engines, name)


@pytest.mark.parametrize(
    ("name", "waste"),
    [
        ("long", lambda scheduler: [request.token_ids[:] for request in scheduler.running]),
        ("queue", lambda scheduler: any(request.forks for request in scheduler.waiting)),
    ],
)
def test_planted_waste_is_caught(engines, monkeypatch, name, waste):
    schedule = Scheduler.schedule
    monkeypatch.setattr(
        Scheduler, "schedule", lambda self, *args: (waste(self), schedule(self, *args))[1]
    )
    assert grows(engines, name)


@pytest.mark.slow
def test_the_benchmark_prints_a_row_per_load(capsys):
    loads = ["--running", "2", "--long-context", "256", "--waiting", "5", "--checking", "3"]
    host_time.main([*loads, "--rounds", "1"])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith("| 2 ")]
    assert [row[1:3] for row in rows] == [["128", "0"], ["256", "0"], ["128", "5"]]
    assert lines[-1].startswith("| 3 ")


@pytest.mark.slow
def test_a_check_of_drafts_does_little_more_work_than_a_decode(tmp_path):
    model = write_free_model(tmp_path, window=None)
    start = functools.partial(host_time.checking_engine, model, 1, STEPS_PER_ROUND)
    kinds = ["decode", *host_time.CHECKS]
    engines = [*map(start, kinds), start(kinds[-1], cudagraph_mode="FULL_AND_PIECEWISE")]
    decode, *checks, piecewise = (work(engine)[0] for engine in engines)
    assert max(checks) < 1.7 * decode < piecewise
    assert [len(engine.step()[0].outputs[0].token_ids) for engine in engines] == [1, 1, 4, 4, 4]
