"""`bench sweep`: searches for the highest request rate at which a server meets a latency goal."""

from __future__ import annotations

import math
import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from minivllm.config.options.flags import parse_options
from minivllm.config.options.option import option
from minivllm.output_file import require_distinct
from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench import report
from minivllm.tools.bench.datasets import DatasetArgs
from minivllm.tools.bench.serve import LoadGenerator
from minivllm.tools.bench.serve_args import ServeArgs
from minivllm.tools.bench.sweep_plot import Plot

if TYPE_CHECKING:
    from minivllm.tools.bench.client import RequestResult

_Run = dict[str, Any]
_rate = operator.itemgetter("request_rate")
_NUM_ALONE = 3  # requests sent one at a time first, to choose the starting rate
_MAX_HALVINGS = 3  # each halving of the rate doubles the run time, and soon no requests overlap
_MAX_LAG = 0.1  # allowed latency growth, as a fraction of the run's sending time


@dataclass(kw_only=True)
class SweepArgs:
    attainment: float = option(90, "The percentage of requests that must meet --goodput.")
    duration: float = option(
        30, "Seconds for which to send at each rate, or longer to reach --num-prompts.", minimum=0
    )
    tolerance: float = option(0.1, "Stop when a rate this much higher than the best has failed.")
    max_runs: int = option(12, "The most rates to try.", minimum=1)
    plot: str | None = option(None, "Draw latency against throughput in this PNG, SVG or PDF file.")

    def check(self, args: ServeArgs) -> None:
        if not args.goals():
            raise ConfigError("Give the goal in milliseconds, such as --goodput ttft:500 tpot:50.")
        if args.max_concurrency:
            raise ConfigError(
                "--max-concurrency would hold requests back, and hide their wait. Leave it out."
            )
        if not 0 < self.attainment <= 100:
            raise ConfigError(f"--attainment is above 0 and at most 100, got {self.attainment}.")
        if not self.tolerance > 0:
            raise ConfigError(f"--tolerance must be above 0, got {self.tolerance}.")
        if not math.isfinite(self.duration):
            raise ConfigError(f"--duration must be a number of seconds, got {self.duration}.")


def main(argv: Sequence[str]) -> int:
    """The exit status is 1 if no rate met the goal."""
    if argv and not argv[0].startswith("-"):
        raise ConfigError(
            f"bench sweep has no subcommand {argv[0]!r}. Unlike vLLM's, it tests a server that "
            "is running: minivllm bench sweep --goodput ttft:500 tpot:50"
        )
    groups = {"sweep": SweepArgs, "benchmark": ServeArgs, "dataset": DatasetArgs}
    sweep, args, dataset_args = parse_options("bench sweep", argv, groups, num_prompts=30)
    sweep.check(args)
    percentiles = sorted({50, sweep.attainment, *args.percentiles()})
    args.metric_percentiles = ",".join(map(str, percentiles))
    plot = sweep.plot and Plot(sweep.plot)
    load = LoadGenerator(args, dataset_args)
    result_file = load.result_file("sweep")
    if result_file:
        require_distinct({"--result-filename": result_file.output.path, "--plot": sweep.plot})

    runs: list[_Run] = []
    rate = _first_rate(load, args)
    try:
        while rate and len(runs) < sweep.max_runs:
            count = max(dataset_args.num_prompts, round(rate * sweep.duration))
            run, replies = load.run(replace(args, request_rate=rate), load.sample(count))
            run |= judge(replies, args.goals(), sweep.attainment)
            runs.append(run | (report.details(replies) if args.save_detailed else {}))
            print(_describe(run, args))
            rate = next_rate(runs, sweep.tolerance)
    except KeyboardInterrupt:
        if not runs:
            raise
        print("Interrupted. The runs that ended are kept.")

    best = max((run for run in runs if run["meets_goal"]), key=_rate, default=None)
    print(_conclusion(runs, best))
    if result_file:
        result = {"model_id": load.model, "goals": args.goals(), "attainment": sweep.attainment}
        load.save(result_file, result | {"max_request_rate": best and _rate(best), "runs": runs})
    if plot and any(run["completed"] for run in runs):
        plot.draw(sorted(runs, key=_rate), best, args.goals(), sweep.attainment)
    return 0 if best else 1


def _first_rate(load: LoadGenerator, args: ServeArgs) -> float | None:
    """The starting rate, at which requests just overlap. None if the goal is out of reach."""
    alone = replace(args, request_rate=math.inf, max_concurrency=1)
    result, replies = load.run(alone, load.sample(_NUM_ALONE))
    if not result["completed"]:
        raise ConfigError(f"The first requests all failed. {replies[0].error}")
    if not any(report.meets(reply, args.goals()) for reply in replies):
        times = ", ".join(
            f"{name} is {result[f'median_{name}_ms']:.1f} ms" for name in args.goals()
        )
        print(f"Even a request that is alone misses the goal: the median {times}.")
        return None
    return 1000 / result["median_e2el_ms"] if math.isinf(args.request_rate) else args.request_rate


def judge(
    replies: list[RequestResult], goals: dict[str, float], attainment: float
) -> dict[str, Any]:
    """A short run can meet the goal while its queue grows, so rising latency also fails it."""
    percent = 100 * sum(report.meets(reply, goals) for reply in replies) / len(replies)
    good, keeps_up = [reply for reply in replies if not reply.error], True
    if third := len(good) // 3:
        early, late = (
            statistics.median(reply.end - reply.start for reply in part)
            for part in (good[:third], good[-third:])
        )
        keeps_up = late - early <= _MAX_LAG * (good[-1].start - good[0].start)
    meets_goal = percent >= attainment and keeps_up
    return {"percent_on_time": percent, "keeps_up": keeps_up, "meets_goal": meets_goal}


def next_rate(runs: list[_Run], tolerance: float) -> float | None:
    """Doubles or halves until one rate has passed and one has failed, then bisects."""
    passed = max((_rate(run) for run in runs if run["meets_goal"]), default=None)
    failed = min((_rate(run) for run in runs if not run["meets_goal"]), default=math.inf)
    if passed is None:
        return failed / 2 if len(runs) <= _MAX_HALVINGS else None
    if math.isinf(failed):
        return 2 * passed
    return math.sqrt(passed * failed) if failed > passed * (1 + tolerance) else None


def _describe(run: _Run, args: ServeArgs) -> str:
    verdict = "meets the goal" if run["meets_goal"] else "misses the goal"
    lines = [
        f"{_rate(run):.3g} requests/s {verdict}: {run['percent_on_time']:.0f}% on time, "
        f"{run['output_throughput']:,.0f} output tokens/s"
        + ("." if run["keeps_up"] else ", and the server fell behind.")
    ]
    for name in dict.fromkeys([*args.goals(), *args.printed_metrics()] if run["completed"] else ()):
        figures = (f"p{p:g} {run[f'p{p:g}_{name}_ms']:,.1f}" for p in args.percentiles())
        lines.append(f"{name.upper()} (ms): {', '.join(figures)}")
    lines += [f"{count} failed: {cause}" for cause, count in list(run["failures"].items())[:3]]
    return "\n    ".join(lines)


def _conclusion(runs: list[_Run], best: _Run | None) -> str:
    if best is None:
        return "No rate met the goal."
    failed = [_rate(run) for run in runs if not run["meets_goal"]]
    bound = f"{min(failed):.3g} missed it." if failed else "No rate missed it, so it may go higher."
    return (
        f"The highest rate that met the goal is {_rate(best):.3g} requests/s, "
        f"with {best['output_throughput']:,.0f} output tokens/s. {bound}"
    )
