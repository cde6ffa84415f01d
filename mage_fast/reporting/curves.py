"""Which of the runs' metrics the page draws."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, TypeAlias

from mage_fast.records import SNAPSHOT
from mage_fast.reporting.chart import Chart, Line, lay_out
from mage_fast.store.reading import StoredRun

_MAX_POINTS, _MAX_INFO_CHARTS, _COLOURS = 120, 16, 8
_Reading: TypeAlias = Callable[[dict[str, Any]], float | None]
_PLAIN = {
    "Agreement with the expert": {"": "agreement"},
    "Discriminator's loss": {"": "discriminator_loss"},
    "Loss": {"": "loss"},
    "Entropy": {"": "entropy"},
    "Share of tokens clipped": {"": "clip_fraction"},
    "KL from the initial model": {"": "kl"},
    "Log-prob gap, sampler to trainer": {"": "logprob_gap"},
    "Gradient norm, before clipping": {"": "grad_norm"},
    "Share of replies": {"invalid": "invalid_rate", "cut short": "truncated_rate"},
    "Seconds per phase": {"rollout": "rollout_seconds", "update": "update_seconds"},
    "Tokens": {"in flat rows": "flat_tokens", "distinct": "unique_tokens"},
}


def charts(runs: Sequence[StoredRun]) -> Iterator[Chart]:
    """One run's lines differ in colour. Among several, colour is the run and dashes are the line."""

    def chart(
        title: str, readings: dict[str, _Reading], levels: dict[str, float], of_validations: bool = False
    ) -> Iterator[Chart]:
        lines = [
            Line(label, *((place, 0) if len(runs) == 1 else (number, place)), points)
            for number, run in enumerate(runs)
            for place, (label, read) in enumerate(readings.items())
            if (points := _points(run.validations if of_validations else run.metrics, read))
        ]
        if lines:
            yield lay_out(title, lines, levels)

    for title, key, label, of_validations in (
        ("Return", "return_by_episode", "episode {}", False),
        ("Return in validation", "return_by_episode", "episode {}", True),
        ("Wins", "success_by_episode", "pass@{}", False),
        ("Wins in validation", "success_by_episode", "pass@{}", True),
    ):
        firsts = [line for run in runs for line in (run.validations if of_validations else run.metrics)[:1]]
        count = max((len(line.get(key, ())) for line in firsts), default=0)
        each = {label.format(n + 1): _episode(key, n) for n in range(count)}
        readings = each if len(runs) == 1 else {"last episode": _episode(key, -1)}
        levels = _shared_ceilings(firsts) if key == "return_by_episode" else {}
        yield from chart(title, readings, levels, of_validations)
    for name in list(_names(runs, "return_by_env"))[:_MAX_INFO_CHARTS]:  # apart, as their units differ
        yield from chart(f"Last episode's return in {name}", {"": _named("return_by_env", name)}, {})
    met = _names(runs, "return_by_opponent")
    snapshots = [name for name in met if _is_snapshot(name)]
    opponents = {name: _named("return_by_opponent", name) for name in sorted(met.keys() - snapshots)}
    opponents |= {"snapshots": _mean_against_snapshots} if snapshots else {}
    if len(runs) == 1:
        yield from chart("Last episode's return, by opponent", opponents, {})
        spread = snapshots[:: -(-len(snapshots) // _COLOURS) or 1]
        each_one = {name: _named("return_by_opponent", name) for name in spread}
        yield from chart("Last episode's return, by snapshot", each_one, {})
    else:
        for name, reading in list(opponents.items())[:_MAX_INFO_CHARTS]:
            yield from chart(f"Last episode's return against {name}", {"": reading}, {})
    for name in sorted(_names(runs, "info"))[:_MAX_INFO_CHARTS]:
        yield from chart(f"Info: {name}", {"": _named("info", name)}, {})
    for title, keys in _PLAIN.items():
        has_kl = any(run.settings.get("kl_coef") or run.settings.get("prose_kl") for run in runs)
        if keys != {"": "kl"} or has_kl:  # else it is not measured
            yield from chart(title, {label: _metric(key) for label, key in keys.items()}, {})


def _names(runs: Sequence[StoredRun], key: str) -> dict[str, None]:
    """In the order in which they first come up."""
    return dict.fromkeys(name for run in runs for line in run.metrics for name in line.get(key, ()))


def _is_snapshot(opponent: str) -> bool:
    return opponent.rpartition(": ")[2].startswith(SNAPSHOT)  # a mixture puts the game's name first


def _mean_against_snapshots(line: dict[str, Any]) -> float | None:
    returns = [value for name, value in line.get("return_by_opponent", {}).items() if _is_snapshot(name)]
    return fmean(returns) if returns else None


def _metric(key: str) -> _Reading:
    return lambda line: line.get(key)


def _episode(key: str, number: int) -> _Reading:
    return lambda line: values[number] if len(values := line.get(key, ())) > max(number, 0) else None


def _named(key: str, name: str) -> _Reading:
    return lambda line: line.get(key, {}).get(name)


def _shared_ceilings(firsts: Sequence[dict[str, Any]]) -> dict[str, float]:
    """None if the runs' differ. A single-episode run's optimum is its memoryless ceiling, and is left out."""
    known = [line.get("ceilings", {}) for line in firsts]
    known = [each for each in known if len(set(each.values())) == len(each) > 0] or known
    return known[0] if known and all(each == known[0] for each in known) else {}


def _points(lines: Sequence[dict[str, Any]], read: _Reading) -> list[tuple[float, float]]:
    """In a long run, each point is the mean of a stretch of iterations."""
    pairs = [(line["iteration"], y) for line in lines if (y := read(line)) is not None and math.isfinite(y)]
    width = math.ceil(len(pairs) / _MAX_POINTS) or 1
    stretches = (pairs[first : first + width] for first in range(0, len(pairs), width))
    return [(fmean(x for x, _ in stretch), fmean(y for _, y in stretch)) for stretch in stretches]
