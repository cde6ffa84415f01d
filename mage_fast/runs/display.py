"""What a command prints: live bars on a terminal, and plain lines that also suit a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from mage_fast.runs.agent import Agent

_SECONDS_BETWEEN_LINES = 3.0
_PIPED_WIDTH = 200  # rich would squeeze a table into 80 columns


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        if not self._console.is_terminal:
            self._console.width = _PIPED_WIDTH
        self._errors = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._bars = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            "trials",
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._bar = self._bars.add_task("")
        self._warned: set[str] = set()
        self._started = self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        self._console.print(text)

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            console = (
                self._console if self._bars.live.is_started else self._errors
            )  # above the bar, not in it
            console.print(f"warning: {text}", style="yellow")

    def introduce(self, agent: Agent, out: Path | None) -> None:
        config, policy = agent.config, agent.model.policy
        size = sum(parameter.numel() for parameter in policy.parameters()) / 1e6
        self.say(f"Model    {config.model} ({size:,.1f}M parameters) on {policy.device}")
        self.say(
            f"Task     {config.env}: {config.episodes} episodes, memory {config.memory}, {config.actions} actions"
        )
        self.say(f"Kernels  {agent.kernels.description}")
        if out is not None:
            self.say(f"Folder   {out}")
        if agent.kernels.fallback_reason:
            self.warn_once(f"running on the slower reference kernels: {agent.kernels.fallback_reason}")

    @contextmanager
    def progress(self) -> Iterator[None]:
        if not self._console.is_terminal:
            yield
            return
        with self._bars:
            yield

    def phase(self, name: str, trials: int) -> Callable[[], None]:
        """Restarts the bar, and returns what to call when a trial ends."""
        self._bars.update(self._bar, description=escape(name), total=trials, completed=0)
        return lambda: self._bars.advance(self._bar)

    def iteration(self, metrics: dict[str, Any], iterations: int) -> None:
        now, done = time.monotonic(), metrics["iteration"]
        if 1 < done < iterations and now - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        self._last_line = now
        returns = " ".join(_signed(value, 2) for value in metrics["return_by_episode"])
        left = (now - self._started) / done * (iterations - done)
        self.say(
            f"{done:>{len(str(iterations))}}/{iterations}  return {returns}  entropy {metrics['entropy']:.2f}  "
            f"tokens {metrics['unique_tokens']:,} of {metrics['flat_tokens']:,}  {left // 60:.0f}:{int(left % 60):02} left"
        )

    def evaluation(self, results: dict[str, Any]) -> None:
        lines = {
            "population" if results["by_opponent"] else "all tasks": results,
            **{f" {name}": part for name, part in results["by_opponent"].items()},
            **{f"{name} (held out)": part for name, part in results["held_out"].items()},
        }
        episodes = len(results["return_by_episode"])
        has_draws = any(part["draw_by_episode"][-1] for part in lines.values())
        headings = ["trials", *(f"ep {n + 1}" for n in range(episodes)), "95%"]
        headings += [*results["ceilings"]] or [f"pass@{episodes}", *["draws"] * has_draws]
        table = Table("opponent", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in headings:
            table.add_column(heading, justify="right")
        for name, part in lines.items():
            interval = part["return_interval_by_episode"][-1]
            cells = [str(part["trials"]), *(_signed(value, 3) for value in part["return_by_episode"])]
            cells.append("-" if interval is None else f"{(interval[1] - interval[0]) / 2:.3f}")
            shares = [part["success_by_episode"][-1], *[part["draw_by_episode"][-1] or 0] * has_draws]
            cells += [_signed(value, 3) for value in part["ceilings"].values()] or [
                f"{s:.0%}" for s in shares
            ]
            table.add_row(name, *cells, style="bold" if part is results else None)
        self.say("\nMean reward per episode, and the last one's 95% margin")
        self._console.print(table, soft_wrap=False)
        if results["ceilings"]:
            self.say("The ceilings are for the last episode, and a player tuned to that line's opponents.")
        if results["invalid_rate"] or results["overflowed_trials"]:
            self.say(
                f"Invalid rows: {results['invalid_rate']:.0%}. Trials out of context: {results['overflowed_trials']}."
            )


def _signed(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:+.{digits}f}"
