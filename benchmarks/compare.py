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
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.ceilings import ceiling, measure_machine
from benchmarks.peers import Peers
from benchmarks.worker import ROOT, BenchmarkError, Launch, Worker, exit_status
from benchmarks.workloads import WORKLOADS, Job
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
AVX2_ENGINES = ["minivllm", "llama.cpp"]
# What marks an existing results.json and table.md as those of an earlier comparison.
RESULTS_SIGNATURE = rb'\A\{\n "format_version": \d+,\n "date": '
TABLE_SIGNATURE = rb"\A.* Tokens per second: best \(median\) of "


def compare(args: argparse.Namespace) -> None:
    checkpoint = find_checkpoint(args.model)
    setting = args.precision, args.peers_dir, args.avx2, args.vllm_python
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
            results["ceilings"][name] = ceiling(workload, config, machine, args.precision)

    raise_ceilings()
    with contextlib.ExitStack() as stack:
        workers = []
        for name, launch in launches.items():
            log = OutputFile(args.output / f"{name}.log", "--output", None)
            log.write(b"")  # takes a free name
            worker = Worker(name, launch, log.path)
            stack.callback(worker.close)
            results["engines"][name] = worker.load()
            results["samples"][name] = sample_texts(worker, checkpoint)
            print(f"{name:13} {results['samples'][name]}", flush=True)
            for workload in workloads.values():
                warm_up = workload.short_warm_up if args.short_warm_up else workload.warm_up
                worker.run(warm_up.fresh_job(config["vocab_size"]))
            workers.append(worker)
        for repeat in range(1, args.repeats + 1):
            for name, workload in workloads.items():
                job = workload.fresh_job(config["vocab_size"])
                for worker in workers:
                    rate = workload.rated_tokens / worker.run(job)[0]
                    print(
                        f"run {repeat} {name:8} {worker.name:13} {rate:8.1f} tokens/s", flush=True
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
    config = json.loads((checkpoint / "config.json").read_bytes())
    return config | config.get("text_config", {})


def load_tokenizer(checkpoint: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str((checkpoint / "tokenizer.json").read_text(encoding="utf-8"))


def find_checkpoint(model: str) -> Path:
    """The model's folder, downloaded if need be."""
    from huggingface_hub import snapshot_download

    if (folder := Path(model).expanduser()).joinpath("config.json").is_file():
        return folder.resolve()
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
) -> Launch:
    """How to start an engine at its best. Installs it and converts the model, if need be."""
    peers_dir = peers_dir.expanduser().resolve()
    if engine == "openvino":
        return Peers(peers_dir, checkpoint).openvino(precision)
    if engine == "llama.cpp":
        return Peers(peers_dir, checkpoint).llama_cpp(precision, avx2)
    if engine == "vllm":
        # By default it leaves a core unused, and takes memory that the other engines need.
        settings = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_CPU_KVCACHE_SPACE": "3"}
        settings = {name: os.environ.get(name, value) for name, value in settings.items()}
        return Launch(vllm_python, str(checkpoint), {"max_model_len": 4096}, settings)
    if engine == "transformers":
        return Launch(sys.executable, str(checkpoint))
    options = {
        "device": "cpu",
        "attention_backend": "cpu",  # an error, and not a slow result, if the C++ is not built
        "spec_method": "none",
        "cpu_isa": "avx2" if avx2 else "auto",
        "quantization": None if precision == "bf16" else precision,
    }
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
    add("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    add("--engines", nargs="+", choices=ENGINES["bf16"], help="default: all that apply")
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--repeats", type=positive, default=3, help="timed runs after the warm-up (default: 3)")
    add("--short-warm-up", action="store_true", help="for a model whose runs take minutes")
    add("--precision", choices=list(ENGINES), default="bf16", help="of the weights")
    add("--avx2", action="store_true", help="hold minivllm and llama.cpp to AVX2")
    add("--vllm-python", help="the Python of an environment that has vLLM for CPU")
    add("--peers-dir", type=Path, default=PEERS_DIR, help="default: %(default)s")
    add("--install-only", action="store_true", help="set the peers up, and measure nothing")
    add("--output", type=Path, help="default: build/compare/MODEL-PRECISION")
    args = parser.parse_args(argv)
    label = f"{Path(args.model).name}-{args.precision}{'-avx2' if args.avx2 else ''}"
    args.output = args.output or ROOT / "build/compare" / label

    possible = AVX2_ENGINES if args.avx2 else ENGINES[args.precision]
    default = [engine for engine in possible if engine != "vllm" or args.vllm_python]
    args.engines = args.engines or default
    if unfit := [engine for engine in args.engines if engine not in possible]:
        limit = "--avx2" if args.avx2 else f"--precision {args.precision}"
        parser.error(f"{limit} compares {' and '.join(possible)}. Leave out {' and '.join(unfit)}.")
    if ("vllm" in args.engines) != bool(args.vllm_python):
        parser.error("--vllm-python and the engine vllm need each other.")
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
