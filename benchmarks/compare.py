"""Compare minivllm with its peers on this machine's CPU, and with the machine's ceilings."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import importlib.util
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.ceilings import GGUF_QUANTS, ceiling, measure_machine
from benchmarks.peers import Peers
from benchmarks.worker import ROOT, BenchmarkError, Launch, Worker, exit_status
from benchmarks.workloads import LONG_WORKLOADS, WORKLOADS, Job
from minivllm.output_file import OutputFile

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PEERS_DIR = Path("~/.cache/minivllm-peers")
CAPITALS = {"Italy": "Rome", "Spain": "Madrid", "Peru": "Lima", "Egypt": "Cairo"}
LANDS = ["France", "Japan"]  # whose capitals each engine is asked for
# The engines that each precision compares, and those that can be held to AVX2.
ENGINES = {
    "bf16": ["minivllm", "openvino", "llama.cpp", "vllm", "transformers"],
    "int8": ["minivllm", "openvino", "llama.cpp"],
    "int4": ["minivllm", "llama.cpp"],
}
PRECISIONS = list(ENGINES)  # those that minivllm makes from a float checkpoint
# A GGUF quant is the same file in every engine. Each peer runs with and without repacking.
IK_ENGINES = ["ik_llama.cpp", "ik_llama.cpp-rtr"]
AVX2_ENGINES = ["minivllm", "llama.cpp", "llama.cpp-no-repack"]
GGUF_ENGINES = [*AVX2_ENGINES, *IK_ENGINES]
ENGINES["int8"] += IK_ENGINES
ENGINES |= dict.fromkeys(GGUF_QUANTS, GGUF_ENGINES)
CANNOT_RUN = {"transformers": ["deep"], **dict.fromkeys(IK_ENGINES, ("shared",))}
# What marks an existing results.json and table.md as those of an earlier comparison.
RESULTS_SIGNATURE = rb'\A\{\n "format_version": \d+,\n "date": '
TABLE_SIGNATURE = rb"\A.* Tokens per second: best \(median\) of "


def compare(args: argparse.Namespace) -> None:
    checkpoint = find_checkpoint(args.model)
    int8_cache = args.kv_cache_dtype == "int8"
    setting = args.precision, args.peers_dir, args.avx2, args.vllm_python, args.ik_llama, int8_cache
    launches = {name: prepare(name, checkpoint, *setting) for name in args.engines}
    if args.install_only:
        return
    config = read_config(checkpoint)
    workloads = {name: WORKLOADS[name] for name in args.workloads}
    saved = OutputFile(
        args.output / "results.json", "--output", RESULTS_SIGNATURE, make_folder=True
    )
    table = OutputFile(args.output / "table.md", "--output", TABLE_SIGNATURE)
    chart = report.chart_file(args.output / "chart.png", "--output")
    results: dict[str, Any] = {
        "format_version": report.FORMAT_VERSION,
        "date": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "model": args.model,
        "precision": args.precision,
        "avx2": args.avx2,
        "kv_cache_dtype": args.kv_cache_dtype,
        "machine": {},  # the highest of each peak
        "machine_runs": [],  # each measurement of them
        "ceilings": {},
        "engines": {},  # their versions
        "samples": {},  # what each makes of the same prompts
        "repeats": 0,  # those that are complete
        "rates": {workload: {engine: [] for engine in launches} for workload in workloads},
    }

    def raise_ceilings() -> None:
        """A disturbed measurement would flatter every engine, so the highest peaks count."""
        machine = results["machine"]
        results["machine_runs"].append(measure_machine(args.avx2))
        for key, value in results["machine_runs"][-1].items():
            machine[key] = max(value, machine.get(key, value))
        for name, workload in workloads.items():
            results["ceilings"][name] = ceiling(
                workload, config, machine, args.precision, 1 if int8_cache else 2
            )

    raise_ceilings()
    with contextlib.ExitStack() as stack:
        workers = []
        for name, launch in launches.items():
            log = OutputFile(args.output / f"{name}.log", "--output", None)
            log.write(b"")  # takes a free name
            worker = Worker(name, launch, log.path)
            stack.callback(worker.close)
            results["engines"][name] = worker.load()
            workers.append(worker)
            if name in IK_ENGINES:  # each of its runs is a new process, with its own warm-up
                continue
            results["samples"][name] = sample_texts(worker, checkpoint)
            print(f"{name:19} {results['samples'][name]}", flush=True)
            for workload in workloads.values():
                warm_up = workload.short_warm_up if args.short_warm_up else workload.warm_up
                worker.run(warm_up.fresh_job(config["vocab_size"]))
        for repeat in range(1, args.repeats + 1):
            for name, workload in workloads.items():
                job = workload.fresh_job(config["vocab_size"])
                for worker in workers:
                    rate = workload.rated_tokens / worker.run(job)[0]
                    print(
                        f"run {repeat} {name:8} {worker.name:19} {rate:8.1f} tokens/s", flush=True
                    )
                    results["rates"][name][worker.name].append(rate)
                    _save(results, saved)
            workers.append(workers.pop(0))  # so that no engine is always first
            raise_ceilings()
            results["repeats"] = repeat
            _save(results, saved)
            table.write(report.table(results).encode())
    report.draw_chart([results], chart)
    names = f"{saved.path.name}, {table.path.name} and {chart.path.name}"
    print(f"\n{report.table(results)}\nWrote {names} in {args.output}")


def sample_texts(worker: Worker, checkpoint: Path) -> list[str]:
    """Two prompts that share a prefix, continued. A wrong conversion or cache shows here."""
    tokenizer = load_tokenizer(checkpoint)
    # Whole KV blocks, as in the shared workload: OpenVINO mixes up requests that share part of one.
    text = "".join(f"The capital of {land} is {city}. " for land, city in CAPITALS.items())
    prefix = tokenizer.encode(4 * text + "The capital of").ids[-64:]
    endings = [tokenizer.encode(f" {land} is", add_special_tokens=False).ids for land in LANDS]
    suffixes = [ids[-min(map(len, endings)) :] for ids in endings]  # a job's have one length
    generated = worker.run(Job(prefix, suffixes, 8))[1][1:]
    return [tokenizer.decode(a + b) for a, b in zip(suffixes, generated, strict=True)]


def read_config(checkpoint: Path) -> dict[str, Any]:
    from minivllm import EngineArgs
    from minivllm.config import ModelConfig

    return ModelConfig.from_args(EngineArgs(str(checkpoint), load_format="dummy")).hf_fields


def load_tokenizer(checkpoint: Path) -> Any:
    from minivllm.engine.text.tokenizer import get_tokenizer

    return get_tokenizer(checkpoint).backend_tokenizer


def find_checkpoint(model: str) -> Path:
    """The model's GGUF file, or its folder, downloaded if need be."""
    from huggingface_hub import snapshot_download

    if (path := Path(model).expanduser()).is_file() or (path / "config.json").is_file():
        return path.parent.resolve() / path.name if path.is_file() else path.resolve()
    files = ["*config.json", "model*.safetensors*", "*token*", "vocab*", "merges.txt", "*.jinja"]
    try:
        return Path(snapshot_download(model, allow_patterns=files))
    except Exception as error:
        raise BenchmarkError(
            f"{model} is no folder with a config.json, and Hugging Face said: {error}"
        ) from error


def prepare(
    engine: str,
    checkpoint: Path,
    precision: str,
    peers_dir: Path = PEERS_DIR,
    avx2: bool = False,
    vllm_python: str = sys.executable,
    ik_llama: str | None = None,
    int8_cache: bool = False,
) -> Launch:
    """How to start an engine at its best. Installs it and converts the model, if need be."""
    peers_dir = peers_dir.expanduser().resolve()
    if engine == "openvino":
        return Peers(peers_dir, checkpoint).openvino(precision)
    if engine.startswith("llama.cpp"):
        launch = Peers(peers_dir, checkpoint).llama_cpp(precision, avx2)
        own = {"repacks": engine == "llama.cpp", "int8_cache": int8_cache}
        return replace(launch, options=launch.options | own)
    if engine in IK_ENGINES:
        flags = ["-rtr"] if engine.endswith("-rtr") else []
        flags += ["-ctk", "q8_0", "-ctv", "q8_0"] if int8_cache else []
        file = Peers(peers_dir, checkpoint).llama_cpp(precision).model
        return Launch(sys.executable, file, {"program": ik_llama, "flags": flags})
    if engine == "vllm":
        # By default it leaves a core unused, and takes memory that the other engines need.
        settings = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_CPU_KVCACHE_SPACE": "3"}
        settings = {name: os.environ.get(name, value) for name, value in settings.items()}
        return Launch(vllm_python, str(checkpoint), {"max_model_len": 8192}, settings)
    if engine == "transformers":
        return Launch(sys.executable, str(checkpoint))
    options = {
        "device": "cpu",
        "attention_backend": "cpu",  # an error, and not a slow result, if the C++ is not built
        "spec_method": "none",
        "cpu_isa": "avx2" if avx2 else "auto",
        "quantization": precision if precision in ("int8", "int4") else None,
        "kv_cache_dtype": "int8" if int8_cache else "auto",
    }
    if precision in GGUF_QUANTS and checkpoint.is_dir():
        checkpoint = Path(Peers(peers_dir, checkpoint).llama_cpp(precision).model)
    return Launch(sys.executable, str(checkpoint), options)


def _save(results: dict[str, Any], output: OutputFile) -> None:
    output.write(json.dumps(results, indent=1).encode() + b"\n")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub name, a folder or a GGUF file (default: %(default)s)",
    )
    everyone = [*dict.fromkeys(ENGINES["bf16"] + GGUF_ENGINES)]
    add("--engines", nargs="+", choices=everyone, help="default: all that apply")
    usual = [name for name in WORKLOADS if name not in LONG_WORKLOADS]
    add("--workloads", nargs="+", choices=list(WORKLOADS), help=f"default: {' '.join(usual)}")
    add("--repeats", type=positive, default=3, help="timed runs after the warm-up (default: 3)")
    add("--short-warm-up", action="store_true", help="for a model whose runs take minutes")
    add("--precision", choices=list(ENGINES), default="bf16", help="of the weights")
    add(
        "--kv-cache-dtype", choices=["auto", "int8"], default="auto", help="int8 is the peers' q8_0"
    )
    add("--avx2", action="store_true", help="hold minivllm and llama.cpp to AVX2")
    add("--vllm-python", help="the Python of an environment that has vLLM for CPU")
    add("--ik-llama", help="the llama-batched-bench program of ik_llama.cpp")
    add("--peers-dir", type=Path, default=PEERS_DIR, help="default: %(default)s")
    add("--install-only", action="store_true", help="set the peers up, and measure nothing")
    add("--output", type=Path, help="default: build/compare/MODEL-PRECISION")
    args = parser.parse_args(argv)
    if Path(args.model).expanduser().is_file() and args.precision not in GGUF_QUANTS:
        parser.error("Name the GGUF file's quant with --precision. It sets the ceilings.")
    label = f"{Path(args.model).name}-{args.precision}{'-avx2' if args.avx2 else ''}"
    label += "-kv-int8" if args.kv_cache_dtype == "int8" else ""
    args.output = args.output or ROOT / "build/compare" / label

    limits = {f"--precision {args.precision}": ENGINES[args.precision]}
    limits |= {"--avx2": AVX2_ENGINES} if args.avx2 else {}
    limits |= {"--kv-cache-dtype int8": GGUF_ENGINES} if args.kv_cache_dtype == "int8" else {}
    programs = {
        "--vllm-python": (args.vllm_python, ["vllm"]),
        "--ik-llama": (args.ik_llama, IK_ENGINES),
    }
    absent = [name for path, names in programs.values() if not path for name in names]
    possible = [e for e in everyone if all(e in engines for engines in limits.values())]
    args.engines = args.engines or [engine for engine in possible if engine not in absent]
    for limit, engines in limits.items():
        if unfit := [engine for engine in args.engines if engine not in engines]:
            parser.error(f"{limit} compares {', '.join(engines)}. Leave out {' and '.join(unfit)}.")
    for flag, (path, names) in programs.items():
        if any(name in args.engines for name in names) != bool(path):
            parser.error(f"{flag} and the engine {names[0]} need each other.")
    impossible = {name: engine for engine in args.engines for name in CANNOT_RUN.get(engine, ())}
    args.workloads = args.workloads or [name for name in usual if name not in impossible]
    for name in impossible.keys() & args.workloads:
        parser.error(f"The workload {name} cannot be run on {impossible[name]}. Leave one out.")
    if args.ik_llama:
        if not (program := shutil.which(args.ik_llama)):
            parser.error(f"--ik-llama {args.ik_llama} is not a program.")
        args.ik_llama = os.path.abspath(program)
    if args.vllm_python:
        if not (python := shutil.which(args.vllm_python)):
            parser.error(f"--vllm-python {args.vllm_python} is not a program.")
        args.vllm_python = os.path.abspath(python)  # not resolved: a link is what picks a venv
    if not args.install_only and not importlib.util.find_spec("matplotlib"):
        parser.error('The chart needs matplotlib. Run: pip install ".[dev]"')
    return args


def main(argv: list[str] | None = None) -> int:
    return exit_status(lambda: compare(parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
