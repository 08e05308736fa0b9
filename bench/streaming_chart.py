"""Draws `streaming.py --sweep`: streaming_chart.py OUT.svg RESULTS.json. It needs matplotlib."""

import json
import sys
from pathlib import Path

from chart import OTHERS, OURS, write
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


def main(out: str, path: str) -> None:
    results = json.loads(Path(path).read_text())
    figure = Figure(figsize=(7.5, 2.8), layout="constrained")
    for plot, (case, result) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        shares = [row["share"] for row in result["ours"]]
        for key, label, style in (("limit", "the limit", "k:"), ("seconds", "tensorlift", "o-")):
            rates = [1 / row[key] for row in result["ours"]]
            plot.plot(
                shares, rates, style, label=label, **({"c": OURS} if key == "seconds" else {})
            )
        for (peer, seconds), style in zip(result["peers"].items(), ("-", "--"), strict=False):
            plot.axhline(1 / seconds, color=OTHERS, linestyle=style, label=peer)
        tokens = f"{result['tokens']} token{'s' * (result['tokens'] > 1)}"
        plot.set_title(f"Where {case} dominates: {tokens}", loc="left", fontsize=10)
        plot.set(xlabel="Budget, as a share of the model", ylabel="Passes a second", xlim=(0, 1))
        plot.set_ylim(0, 1.1 * plot.get_ylim()[1])
        plot.xaxis.set_major_formatter(PercentFormatter(1))
        plot.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, fontsize=8)
    write(figure, out)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
