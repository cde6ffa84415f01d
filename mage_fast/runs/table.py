"""An evaluation as a table: a line for the population, and one for each opponent."""

from typing import Any

from rich import box
from rich.table import Table


def signed(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:+.{digits}f}"


def evaluation_table(results: dict[str, Any]) -> Table:
    lines = {
        "population" if results["by_opponent"] else "all tasks": results,
        **{f" {name}": part for name, part in results["by_opponent"].items()},
        **{f"{name} (held out)": part for name, part in results["held_out"].items()},
    }
    table = Table("opponent", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in _cells(results):
        table.add_column(heading, justify="right")
    for name, part in lines.items():
        table.add_row(name, *_cells(part).values(), style="bold" if part is results else None)
    return table


def _cells(part: dict[str, Any]) -> dict[str, str]:
    """By heading. Where the best reward is known, it says more than a share of wins."""
    returns, interval = part["return_by_episode"], part["return_interval_by_episode"][-1]
    cells = {
        "trials": str(part["trials"]),
        **{f"ep {number}": signed(value) for number, value in enumerate(returns, start=1)},
        "95%": "-" if interval is None else f"{(interval[1] - interval[0]) / 2:.3f}",
    }
    if part["ceilings"]:
        return cells | {name: signed(value) for name, value in part["ceilings"].items()}
    cells[f"pass@{len(returns)}"] = f"{part['success_by_episode'][-1]:.0%}"
    if part["by_seat"]:
        draws = part["draw_by_episode"][-1]
        cells["draws"] = "-" if draws is None else f"{draws:.0%}"
    return cells
