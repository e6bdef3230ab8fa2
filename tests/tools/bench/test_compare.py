"""The comparison's arithmetic and its workers. The peers that need installing are left out."""

import contextlib
import json
import sys

import psutil
import pytest

from benchmarks import compare, report
from benchmarks.ceilings import ceiling
from benchmarks.engines import IkLlamaCpp, Transformers
from benchmarks.servers import wait_for
from benchmarks.worker import BenchmarkError, Launch, Worker
from benchmarks.workloads import WORKLOADS, Job, Workload

SMOLLM_360M = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "vocab_size": 49152,
}
MACHINE = {"processor": "Z", "threads": 2, "read_gb_s": 45.5, "bf16_gop_s": 860, "fp32_gop_s": 430}


@pytest.mark.parametrize(
    ("name", "rate"), [("single", 62), ("prefill", 1140), ("batch", 620), ("shared", 425)]
)
def test_ceilings_match_a_calculation_by_hand(name, rate):
    assert ceiling(WORKLOADS[name], SMOLLM_360M, MACHINE, "bf16") == pytest.approx(rate, rel=0.01)


def test_a_peak_of_4_bit_products_raises_only_their_ceiling():
    def prefill(precision, **peaks):
        return ceiling(WORKLOADS["prefill"], SMOLLM_360M, MACHINE | peaks, precision)

    bytes_alone = prefill("int8", int8_gop_s=1000)
    assert prefill("int4", int8_gop_s=1000) == bytes_alone
    assert prefill("int8", int8_gop_s=1000, int4_gop_s=2000) == bytes_alone
    assert prefill("int4", int8_gop_s=1000, int4_gop_s=2000) == prefill("int8", int8_gop_s=2000)


def saved(workload="single", **changes):
    rates = {"minivllm": [30, 60, 40], "openvino": [10, 50, 10], "llama.cpp": [20, 20, 20]}
    results = {"format_version": 1, "model": "m", "precision": "bf16", "avx2": False, "repeats": 3}
    results |= {"machine": MACHINE, "engines": dict.fromkeys(rates, "1")}
    return results | {"rates": {workload: rates}, "ceilings": {workload: 80}} | changes


def test_table_takes_the_best_peer_for_best_and_median_apart():
    table = report.table(saved())
    assert "2 threads of Z" in table
    assert "| minivllm 1 | 60.0 (40.0) |" in table
    assert "| **minivllm / best peer** | 1.20× (2.00×) |" in table
    assert "| minivllm / ceiling | 75% (50%) |" in table


def test_saved_comparisons_are_drawn_together_without_their_unfinished_repeats(tmp_path, capsys):
    (tmp_path / "results.json").write_text(json.dumps(saved()))
    (tmp_path / "cut.json").write_text(json.dumps(saved("batch", precision="int8", repeats=1)))
    chart = tmp_path / "chart.svg"
    assert report.main([str(tmp_path), str(tmp_path / "cut.json"), "--chart", str(chart)]) == 0
    rows = "| m in bf16 | 1.20× (2.00×) |  |\n| m in int8 |  | 1.50× (1.50×) |\n"
    assert capsys.readouterr().out.endswith(rows)
    assert "batch: 1.50×" in chart.read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "not written by"),
        (saved(format_version=2), "format 2"),
        (saved(repeats=0), "no complete"),
    ],
)
def test_unusable_results_are_refused(content, cause, tmp_path, capsys):
    (tmp_path / "results.json").write_text(json.dumps(content))
    assert report.main([str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err


def test_transformers_gives_the_same_tokens_from_a_shared_prefix(tiny_llama):
    engine = Transformers(str(tiny_llama))
    engine.model.float()
    job = Workload(requests=3, input_len=4, output_len=5, prefix_len=20).fresh_job(1000)
    whole_prompts = [job.prefix + suffix for suffix in job.suffixes]
    assert engine.run(job)[1:] == engine.run(Job([], whole_prompts, 5))


@pytest.mark.slow
def test_worker_is_frozen_between_jobs_and_short_output_is_an_error(tiny_llama, tmp_path):
    launch = Launch(sys.executable, str(tiny_llama), {"max_model_len": 32})
    with contextlib.closing(Worker("minivllm", launch, tmp_path / "log")) as worker:
        worker.load()
        assert worker.run(Workload(2, 4, 8, prefix_len=16).fresh_job(1000))[0] > 0
        wait_for(lambda: psutil.Process(worker.process.pid).status() == psutil.STATUS_STOPPED)
        with pytest.raises(BenchmarkError, match=r"generated \[\d+\] tokens where \[64\]"):
            worker.run(Workload(1, 4, 64).fresh_job(1000))
    assert not psutil.pid_exists(worker.process.pid)


def test_a_worker_that_dies_shows_its_log(tmp_path):
    worker = Worker("minivllm", Launch(sys.executable, str(tmp_path)), tmp_path / "log")
    with contextlib.closing(worker), pytest.raises(BenchmarkError, match=r"has no config\.json"):
        worker.load()


@pytest.mark.parametrize(
    "flags",
    [
        "--precision int4 --engines openvino",
        "--avx2 --engines vllm",
        "--engines vllm",
        "--precision Q4_K_M --engines ik_llama.cpp",
        "--kv-cache-dtype int8 --engines openvino",
        "--workloads deep",
    ],
)
def test_engines_that_cannot_take_part_are_named(flags, capsys):
    with pytest.raises(SystemExit):
        compare.parse_args(flags.split())
    assert flags.split()[-1] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "sizes", "seconds"),
    [
        ("users", "-c 3056 -npp 128 -ntg 63 -npl 16", 3.5),
        ("deep", "-c 8065 -npp 8001 -ntg 64 -npl 1", 2),
    ],
)
def test_ik_llama_cpp_is_given_the_same_steps(name, sizes, seconds, tmp_path):
    program = tmp_path / "bench"
    table = (
        "| PP | TG |\\n|---|---|\\n|  128 | 63 | 16 | 3056 | 1.500 | 9 | 2.000 | 9 | 3.500 | 9 |"
    )
    program.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/flags\nprintf "{table}\\n"')
    program.chmod(0o755)
    assert IkLlamaCpp("m", str(program), ["-rtr"]).time(WORKLOADS[name].fresh_job(100)) == seconds
    assert (tmp_path / "flags").read_text().endswith(f"-rtr {sizes}\n")


def test_a_cached_prefix_costs_its_reads_alone_and_half_of_them_in_8_bits():
    weights, cache = 2 * 361.76e6, 2 * 8032 * 32 * 640
    for kv_bytes in (2, 1):
        rate = ceiling(WORKLOADS["deep"], SMOLLM_360M, MACHINE, "bf16", kv_bytes)
        assert rate == pytest.approx(45.5e9 / (weights + cache * kv_bytes / 2), rel=0.01)


@pytest.mark.full
def test_comparison_writes_results_table_and_chart(tiny_llama, tmp_path):
    flags = f"--model {tiny_llama} --output {tmp_path} --repeats 2 --workloads single"
    assert compare.main([*flags.split(), "--engines", "minivllm", "transformers"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert [len(runs) for runs in results["rates"]["single"].values()] == [2, 2]
    assert results["samples"]["minivllm"][1].startswith(" Japan is")
    assert results["machine"]["processor"] in (tmp_path / "table.md").read_text()
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
