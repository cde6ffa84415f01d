"""The learner: optimiser steps on an iteration's rows."""

import math
import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from mage_fast.base import ranks
from mage_fast.base.seeds import derive_seed
from mage_fast.model.device import memory_for
from mage_fast.model.fused_steps import fuse_steps
from mage_fast.model.lora import adapters_off
from mage_fast.model.policy import Policy
from mage_fast.records import CreditedRow, UpdateStats
from mage_fast.settings.resolved import UpdateSettings
from mage_fast.update.batches import Entries, MicroBatch, less_tree_baseline, row_of_each_token
from mage_fast.update.optimiser import Optimiser
from mage_fast.update.passes import Passes
from mage_fast.update.step_loss import StepLoss
from mage_kernels.head import HeadLoss, Objective

DECAY_FLOOR = 0.04
_LOWER_THE_BUDGET = "less is free than was planned for, so set a lower --max-memory-gb"
# "clipped" is PPO's loss on the importance ratio, and "likelihood" is minus the advantage times the log-prob.
Loss: TypeAlias = Literal["clipped", "likelihood"] | StepLoss


@dataclass(frozen=True)
class StepStats:
    """Means over the step's sampled tokens."""

    loss: float
    entropy: float
    kl: float
    clip_fraction: float  # the share that have an advantage, and get no gradient from it
    logprob_gap: float  # |trainer's log-prob - sampler's|
    sampled_tokens: int
    tree_tokens: int


class Learner:
    """Minimises the mean over sampled tokens of: `loss` - entropy bonus + KL from the reference model.

    All that is in the rewards' units is divided by `unit`, so that `exploration` suits rewards of any size.
    """

    def __init__(
        self,
        policy: Policy,
        settings: UpdateSettings,
        loss: Loss = "clipped",
        prose_entropy_coef: float | None = None,  # for reflections and reasoning; None: as for turns
    ) -> None:
        self._policy, self._settings, self._loss = policy, settings, loss
        self._prose_entropy_coef = prose_entropy_coef
        fuse_steps(policy.decoder, policy.kernels)
        self._reference_model = None
        if settings.has_kl and not settings.lora_rank:
            with memory_for("the KL's reference model", "set --kl-coef and --prose-kl to 0, or --lora-rank"):
                self._reference_model = policy.twin(is_trained=False)
        with memory_for("the optimiser's state", _LOWER_THE_BUDGET):
            self.optimiser = Optimiser(policy, settings)
        self._passes = Passes(policy, settings)

    def update(self, rows: Sequence[CreditedRow], iteration: int, unit: float = 1.0) -> UpdateStats:
        lr = self._settings.lr * decay(self._settings, iteration)
        steps, norms = [], []
        with self.optimiser.state.at_hand():
            for step_rows in self._split_by_groups(rows, iteration):
                if step := self.backward(step_rows, iteration, unit):
                    steps.append(step)
                    with memory_for("the optimiser's step", _LOWER_THE_BUDGET):
                        norms.append(self.optimiser.step(lr))
        if not steps:
            return UpdateStats(lr, self._warms_up(iteration))
        return UpdateStats(
            lr,
            self._warms_up(iteration),
            loss=fmean(step.loss for step in steps),
            grad_norm=fmean(norms),
            entropy=fmean(step.entropy for step in steps),
            kl=fmean(step.kl for step in steps),
            clip_fraction=fmean(step.clip_fraction for step in steps),
            logprob_gap=steps[0].logprob_gap,  # in later steps the weights have moved
            sampled_tokens=sum(step.sampled_tokens for step in steps),
            update_tokens=sum(step.tree_tokens for step in steps),
            skipped_steps=sum(not math.isfinite(norm) for norm in norms),
        )

    def backward(self, rows: Sequence[CreditedRow], iteration: int, unit: float = 1.0) -> StepStats | None:
        """Finds the gradient of the mean loss over the rows' sampled tokens. None if they have none."""
        if warm_up := self._warms_up(iteration):
            rows = [_only_the_choice(credited) for credited in rows if credited.row.allowed_ids is not None]
        row = row_of_each_token(rows)
        if not len(row):
            return None
        if warm_up:
            return self._accumulate(rows, iteration, None, 1.0)
        advantages = torch.tensor([credited.advantage for credited in rows], dtype=torch.float64)[row]
        if isinstance(self._loss, str):
            weights = self._weighed(rows, advantages, unit)
            step = self._accumulate(rows, iteration, weights.tolist(), unit)
            # The baseline is no part of the loss that is reported, here or below.
            return replace(step, loss=step.loss + (weights - advantages / unit).mean().item())

        logp = self.logprobs(self._policy, rows)
        value, slopes = self._loss(rows, logp)
        weights = self._weighed(rows, -slopes * len(row), unit)
        surrogate = self._accumulate(rows, iteration, weights.tolist(), unit)
        return replace(
            surrogate,
            loss=surrogate.loss + (value / unit + (weights * logp).mean().item()),
            clip_fraction=((slopes == 0) & (advantages != 0)).double().mean().item(),
        )

    @torch.no_grad()
    def logprobs(self, model: Policy, rows: Sequence[CreditedRow]) -> Tensor:
        """Of the rows' sampled tokens, in order: [tokens] float64, on the CPU of every rank."""
        logp = torch.zeros(len(row_of_each_token(rows)), dtype=torch.float64)

        def score() -> None:
            for batch in self._passes.over(rows):
                parts = model.logprobs(batch.tree, self._settings.temperature)
                for part, entries in zip(parts, batch.entries, strict=True):
                    logp[entries.place.cpu()] = part.cpu().double()

        ranks.on_each(lambda: self._passes.retried(score, "scoring replies"))
        ranks.add_up(logp)
        return logp

    def _accumulate(
        self, rows: Sequence[CreditedRow], iteration: int, token_weights: Sequence[float] | None, unit: float
    ) -> StepStats:
        """A forward and a backward pass for each micro-batch. `token_weights` replace the advantages."""
        settings, device, warm_up = self._settings, self._policy.device, self._warms_up(iteration)
        by_sampler = torch.tensor([not each.row.by_expert for each in rows])[row_of_each_token(rows)]
        by_sampler, sampled_tokens = by_sampler.to(device), len(by_sampler)

        def own_share() -> list[float]:
            self.optimiser.zero_grad()  # a try that ran out of memory may have left some
            sums, tree_tokens = torch.zeros(6, dtype=torch.float64, device=device), 0
            for batch in self._passes.over(rows, warm_up, token_weights):
                objectives = (
                    [*map(_warm_up, batch.entries)] if warm_up else self._objectives(batch, iteration, unit)
                )
                with self._policy.recomputing(self._passes.layers_to_recompute):
                    results = self._policy(batch.tree, objectives, settings.temperature)
                (torch.stack([result.loss for result in results]).sum() / sampled_tokens).backward()
                tree_tokens += len(batch.tree.tokens)
                for result, entries, objective in zip(results, batch.entries, objectives, strict=True):
                    sums += _sums(result, entries, objective, by_sampler[entries.place])
            return [*(sums / sampled_tokens).tolist(), tree_tokens]

        shares = ranks.on_each(lambda: self._passes.retried(own_share, "the update"))
        loss, entropy, kl, clip_fraction, gap, samplers_share, tokens = map(
            math.fsum, zip(*shares, strict=True)
        )
        gap = gap / samplers_share if samplers_share else 0.0
        return StepStats(loss, entropy, kl, clip_fraction, gap, sampled_tokens, int(tokens))

    def _objectives(self, batch: MicroBatch, iteration: int, unit: float) -> list[Objective]:
        settings = self._settings
        ref_logps: Sequence[Tensor | None] = [None] * len(batch.entries)
        # Beside choices, all free text is prose.
        kl_coefs = [
            settings.kl_coef / unit + settings.prose_kl * (part.columns is None)
            for part in batch.tree.predictions
        ]
        if any(kl_coefs):
            with torch.no_grad(), adapters_off(self._policy.decoder):
                ref_logps = (self._reference_model or self._policy).logprobs(batch.tree, settings.temperature)
        for_turns = (settings.entropy_coef / unit + settings.exploration) * decay(settings, iteration)
        for_prose = for_turns if self._prose_entropy_coef is None else self._prose_entropy_coef
        return [
            Objective(
                entries.advantage,
                torch.where(entries.is_prose, for_prose, for_turns),
                entries.old_logp if self._loss == "clipped" else None,
                ref_logp if kl_coef else None,
                kl_coef,
                (1 - settings.clip_low, 1 + settings.clip_high),
            )
            for entries, ref_logp, kl_coef in zip(batch.entries, ref_logps, kl_coefs, strict=True)
        ]

    def tensors(self, prefix: str, stored: Collection[str]) -> dict[str, Tensor]:
        """What this rank saves, or loads the `stored` ones into."""
        initial = self._reference_model.trained_weights(f"{prefix}.initial") if self._reference_model else {}
        return self.optimiser.tensors(prefix, stored) | initial

    def _warms_up(self, iteration: int) -> bool:
        return iteration <= self._settings.warmup_iterations

    def _weighed(self, rows: Sequence[CreditedRow], weights: Tensor, unit: float) -> Tensor:
        return (less_tree_baseline(rows, weights) if self._settings.tree_baseline else weights) / unit

    def _split_by_groups(self, rows: Sequence[CreditedRow], iteration: int) -> list[list[CreditedRow]]:
        """Whole groups, so that their prefixes stay shared. With more steps, each is cut evenly."""
        settings = self._settings
        parts = max(settings.updates_per_iteration // settings.groups, 1)
        shuffler = random.Random(derive_seed(settings.seed, "steps", iteration))
        places = shuffler.sample(range(settings.groups * parts), settings.groups * parts)
        sizes, seen = Counter(credited.group for credited in rows), Counter[int]()
        steps: list[list[CreditedRow]] = [[] for _ in range(settings.updates_per_iteration)]
        for credited in rows:
            part = seen[credited.group] * parts // sizes[credited.group]
            seen[credited.group] += 1
            steps[places[credited.group * parts + part] % len(steps)].append(credited)
        return steps


def decay(settings: UpdateSettings, iteration: int) -> float:
    """What is left of the rate and the entropy bonus."""
    span = settings.decay_iterations
    return 1 - (1 - DECAY_FLOOR) * min((iteration - 1) / span, 1) if span else 1.0


def _only_the_choice(credited: CreditedRow) -> CreditedRow:
    """The reasoning before it becomes context."""
    pairs = zip(credited.row.reply_ids, credited.row.allowed_ids or (), strict=True)
    allowed = tuple(options or (token,) for token, options in pairs)
    return replace(credited, row=replace(credited.row, allowed_ids=allowed))


def _warm_up(entries: Entries) -> Objective:
    return Objective(entries.advantage, entropy_coef=torch.zeros_like(entries.advantage))


def _sums(result: HeadLoss, entries: Entries, objective: Objective, by_sampler: Tensor) -> Tensor:
    """Over the tokens: loss, entropy, KL, clipped ones, the log-prob gap, and those that the sampler drew."""
    gaps = (result.logp - entries.old_logp).abs().where(by_sampler, 0)
    per_entry = torch.stack([result.entropy, result.kl, objective.is_clipped(result.logp), gaps, by_sampler])
    return torch.cat([result.loss.detach()[None], per_entry.where(entries.is_sampled, 0).sum(1)])
