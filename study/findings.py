"""The study's tables and curves, over the seeds."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from study.jobs import results_file, run_folder
from study.plan import Experiment, Reading

_POINTS = 25  # on a curve; each is the mean of a stretch of iterations


def table(experiment: Experiment, seeds: Sequence[int], out: Path) -> str:
    """In Markdown."""
    lines = [[experiment.title, *experiment.columns], ["---"] * (len(experiment.columns) + 1)]
    for run in experiment.runs:
        results = [json.loads(results_file(out, seed, run).read_text()) for seed in seeds]
        lines.append([run.label, *(_cell(list(map(read, results))) for read in experiment.columns.values())])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(readings: list[float | None]) -> str:
    values = [value for value in readings if value is not None]
    return f"{fmean(values):z.3f} ± {stdev(values):.3f}" if values else ""


def draw_curves(experiments: Sequence[Experiment], seeds: Sequence[int], out: Path) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    for place, experiment in enumerate(experiments, start=1):
        _draw(figure.add_subplot(2, (len(experiments) + 1) // 2, place), experiment, seeds, out)
    figure.suptitle("On the training tasks, at temperature 1: the mean of the seeds, and their range")
    return figure


def _draw(axes: Axes, experiment: Experiment, seeds: Sequence[int], out: Path) -> None:
    name, read = experiment.curve
    for run in experiment.runs:
        values = np.array([_series(run_folder(out, seed, run.name), read) for seed in seeds], dtype=float)
        if np.isnan(values).all():
            continue
        stretches = np.array_split(np.arange(values.shape[1]), min(_POINTS, values.shape[1]))
        iterations = [stretch.mean() + 1 for stretch in stretches]
        points = np.array([values[:, stretch].mean(axis=1) for stretch in stretches])
        (line,) = axes.plot(iterations, points.mean(axis=1), label=run.label)
        low, high = points.min(axis=1), points.max(axis=1)
        axes.fill_between(iterations, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    for ceiling in experiment.ceilings:
        axes.axhline(ceiling, color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="iteration", ylabel=name)
    axes.set_title(experiment.title, loc="left", fontweight="bold", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def _series(folder: Path, read: Reading) -> list[float | None]:
    return [read(json.loads(line)) for line in (folder / "metrics.jsonl").read_text().splitlines()]
