"""Times ours beside its rivals, taking turns, so that a machine's drift falls on them all."""

import importlib.util
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import torch

from bench.measure import PeakMemory, Rates, machine_rates, now
from bench.setting import Setting
from mage_fast.base.errors import UsageError

OURS = "mage_fast"


class Work(NamedTuple):
    """What is done, and the least that it must cost."""

    tokens: int
    flops: float = 0.0
    bytes: float = 0.0

    def floor(self, rates: Rates) -> float:
        return max(self.flops / rates.flops, self.bytes / rates.bytes)


class Phases(dict[str, float]):
    """Seconds by phase. A run that returns these is timed by their sum."""

    planned_bytes: float | None = None  # the memory plan's estimate of its tensors, at their worst


Run = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[
        [], Run
    ]  # builds and warms up, afresh for each round: two trainers may not fit together
    skipped: str | None = None  # the reason
    work: Work | None = None  # if not the race's
    is_a_program: bool = False  # whose memory this process cannot see


def kernel(name: str, run: Run, skipped: str | None = None, work: Work | None = None) -> Contender:
    def prepare() -> Run:
        run()
        return run

    return Contender(name, prepare, skipped, work)


def unless_installed(module: str) -> str | None:
    return None if importlib.util.find_spec(module) else f"{module} is not installed"


def unless_on_path(program: str) -> str | None:
    return None if shutil.which(program) else f"{program} is not on the PATH"


@dataclass
class _Lane:
    contender: Contender
    on_gpu: bool
    skipped: str | None
    rounds: list[Phases] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)

    def prepare(self) -> None:
        self._memory = PeakMemory(self.on_gpu)
        self._run = self.contender.prepare()

    def run(self) -> None:
        started = now()
        result = self._run()
        seconds = now() - started
        self.rounds.append(result if isinstance(result, Phases) else Phases(all=seconds))

    def finish(self) -> None:
        del self._run
        if (peak := self._memory.bytes()) is not None and not self.contender.is_a_program:
            self.peaks.append(peak)

    def play_round(self) -> None:
        try:
            if not self.skipped:
                self.prepare()
                self.run()
                self.finish()
        except (torch.OutOfMemoryError, UsageError) as error:
            if "out of memory" not in str(error):
                raise
            self.skipped = "out of memory"
            vars(self).pop("_run", None)

    def result(self, work: Work, rates: Rates) -> dict[str, Any]:
        if self.skipped:
            return {"skipped": self.skipped}
        times = [sum(phases.values()) for phases in self.rounds]
        seconds, work = median(times), self.contender.work or work
        return {
            "seconds": seconds,
            "range": [min(times), max(times)],
            "phases": {
                name: median(p[name] for p in self.rounds) for name in self.rounds[0] if name != "all"
            },
            "tokens_per_second": work.tokens / seconds,
            "peak_bytes": max(self.peaks, default=None),
            "planned_bytes": self.rounds[0].planned_bytes,
            "share_of_floor": work.floor(rates) / seconds or None,
        }


def run_race(
    benchmark: Any, setting: Setting, contenders: Sequence[Contender], work: Work, rounds: int
) -> dict[str, Any]:
    """The first contender is ours, and the one that pytest-benchmark times. Ratios are to its time."""
    ours, *rivals = lanes = [_Lane(contender, setting.on_gpu, contender.skipped) for contender in contenders]
    samples: list[Rates] = []
    rounds = setting.rounds(rounds)

    def sample_rates() -> None:
        """A shared machine's speed swings from second to second, so a long, lone round gets more samples."""
        samples.extend(
            machine_rates(setting) for _ in range(3 if (setting.size, rounds) == ("full", 1) else 1)
        )

    def before_ours() -> None:
        for rival in rivals:
            rival.play_round()
        if len(samples) < 3:  # a kernel's many short rounds need no more
            sample_rates()
        ours.prepare()

    benchmark.pedantic(ours.run, setup=before_ours, teardown=ours.finish, rounds=rounds)
    sample_rates()
    rates = Rates(*map(median, zip(*samples, strict=True)))
    results = {lane.contender.name: lane.result(work, rates) for lane in lanes}
    for result in results.values():
        if "seconds" in result:
            result["ratio"] = result["seconds"] / results[ours.contender.name]["seconds"]
    spread = {"flops_range": [min(samples).flops, max(samples).flops]}
    return {"rounds": rounds, "rates": rates._asdict() | spread, "contenders": results}
