"""Compares a run's ratios with the baseline's, and exits with status 1 on a regression.

Seconds differ from one machine to the next. Ratios to a rival, or to the floor, of the same run differ less.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.results import LATEST, read_results
from mage_fast.base.errors import UsageError, run_command

BASELINE = Path(__file__).parent / "baseline.json"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.compare", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=LATEST)
    parser.add_argument("--baseline", type=Path, default=BASELINE)
    parser.add_argument(
        "--tolerance", type=float, default=0.25, help="the share that a ratio may lose [0.25]"
    )
    arguments = parser.parse_args(argv)
    new, old = read_results(arguments.results), read_results(arguments.baseline)
    for key in ("size", "device", "precision", "model"):
        if new[key] != old[key]:
            raise UsageError(f"the results' {key} is {new[key]}, and the baseline's is {old[key]}")
    before, after = dict(_ratios(old)), dict(_ratios(new))
    shared = [name for name in before if name in after]
    if not shared:
        raise UsageError("the results and the baseline have no benchmark in common")
    worse = [name for name in shared if after[name] < (1 - arguments.tolerance) * before[name]]
    for name in before:
        outcome = f"{after[name]:8.2f}{'  WORSE' * (name in worse)}" if name in after else "  not run"
        print(f"{name:84}{before[name]:8.2f} ->{outcome}")
    if new["hardware"] != old["hardware"]:
        print(f"The baseline is from other hardware: {old['hardware']}")
    print(f"{len(worse)} of {len(shared)} ratios are worse by more than {arguments.tolerance:.0%}")
    if worse:
        sys.exit(1)


def _ratios(results: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Higher is better in each."""
    for name, race in results["races"].items():
        (_, ours), *others = race["contenders"].items()
        if ours["share_of_floor"]:
            yield f"{name}, share of the floor", ours["share_of_floor"]
        for other, result in others:
            if name.startswith("growth") and result.get(
                "share_of_floor"
            ):  # ours too, so slower is not better
                yield f"{name}, {other}, share of the floor", result["share_of_floor"]
            elif "ratio" in result:
                yield f"{name}, against {other}", result["ratio"]


if __name__ == "__main__":
    run_command(main)
