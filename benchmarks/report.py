"""A comparison's results as a Markdown table and as a chart."""

from __future__ import annotations

from pathlib import Path
from statistics import median
from typing import Any

OURS = "minivllm"
COLORS = {
    OURS: "#d55e00",
    "openvino": "#0072b2",
    "llama.cpp": "#009e73",
    "vllm": "#56b4e9",
    "transformers": "#999999",
}


def table(results: dict[str, Any]) -> str:
    """`results["rates"][workload][engine]` lists the tokens per second of each run."""
    rates, ceilings, machine = results["rates"], results["ceilings"], results["machine"]
    rows = [["", *rates], ["---", *["---:"] * len(rates)]]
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
            f"{_setting(results)}. Tokens per second: best (median) of {results['repeats']}.",
            "",
            *["| " + " | ".join(row) + " |" for row in rows],
            "",
            f"The machine's peaks: {', '.join([str(machine['read_gb_s']) + ' GB/s', *peaks])}.",
            "",
        ]
    )


def draw_chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rates, engines = results["rates"], list(results["engines"])
    size = max(8, 1 + 2.6 * len(rates)), 1.6 + 0.4 * len(engines)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(rates), sharey=True, squeeze=False)[0]
    for panel, (workload, runs) in zip(panels, rates.items(), strict=True):
        best = [max(runs[engine]) for engine in engines]
        bars = panel.barh(engines, best, color=[COLORS[engine] for engine in engines])
        panel.bar_label(bars, fmt="{:,.0f}", padding=4)
        panel.plot([median(runs[engine]) for engine in engines], engines, "|", color="black")
        if ceiling := results["ceilings"][workload]:
            panel.axvline(ceiling, color="gray", linestyle="--", linewidth=1)
        panel.set(title=workload, xlim=(0, max(1.25 * max(best), 1.05 * (ceiling or 0))))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(_setting(results), fontsize=10)
    legend = f"bar: best of {results['repeats']}; tick: median; dashes: the machine's ceiling"
    figure.supxlabel(f"Tokens per second ({legend})", fontsize=9)
    figure.savefig(path, dpi=150)


def _ratios(runs: dict[str, list[float]], peers: list[str]) -> str:
    best = max(runs[OURS]) / max(max(runs[peer]) for peer in peers)
    typical = median(runs[OURS]) / max(median(runs[peer]) for peer in peers)
    return f"{best:.2f}× ({typical:.2f}×)"


def _setting(results: dict[str, Any]) -> str:
    machine, limit = results["machine"], ", AVX2 only" if results["avx2"] else ""
    return (
        f"{results['model']} in {results['precision']}, "
        f"{machine['threads']} threads of {machine['processor']}{limit}"
    )
