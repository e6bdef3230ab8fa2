"""Print the tables of saved comparisons, and draw them as one chart."""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.worker import BenchmarkError, exit_status
from benchmarks.workloads import WORKLOADS
from minivllm.output_file import OutputFile

CHART_TITLE = "Chart of benchmarks.report"  # in the metadata, where it marks the file as ours
FORMAT_VERSION = 1
OURS = "minivllm"
COLORS = {
    OURS: "#d55e00",
    "openvino": "#0072b2",
    "llama.cpp": "#009e73",
    "llama.cpp-no-repack": "#66c5ab",
    "ik_llama.cpp": "#cc79a7",
    "ik_llama.cpp-rtr": "#e0afca",
    "vllm": "#56b4e9",
    "transformers": "#999999",
}


def table(results: dict[str, Any]) -> str:
    """`results["rates"][workload][engine]` lists the tokens per second of each run."""
    rates, ceilings, machine = results["rates"], results["ceilings"], results["machine"]
    rows = [["", *rates]]
    for engine, version in results["engines"].items():
        runs = [by_engine[engine] for by_engine in rates.values()]
        rows.append([f"{engine} {version}", *[f"{max(r):,.1f} ({median(r):,.1f})" for r in runs]])
    peers = [engine for engine in results["engines"] if engine != OURS]
    has_ours = OURS in results["engines"]
    if has_ours and peers:
        rows.append([f"**{OURS} / best peer**", *[_ratios(r, peers) for r in rates.values()]])
        if "transformers" in peers and len(peers) > 1:
            ratios = [_ratios(r, ["transformers"]) for r in rates.values()]
            rows.append([f"{OURS} / transformers", *ratios])
    if all(ceilings.values()):
        rows.append(["Ceiling", *[f"{ceilings[workload]:,.0f}" for workload in rates]])
        if has_ours:
            shares = [[rate / ceilings[name] for rate in r[OURS]] for name, r in rates.items()]
            rows.append([f"{OURS} / ceiling", *[f"{max(s):.0%} ({median(s):.0%})" for s in shares]])
    peaks = [f"{v:,} {k.removesuffix('_gop_s')} Gop/s" for k, v in machine.items() if "gop" in k]
    return "\n".join(
        [
            f"{_label(results)}, {_machine(results)}. "
            f"Tokens per second: best (median) of {results['repeats']}.",
            "",
            markdown(rows),
            "",
            f"The machine's peaks: {', '.join([str(machine['read_gb_s']) + ' GB/s', *peaks])}.",
            "",
        ]
    )


def summary(comparisons: list[dict[str, Any]]) -> str:
    """A row for each comparison, with our ratio to its best peer."""
    workloads = _workloads(comparisons)
    rows = [[f"{OURS} / best peer: best (median)", *workloads]]
    for results in comparisons:
        rates, peers = results["rates"], [name for name in results["engines"] if name != OURS]
        if peers and OURS in results["engines"]:
            ratios = [_ratios(rates[name], peers) if name in rates else "" for name in workloads]
            rows.append([_label(results), *ratios])
    return markdown(rows)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. All columns but the first hold figures."""
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return "\n".join("| " + " | ".join(row) + " |" for row in [rows[0], rule, *rows[1:]])


def chart_file(path: Path, flag: str) -> OutputFile:
    return OutputFile(path, flag, CHART_TITLE.encode())


def draw_chart(comparisons: list[dict[str, Any]], output: OutputFile) -> None:
    """A row of panels for each comparison, and a column for each workload."""
    from matplotlib.figure import Figure

    workloads = _workloads(comparisons)
    heights = [0.85 + 0.27 * len(results["engines"]) for results in comparisons]
    size = max(8, 1 + 2.4 * len(workloads)), 0.6 + sum(heights)
    figure = Figure(figsize=size, layout="constrained")
    strips = figure.subfigures(len(comparisons), 1, height_ratios=heights, squeeze=False)[:, 0]
    for strip, results in zip(strips, comparisons, strict=True):
        strip.suptitle(_label(results), x=0.01, ha="left", fontsize=11, fontweight="bold")
        panels = strip.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
        for panel, workload in zip(panels, workloads, strict=True):
            panel.spines[["top", "right", "bottom"]].set_visible(False)
            panel.spines["left"].set_visible(workload in results["rates"])
            panel.set_xticks([])
            panel.tick_params(left=False)
            if workload in results["rates"]:
                _draw_panel(panel, workload, results)
        panels[0].invert_yaxis()
    machines = "; ".join(dict.fromkeys(_machine(results) for results in comparisons))
    legend = "Bar: best run. Tick: median. Dashes: the machine's ceiling."
    figure.supxlabel(f"Tokens per second on {machines}.\n{legend}", fontsize=9)
    image = io.BytesIO()
    figure.savefig(image, format=output.path.suffix[1:], dpi=130, metadata={"Title": CHART_TITLE})
    output.write(image.getvalue())


def _draw_panel(panel: Any, workload: str, results: dict[str, Any]) -> None:
    runs, ceiling = results["rates"][workload], results["ceilings"][workload]
    engines, best = list(runs), [max(rates) for rates in runs.values()]
    bars = panel.barh(engines, best, color=[COLORS[engine] for engine in engines])
    backing = {"color": "white", "pad": 0.5}  # a label may cross the dashes
    panel.bar_label(bars, fmt="{:,.0f}", padding=4, fontsize=9, bbox=backing)
    panel.plot([median(rates) for rates in runs.values()], engines, "|", color="black")
    if ceiling:
        panel.axvline(ceiling, color="gray", linestyle="--", linewidth=1)
    peers = [max(runs[engine]) for engine in engines if engine != OURS]
    lead = f": {max(runs[OURS]) / max(peers):.2f}×" if peers and OURS in runs else ""
    panel.set_title(workload + lead, loc="left", fontsize=10)
    panel.set_xlim(0, max(1.3 * max(best), 1.05 * (ceiling or 0)))


def load(path: Path) -> dict[str, Any]:
    """Saved results, less the runs of a repeat that was cut short."""
    path = path / "results.json" if path.is_dir() else path
    try:
        results = json.loads(path.read_bytes())
        version, repeats = results["format_version"], results["repeats"]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchmarkError(f"{path} was not written by benchmarks.compare: {error!r}") from error
    if version != FORMAT_VERSION:
        raise BenchmarkError(f"{path} has format {version}, and this code reads {FORMAT_VERSION}.")
    if not repeats:
        raise BenchmarkError(f"{path} has no complete repeat. Run that comparison again.")
    for by_engine in results["rates"].values():
        for rates in by_engine.values():
            del rates[repeats:]
    return results


def _workloads(comparisons: list[dict[str, Any]]) -> list[str]:
    return [name for name in WORKLOADS if any(name in results["rates"] for results in comparisons)]


def _ratios(runs: dict[str, list[float]], peers: list[str]) -> str:
    best = max(runs[OURS]) / max(max(runs[peer]) for peer in peers)
    typical = median(runs[OURS]) / max(median(runs[peer]) for peer in peers)
    return f"{best:.2f}× ({typical:.2f}×)"


def _label(results: dict[str, Any]) -> str:
    limit = ", AVX2 only" if results["avx2"] else ""
    limit += ", with an 8-bit KV cache" if results.get("kv_cache_dtype") == "int8" else ""
    return f"{Path(results['model']).name} in {results['precision']}{limit}"


def _machine(results: dict[str, Any]) -> str:
    return "{threads} threads of {processor}".format(**results["machine"])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "results", nargs="+", type=Path, help="results.json files, or their folders"
    )
    parser.add_argument("--chart", type=Path, help="a .png or .svg file to write")
    args = parser.parse_args(argv)
    if args.chart and args.chart.suffix not in (".png", ".svg"):
        parser.error("--chart must end in .png or .svg.")

    def show() -> None:
        comparisons = [load(path) for path in args.results]
        print(*map(table, comparisons), summary(comparisons), sep="\n")
        if args.chart:
            draw_chart(comparisons, chart_file(args.chart, "--chart"))

    return exit_status(show)


if __name__ == "__main__":
    sys.exit(main())
