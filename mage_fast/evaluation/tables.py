"""An evaluation as two tables, each with a line for all tasks, each opponent, variant and control."""

from collections.abc import Iterator
from typing import Any, TypeAlias

Lines: TypeAlias = dict[str, dict[str, str]]  # by name, each with its cells by heading


def signed(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:+.{digits}f}"


def reward_lines(results: dict[str, Any]) -> Lines:
    lines = {name: _reward_cells(part) for name, part in _parts(results).items()}
    blank = {heading: "-" for cells in lines.values() for heading in cells}
    return {name: blank | cells for name, cells in lines.items()}


def success_lines(results: dict[str, Any]) -> Lines:
    return {name: _success_cells(part) for name, part in _parts(results).items()}


def findings(results: dict[str, Any]) -> Iterator[str]:
    for name, part in _environments(results).items():
        yield from (f"{name}. {gain}" for gain in _gains(part))
    yield from _gains(results)
    yield from _remarks(results)


def _gains(results: dict[str, Any]) -> Iterator[str]:
    for withheld, control in results["without"].items():
        if control["return_gain"] is None:  # no task was played both ways
            continue
        reward = f"{signed(control['return_gain'])} ± {_margin(control['return_gain_interval'])}"
        points = f"{100 * control['success_gain']:+.1f} ± {_margin(control['success_gain_interval'], 100, 1)}"
        k = len(control["success_by_episode"])
        yield f"Gain from {withheld}: {reward} in the last episode played, {points} points of pass@{k}."


def _remarks(results: dict[str, Any]) -> Iterator[str]:
    if (spread := results["diversity"]) and spread["samples"] > 1:
        yield (
            f"Diversity: {spread['distinct']:.1f} distinct trajectories in {spread['samples']} first "
            f"attempts at a task, or {spread['entropy_bits']:.2f} bits."
        )
    if info := results.get("info"):
        yield f"Means of info: {', '.join(f'{name} {value:.4g}' for name, value in info.items())}."
    if results["failed_trials"]:
        yield f"Left out: {results['failed_trials']} trials whose environment failed."
    if results["caveat"]:
        yield results["caveat"]


def _environments(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A mixture's, each with a whole evaluation of its own."""
    if "by_env" not in results:
        return {}
    return results["by_env"] | {f"{name} (held out)": part for name, part in results["held_out"].items()}


def _parts(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    if environments := _environments(results):
        return {"mixture": results} | {
            f" {env}: {name.strip()}" if number else env: part
            for env, whole in environments.items()
            for number, (name, part) in enumerate(_parts(whole).items())
        }
    return {
        "population" if results["by_opponent"] else "all tasks": results,
        **{f" {name}": part for name, part in results["by_opponent"].items()},
        **{f"{name} (held out)": part for name, part in (results["held_out"] | results["variants"]).items()},
        **{f"without {name}": part for name, part in results["without"].items()},
    }


def _reward_cells(part: dict[str, Any]) -> dict[str, str]:
    returns = part["return_by_episode"]
    cells = {
        "trials": str(part["trials"]),
        **{f"ep {number}": signed(returns[number - 1]) for number in _shown_episodes(len(returns))},
        "95%": _margin(part["return_interval_by_episode"][-1]),
        **{name: signed(value) for name, value in part["ceilings"].items()},
    }
    if part["by_seat"] and not part["ceilings"]:
        draws = part["draw_by_episode"][-1]
        cells["draws"] = "-" if draws is None else f"{draws:.0%}"
    return cells


def _success_cells(part: dict[str, Any]) -> dict[str, str]:
    shares, (low, high) = part["success_by_episode"], part["success_interval_by_episode"][-1]
    return {
        **{f"pass@{k}": f"{shares[k - 1]:.1%}" for k in _shown_episodes(len(shares))},
        "95%": f"{100 * low:.0f}-{high:.0%}",
        "invalid": f"{part['invalid_rate']:.1%}",
        "cut": f"{part['truncated_rate']:.1%}",
    }


def _shown_episodes(count: int) -> list[int]:
    """What fits a terminal. eval.json has them all."""
    return sorted({*range(1, min(count, 3) + 1), count})


def _margin(interval: list[float] | None, scale: float = 1, digits: int = 3) -> str:
    return "-" if interval is None else f"{scale * (interval[1] - interval[0]) / 2:.{digits}f}"
