"""The memory of each worker, and the speed of one stream, for several parallel sizes on a CPU.

python -m benchmarks.rank_memory [MODEL] [--sizes 1x1 3x1 1x2] [--dtype float32]
"""

import argparse
import time
from typing import Any

import psutil

from minivllm import LLM, SamplingParams

TOKENS = 32


def measure(model: str, tp: int, pp: int, dtype: str) -> tuple[list[int], float]:
    """Each worker's resident MiB after a request, and the tokens a second."""
    before = set(psutil.Process().children(recursive=True))
    options: dict[str, Any] = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    options |= {"distributed_executor_backend": "mp", "device": "cpu", "max_model_len": 256}
    llm = LLM(model, dtype=dtype, **options)
    try:
        params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
        for _ in range(2):
            started = time.perf_counter()
            llm.generate("The capital of France is", params, use_tqdm=False)
        rate = TOKENS / (time.perf_counter() - started)
        workers = set(psutil.Process().children(recursive=True)) - before
        return [each.memory_info().rss >> 20 for each in sorted(workers, key=lambda p: p.pid)], rate
    finally:
        llm.llm_engine.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sizes", nargs="+", default=["1x1", "3x1", "1x2", "3x2"], help="TPxPP")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    for tp, pp in (map(int, size.split("x")) for size in args.sizes):
        sizes, rate = measure(args.model, tp, pp, args.dtype)
        print(f"tp={tp} pp={pp}: {', '.join(map(str, sizes))} MiB; {rate:.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
