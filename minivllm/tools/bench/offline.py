"""`bench latency` and `bench throughput`: an LLM in this process, with no server."""

from __future__ import annotations

import dataclasses
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minivllm.config.engine_args import EngineArgs
from minivllm.config.options.flags import parse_options
from minivllm.config.options.option import absent, option
from minivllm.output_file import require_distinct
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.lora import LoRARequest
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.tools.bench.acceptance import acceptance, counts_in_metrics, print_acceptance
from minivllm.tools.bench.datasets import Dataset, DatasetArgs, SampleRequest, Words
from minivllm.tools.bench.results import ResultFile

if TYPE_CHECKING:
    from minivllm import LLM

_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(kw_only=True)
class OfflineArgs:
    n: int = option(1, "Outputs for each prompt.", minimum=1)
    disable_detokenize: bool = option(False, "Exclude detokenization from the timing.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    output_json: str | None = option(None, "Save the result in this file.")
    profile: bool = absent("profiling from a benchmark", False)


@dataclass(kw_only=True)
class LatencyArgs(OfflineArgs):
    input_len: int = option(32, "Tokens of each prompt.", minimum=1)
    output_len: int = option(128, "Tokens of each output.", minimum=1)
    batch_size: int = option(8, "Prompts in the batch.", minimum=1)
    num_iters_warmup: int = option(10, "Runs that are not timed.", minimum=0)
    num_iters: int = option(30, "Runs that are timed.", minimum=1)
    use_beam_search: bool = option(False, "Search with --n beams.")


@dataclass(kw_only=True)
class ThroughputArgs(OfflineArgs):
    num_warmups: int = option(0, "Random prompts that run first, and are not timed.", minimum=0)
    lora_path: str | None = option(None, "A LoRA adapter for all requests. Implies --enable-lora.")
    backend: str = absent("this backend", "vllm", "minivllm")
    async_engine: bool = absent("benchmarks of AsyncLLM", False)
    hf_max_batch_size: int | None = absent("the hf backend")


def latency(argv: Sequence[str]) -> int:
    # Every run has the same prompts, so a prefix cache would skip their prefill.
    groups = {"benchmark": LatencyArgs, "engine (here, prefix caching is off)": EngineArgs}
    args, engine_args = parse_options("bench latency", argv, groups, enable_prefix_caching=False)
    result_file = _result_file(args, engine_args)
    llm = _load(engine_args)
    import numpy as np
    from tqdm import tqdm

    words, rng = Words(None, llm.model_config.get_vocab_size()), random.Random(engine_args.seed)
    batch = [
        words.sample(words.draw(rng, args.input_len), args.output_len)
        for _ in range(args.batch_size)
    ]
    latencies: list[float] = []
    runs = range(-args.num_iters_warmup, args.num_iters)
    for run in tqdm(runs, disable=args.disable_tqdm or None):
        if run == 0:
            latencies, before = [], counts_in_metrics(llm.get_metrics())
        latencies.append(_time(llm, batch, args)[0])

    result: dict[str, Any] = {
        "model_id": engine_args.model,
        "avg_latency": float(np.mean(latencies)),
        "latencies": latencies,
        "percentiles": {str(p): float(np.percentile(latencies, p)) for p in _PERCENTILES},
        **acceptance(counts_in_metrics(llm.get_metrics()) - before),
    }
    print(f"Avg latency: {result['avg_latency']:.4f} seconds")
    for percent, seconds in result["percentiles"].items():
        print(f"{percent}% percentile latency: {seconds:.4f} seconds")
    print_acceptance(result)
    if result_file:
        result_file.save(result)
    return 0


def throughput(argv: Sequence[str]) -> int:
    groups = {"benchmark": ThroughputArgs, "dataset": DatasetArgs, "engine": EngineArgs}
    args, dataset_args, engine_args = parse_options("bench throughput", argv, groups)
    has_tokenizer = not engine_args.skip_tokenizer_init
    dataset = Dataset(dataset_args, engine_args.seed, has_tokenizer=has_tokenizer)
    result_file = _result_file(args, engine_args)
    lora = LoRARequest("benchmark", 1, args.lora_path) if args.lora_path else None
    engine_args.enable_lora = engine_args.enable_lora or lora is not None
    llm = _load(engine_args)
    if lora:
        try:
            llm.llm_engine.add_lora(lora)
        except RequestError as error:
            raise ConfigError(f"--lora-path: {error}") from None
    words = Words(llm.get_tokenizer() if has_tokenizer else None, llm.model_config.get_vocab_size())
    samples = dataset.sample(words)
    if args.num_warmups:
        _time(llm, words.warmups(samples[0], args.num_warmups), args, lora=lora)
    before = counts_in_metrics(llm.get_metrics())
    seconds, output_tokens = _time(llm, samples, args, use_tqdm=not args.disable_tqdm, lora=lora)

    prompt_tokens = sum(len(sample.token_ids) for sample in samples)
    result: dict[str, Any] = {
        "model_id": engine_args.model,
        "elapsed_time": seconds,
        "num_requests": len(samples),
        "total_num_tokens": prompt_tokens + output_tokens,
        "total_output_tokens": output_tokens,
        "requests_per_second": len(samples) / seconds,
        "tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        **acceptance(counts_in_metrics(llm.get_metrics()) - before),
    }
    print(
        f"Throughput: {result['requests_per_second']:.2f} requests/s, "
        f"{result['tokens_per_second']:.2f} total tokens/s, "
        f"{output_tokens / seconds:.2f} output tokens/s\n"
        f"Total num prompt tokens:  {prompt_tokens}\n"
        f"Total num output tokens:  {output_tokens}"
    )
    print_acceptance(result)
    if result_file:
        result_file.save(result)
    return 0


def _result_file(args: OfflineArgs, engine_args: EngineArgs) -> ResultFile | None:
    if not args.output_json:
        return None
    require_distinct({"--output-json": args.output_json, "--trace": engine_args.trace})
    return ResultFile(args.output_json, "--output-json")


def _load(engine_args: EngineArgs) -> LLM:
    if not engine_args.model:
        raise ConfigError("Name a model, as in --model HuggingFaceTB/SmolLM2-135M-Instruct.")
    from minivllm import LLM

    return LLM(**dataclasses.asdict(engine_args))


def _time(
    llm: LLM,
    samples: list[SampleRequest],
    args: OfflineArgs,
    use_tqdm: bool = False,
    lora: LoRARequest | None = None,
) -> tuple[float, int]:
    """The seconds of one `generate` call, and the tokens that it generated."""
    needed = max(len(sample.token_ids) + sample.output_len for sample in samples)
    if needed > (limit := llm.model_config.max_model_len):
        raise ConfigError(
            f"A request needs {needed:,} tokens, prompt and output together, but the context "
            f"holds {limit:,}. Ask for shorter ones, or raise --max-model-len."
        )
    prompts: list[Any] = [{"prompt_token_ids": sample.token_ids} for sample in samples]
    shared: dict[str, Any] = {"n": args.n, "detokenize": not args.disable_detokenize}
    shared["use_beam_search"] = isinstance(args, LatencyArgs) and args.use_beam_search
    params = [SamplingParams(max_tokens=s.output_len, ignore_eos=True, **shared) for s in samples]
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=use_tqdm, lora_request=lora)
    seconds = time.perf_counter() - start
    choices = [choice for output in outputs for choice in output.outputs]
    if failed := [choice for choice in choices if choice.finish_reason == "error"]:
        raise ConfigError(f"A request failed, so there is no result: {failed[0].stop_reason}")
    return seconds, sum(len(choice.token_ids) for choice in choices)
