"""Draws the iteration benchmarks: python -m bench.chart RESULTS.json PICTURE.png"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from bench.results import read_results
from mage_fast.base.errors import UsageError, run_command


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = read_results(arguments.results)
    races = {name: race for name, race in results["races"].items() if name.startswith("iteration")}
    if not races:
        raise UsageError(f"{arguments.results} holds no iteration benchmark")

    figure = Figure(figsize=(8, 1.2 * len(races) + 0.6), layout="constrained")
    for axes, (name, race) in zip(
        figure.subplots(len(races), squeeze=False)[:, 0], races.items(), strict=True
    ):
        timed = {who: result for who, result in race["contenders"].items() if "seconds" in result}
        colours = ["#1f6fb2" if who.startswith("mage_fast") else "#b0b0b0" for who in timed]
        bars = axes.barh(list(timed), [result["seconds"] for result in timed.values()], color=colours)
        labels = [
            f"{result['seconds']:,.{int(result['seconds'] < 10)}f} s"
            + (f"  ({result['ratio']:.1f}x)" if result["ratio"] != 1 else "")
            for result in timed.values()
        ]
        axes.bar_label(bars, labels, padding=4)
        axes.set_title(name.partition(": ")[2], loc="left", fontweight="bold", fontsize=10)
        axes.set(xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(
        f"One iteration in {results['precision']}: {results['model']}\n{results['hardware']}", fontsize=10
    )
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    run_command(main)
