"""The plot of `bench sweep`: latency against throughput, with a panel for each goal."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

from minivllm.output_file import OutputFile
from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench.report import METRICS

_TITLE = "Plot of minivllm bench sweep"  # metadata that marks a file as safe to overwrite


class Plot:
    """Created before the sweep, so that a bad path or a missing library fails early."""

    def __init__(self, path: str) -> None:
        if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ConfigError(f"--plot must end in .png, .svg or .pdf, got {path!r}.")
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ConfigError(
                "--plot needs matplotlib. Run: pip install 'minivllm[plot]'"
            ) from error
        self._figure, self._format = Figure(layout="constrained"), Path(path).suffix[1:].lower()
        self._output = OutputFile(path, "--plot", _TITLE.encode(), make_folder=True)

    def draw(
        self,
        runs: list[dict[str, Any]],
        best: dict[str, Any] | None,
        goals: dict[str, float],
        attainment: float,
    ) -> None:
        runs = [run for run in runs if run["completed"]]
        speeds = [run["output_throughput"] for run in runs]
        self._figure.set_size_inches(1 + 5 * len(goals), 4.5)
        panels = self._figure.subplots(1, len(goals), squeeze=False)[0]
        for axes, (name, limit) in zip(panels, goals.items(), strict=True):
            times = [run[f"p{attainment:g}_{name}_ms"] for run in runs]
            medians = [run[f"median_{name}_ms"] for run in runs]
            axes.plot(speeds, times, color="tab:blue", label=f"p{attainment:g}")
            axes.plot(speeds, medians, ".-", color="silver", label="median", zorder=1)
            axes.axhline(limit, color="tab:orange", linestyle="--", label=f"goal, {limit:g} ms")
            for marker, color, met in (("o", "tab:blue", True), ("X", "tab:red", False)):
                if own := [i for i, run in enumerate(runs) if run["meets_goal"] == met]:
                    points = [speeds[i] for i in own], [times[i] for i in own]
                    label = "a rate that passed" if met else "a rate that failed"
                    axes.scatter(*points, marker=marker, color=color, label=label, zorder=3)
            for run, point in zip(runs, zip(speeds, times, strict=True), strict=True):
                label, style = f"{run['request_rate']:.3g}/s", {"ha": "right", "fontsize": 8}
                axes.annotate(label, point, (-5, 3), textcoords="offset points", **style)
            axes.set(title=METRICS[name], xlabel="Output tokens per second", ylabel="Milliseconds")
            axes.set(xlim=(0, 1.05 * max(speeds)), ylim=(0, 1.1 * max(limit, *times, *medians)))
            axes.grid(alpha=0.3)
            axes.legend(fontsize=8)
        verdict = f"up to {best['request_rate']:.3g} requests/s" if best else "at no rate"
        title = f"{Path(runs[0]['model_id']).name} meets the goal {verdict}"
        self._figure.suptitle(title, parse_math=False)
        image = io.BytesIO()
        self._figure.savefig(image, format=self._format, dpi=120, metadata={"Title": _TITLE})
        self._output.write(image.getvalue())
        print(f"Saved the plot in {self._output.path}")
