"""Says why a run teaches the model little or nothing. Such runs otherwise end looking well."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from mage_fast.algorithms.reinforcement import advantage_unit
from mage_fast.records import ImitationStats, RewardStats
from mage_fast.run.curve import STRETCH, Curve
from mage_fast.run.loop import Iteration
from mage_fast.settings.config import as_flag
from mage_fast.settings.resolved import Settings
from mage_fast.update.learner import decay

_LARGE_GAP = {torch.float32: 0.01, torch.bfloat16: 0.1}  # well above what rounding alone gives
_MOST = 0.9
_LASTING = 5  # iterations in a row, which luck does not explain
_LONGEST_DIP = 20  # a run often recovers from a shorter one
_LONGEST_PLATEAU = 200  # a run that ends well may be flat for half as long


class Diagnosis:
    def __init__(self, settings: Settings, dtype: torch.dtype, earlier: Iterable[dict[str, Any]]) -> None:
        """`earlier` are the lines of metrics.jsonl, if the run resumes."""
        self._settings, self._largest_gap = settings, _LARGE_GAP[dtype]
        self._streaks: Counter[str] = Counter()
        self._has_collapsed = self._is_explained = False
        self._has_had_advantages = False
        self._unit = self._size = 1.0  # of the last iteration: that of --exploration, and of the advantages
        trial = settings.rollout
        self._curve = Curve(trial.stop_on_success, trial.memory != "none" and trial.episodes > 1)
        for line in earlier:
            self._curve.add(line)
            self._has_had_advantages = True  # for all that the lines tell

    def warnings(self, ended: Iteration) -> Iterator[str]:
        """A text may come again, unless it has figures in it."""
        yield from self._faults(ended)
        settings, play = self._settings, ended.metrics.play
        self._streaks = Counter({text: self._streaks[text] + 1 for text in self._symptoms(ended)})
        trained = settings.run.iterations - settings.algorithm.update.warmup_iterations
        yield from (
            text for text, streak in self._streaks.items() if streak >= min(max(trained, 2), _LASTING)
        )
        if isinstance(play, RewardStats):
            self._unit = self._size = advantage_unit(settings.algorithm, play)
            advantages = [credited.advantage for credited in ended.rows]
            self._has_had_advantages |= any(advantages)
            if settings.algorithm.advantage and any(advantages):  # which may have a scale of its own
                self._size = math.hypot(*advantages) / len(advantages) ** 0.5
            yield from self.of_the_curve(ended.metrics.line())

    def of_the_curve(self, line: dict[str, Any]) -> Iterator[str]:
        """A collapse, and the likeliest reason for a curve that does not rise."""
        update, curve, iteration = self._settings.algorithm.update, self._curve, line["iteration"]
        curve.add(line)
        is_last = iteration == self._settings.run.iterations
        may_fall = self._has_collapsed or self._settings.algorithm.league  # whose snapshots get stronger too
        if not may_fall and (fall := curve.fall(_LASTING if is_last else _LONGEST_DIP)):
            self._has_collapsed = self._is_explained = True
            yield (
                f"the policy has collapsed: its result fell from {fall[0]:.3g} to {fall[1]:.3g} by iteration "
                f"{iteration}. Lower --lr from {update.lr:g}, or let it fall with --decay-iterations; "
                "--eval-every keeps the best model"
            )
        if self._streaks or self._is_explained or curve.length < (2 if is_last else STRETCH):
            return
        if reason := self._no_signal():
            yield self._no_exploring() or reason
        elif reason := self._why_stuck(iteration, is_last):
            self._is_explained = True
            yield reason

    def _faults(self, ended: Iteration) -> Iterator[str]:
        """Once is enough for these, as they are no matter of luck."""
        settings, update, play = self._settings, ended.metrics.update, ended.metrics.play
        if ended.metrics.faults.overflowed_trials:
            yield f"some trials were cut short by --max-context-tokens {settings.rollout.max_context_tokens}"
        if update.skipped_steps:
            yield "a step was skipped, because its gradient was not finite"
        if update.logprob_gap > (limit := self._largest_gap):
            yield f"the sampler's and the trainer's log-probs differ by more than {limit}: see logprob_gap"
        if isinstance(play, ImitationStats) and play.unusable_expert_rows:
            yield "some expert replies were left out: the environment refused them, or a limit cut them"
        if update.warm_up and settings.run.iterations <= (
            span := settings.algorithm.update.warmup_iterations
        ):
            yield f"rewards go unused: the run ends within --warmup-iterations {span}"

    def _symptoms(self, ended: Iteration) -> Iterator[str]:
        """Of one iteration. They count if they last."""
        update, faults = ended.metrics.update, ended.metrics.faults
        if isinstance(ended.metrics.play, ImitationStats):
            if max(faults.invalid_rate, faults.truncated_rate) > _MOST:
                yield (
                    f"over {_MOST:.0%} of the agent's replies were invalid or cut short, "
                    "so they teach little: start from an sft run, or raise --max-reply-tokens"
                )
        elif update.warm_up:
            return
        elif 2 * faults.overflowed_trials > len(ended.trials):  # the last row of each counts as invalid
            yield "most trials ran out of context before their end: raise --max-context-tokens"
        elif not update.sampled_tokens:
            yield "nothing is being learned: the model had no token to choose"
        elif faults.invalid_rate > _MOST:
            yield (
                f"little is being learned about the task: over {_MOST:.0%} of replies were invalid; try "
                "--actions choice, with --reasoning-tokens if it should reason, or raise --max-reply-tokens"
            )

    def _why_stuck(self, iteration: int, is_last: bool) -> str | None:
        curve, update = self._curve, self._settings.algorithm.update
        is_due = (
            curve.length >= STRETCH if is_last else curve.length >= 3 * STRETCH and not curve.length % STRETCH
        )
        if not is_due:
            return None
        if (reason := self._drowning(iteration)) or not curve.is_stuck():
            return reason
        if reason := self._no_exploring():
            return reason
        if self._settings.algorithm.league or curve.length < (2 * STRETCH if is_last else _LONGEST_PLATEAU):
            return None
        return (
            f"the curve is flat: by iteration {iteration} the last episode is not getting better. Raise "
            f"--iterations and --decay-iterations, or --groups, or try another --lr than {update.lr:g}"
        )

    def _no_signal(self) -> str | None:
        if hook := self._settings.algorithm.advantage:  # which need not use the rewards
            return None if self._has_had_advantages else f"no signal yet: every advantage from {hook} was 0"
        if not self._curve.rewards_have_differed:
            paid = (
                "signal yet: every reward was the same"
                if self._curve.lately().first_return
                else "reward yet: every reward was 0"
            )
            return (
                f"no {paid}, so no trial beats another. Try more trials with "
                "--groups, more --max-turns, an easier task, or a start from --algo sft"
            )
        if not self._has_had_advantages:
            return (
                "no signal yet: the trials of each group scored the same. Raise --group-size or --max-turns"
            )
        return None

    def _no_exploring(self) -> str | None:
        lately, update = self._curve.lately(), self._settings.algorithm.update
        if not (lately.entropy_share < 1 - _MOST or lately.entropy < 0.02):
            return None
        bonus = "--exploration" if update.exploration else "--entropy-coef"
        warm_up = ", or start with more --warmup-iterations" * (self._settings.rollout.actions == "choice")
        return (
            "the policy never explores: it nearly always gives the same reply, so it finds no better one. "
            f"Raise {bonus} or --temperature{warm_up}"
        )

    def _drowning(self, iteration: int) -> str | None:
        update, share = self._settings.algorithm.update, self._curve.lately().entropy_share
        bonuses = {"entropy_coef": update.entropy_coef, "exploration": update.exploration * self._unit}
        bonus = sum(bonuses.values()) * decay(update, iteration) / self._size
        if not (bonus >= 1 and share > _MOST):
            return None
        name = max(bonuses, key=bonuses.__getitem__)
        instead = ", or leave it out to have one that follows the rewards' size" * (name == "entropy_coef")
        return (
            f"the entropy bonus drowns the reward: it is {bonus:.2g} times as large, and keeps "
            f"the policy at random. Lower {as_flag(name, getattr(update, name))}{instead}"
        )
