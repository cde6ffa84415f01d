"""Says why an iteration taught the model little or nothing. Such runs otherwise end looking well."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mage_fast.credit.advantages import CreditedRow
from mage_fast.settings.config import Config
from mage_fast.trials.records import Trial

_LARGE_GAP = {torch.float32: 0.01, torch.bfloat16: 0.1}  # well above what rounding alone gives
_MOSTLY_INVALID = 0.9


def diagnose(
    metrics: dict[str, Any],
    trials: Sequence[Trial],
    rows: Sequence[CreditedRow],
    config: Config,
    dtype: torch.dtype,
) -> Iterator[str]:
    if metrics["overflowed_trials"]:
        yield f"some trials were cut short by --max-context-tokens {config.max_context_tokens}"
    if metrics["skipped_steps"]:
        yield "a step was skipped, because its gradient was not finite"
    if metrics["logprob_gap"] > (limit := _LARGE_GAP[dtype]):
        yield f"the sampler's and the trainer's log-probs differ by more than {limit}: see logprob_gap"
    if config.imitates:
        if metrics["unusable_expert_rows"]:
            yield "some expert replies were left out: the environment refused them, or a limit cut them"
        if max(metrics["invalid_rate"], metrics["truncated_rate"]) > _MOSTLY_INVALID:
            yield (
                f"over {_MOSTLY_INVALID:.0%} of the agent's replies were invalid or cut short, "
                "so they teach little: start from an sft run, or raise --max-reply-tokens"
            )
        return
    if metrics["warm_up"]:
        if config.iterations <= config.warmup_iterations:
            yield f"rewards go unused: the run ends within --warmup-iterations {config.warmup_iterations}"
        return
    if not metrics["sampled_tokens"]:
        yield "nothing is being learned: the model had no token to choose"
    elif metrics["invalid_rate"] > _MOSTLY_INVALID:
        yield (
            f"little is being learned about the task: over {_MOSTLY_INVALID:.0%} of replies were invalid; "
            "try --actions choice, a higher --max-reply-tokens or a stronger model"
        )
    elif not any(episode.reward for trial in trials for episode in trial.episodes):
        yield "nothing is being learned about the task: every reward was 0, so no trial beats another"
    elif not any(credited.advantage for credited in rows):
        yield "nothing is being learned: every advantage was 0, as the trials of each group scored the same"
