"""Draws the results of run.py: chart.py OUT.svg RESULTS.json... It needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

OURS, OTHERS, CEILING = "#1f6fb2", "#a9b0b7", "#e3e6e8"


def main(out: str, *results: str) -> None:
    panels: dict[str, dict[str, float]] = {}
    for path in results:
        for row in json.loads(Path(path).read_text())["results"]:
            if "seconds" in row:
                title = "{workload} to {device}, {cache}".format_map(row)
                panels.setdefault(title, {})[row["loader"]] = row["seconds"]
    heights = [len(times) + 1.5 for times in panels.values()]
    figure = Figure(figsize=(7.5, 0.24 * sum(heights)), layout="constrained")
    plots = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (title, times) in zip(plots, panels.items(), strict=True):
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = [
            OURS if name.startswith("tensorlift") else CEILING if name == "ceiling" else OTHERS
            for name in names
        ]
        bars = plot.barh(names, [times[name] for name in names], color=colours)
        plot.bar_label(bars, fmt="%.3f s", padding=3, fontsize=8)
        plot.set_title(f"{title}: shorter is better", loc="left", fontsize=10)
        plot.margins(x=0.12, y=0.01)
        plot.tick_params(labelsize=8, length=0, labelbottom=False)
        plot.spines[:].set_visible(False)
    write(figure, out)


def write(figure: Figure, out: str) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorlift"}):
        figure.savefig(out, metadata={"Date": None} if out.endswith(".svg") else None)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
