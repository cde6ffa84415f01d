"""Optimiser steps on an iteration's rows."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from mage_fast import ranks
from mage_fast.credit.advantages import CreditedRow
from mage_fast.model.device import memory_for
from mage_fast.model.fused_steps import fuse_steps
from mage_fast.model.lora import adapters_off
from mage_fast.model.policy import Policy
from mage_fast.seeds import derive_seed
from mage_fast.settings.config import Config
from mage_fast.settings.defaults import TEXT_ENTROPY_COEF
from mage_fast.update.batches import Entries, MicroBatch, micro_batches
from mage_fast.update.reply_loss import ReplyLoss, count_sampled_tokens
from mage_fast.update.sharding import copy_weights, sharded_twin, whole
from mage_kernels.head import Objective

MAX_GRAD_NORM = 1.0
DECAY_FLOOR = 0.04


@dataclass(frozen=True)
class StepStats:
    """Means over the step's sampled tokens."""

    loss: float
    entropy: float
    kl: float
    logprob_gap: float  # |trainer's log-prob - sampler's|
    sampled_tokens: int
    tree_tokens: int


@dataclass(frozen=True)
class UpdateStats:
    """Means over an iteration's steps, but for the gap (the first step's) and the counts."""

    loss: float
    grad_norm: float
    entropy: float
    kl: float
    logprob_gap: float
    lr: float
    sampled_tokens: int
    update_tokens: int
    skipped_steps: int
    warm_up: bool


class Learner:
    """Minimises the clipped loss of the rows' advantages, or else a loss over whole replies."""

    def __init__(self, policy: Policy, config: Config, reply_loss: ReplyLoss | None = None) -> None:
        self._published, self._config, self._reply_loss = policy, config, reply_loss
        if policy.kernels.layers == "native":
            fuse_steps(policy.decoder)
        is_sharded, self._reference = ranks.count() > 1, None
        if config.kl_coef and not config.lora_rank:
            with memory_for("the KL's reference model", "set --kl-coef 0, or --lora-rank"):
                self._reference = (
                    sharded_twin(policy, False) if is_sharded else policy.twin().requires_grad_(False)
                )
        with memory_for("this rank's shard of the weights", "set --lora-rank, or use more ranks"):
            self._policy = sharded_twin(policy, True) if is_sharded else policy
        if config.gradient_checkpointing:
            self._policy.recompute_layers()
        self.optimiser = torch.optim.AdamW(
            self._policy.parameters(), lr=config.lr, weight_decay=config.weight_decay, fused=True
        )

    def update(self, rows: Sequence[CreditedRow], iteration: int) -> UpdateStats:
        lr = self._config.lr * self._decay(iteration)
        self.optimiser.param_groups[0]["lr"] = lr
        warm_up = self._warms_up(iteration)
        steps, norms = [], []
        for step_rows in self._split_by_groups(rows, iteration):
            with memory_for("the update", self._memory_remedy()):
                step = self.backward(step_rows, iteration)
            if step:
                steps.append(step)
                with memory_for("the optimiser's state", "set --lora-rank, or choose a smaller --model"):
                    norms.append(self._step())
                self.publish()
        if not steps:
            return UpdateStats(0.0, 0.0, 0.0, 0.0, 0.0, lr, 0, 0, 0, warm_up)
        return UpdateStats(
            loss=fmean(step.loss for step in steps),
            grad_norm=fmean(norms),
            entropy=fmean(step.entropy for step in steps),
            kl=fmean(step.kl for step in steps),
            logprob_gap=steps[0].logprob_gap,  # in later steps the weights have moved
            lr=lr,
            sampled_tokens=sum(step.sampled_tokens for step in steps),
            update_tokens=sum(step.tree_tokens for step in steps),
            skipped_steps=sum(not math.isfinite(norm) for norm in norms),
            warm_up=warm_up,
        )

    def publish(self) -> None:
        """Brings the policy that was given up to date with its sharded twin."""
        if self._policy is not self._published:
            copy_weights(self._policy, self._published)

    def tensors(self, prefix: str, stored: Collection[str]) -> dict[str, Tensor]:
        """The live ones. AdamW makes a weight's moments at its first step; being in `stored` does too."""
        tensors = self._policy.trained_weights(f"{prefix}.weights")
        if self._reference is not None:
            tensors |= self._reference.trained_weights(f"{prefix}.initial")
        for name, weight in self._policy.named_parameters(f"{prefix}.optimiser"):
            if f"{name}.step" in stored and weight not in self.optimiser.state:
                moments = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
                self.optimiser.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
            tensors |= {f"{name}.{kind}": each for kind, each in self.optimiser.state.get(weight, {}).items()}
        return tensors

    def backward(self, rows: Sequence[CreditedRow], iteration: int) -> StepStats | None:
        """Adds the gradient of the mean loss over the rows' sampled tokens. None if they have none."""
        config, device = self._config, self._policy.device
        warm_up, intercept = self._warms_up(iteration), 0.0
        if warm_up:
            rows = [credited for credited in rows if credited.row.reply.allowed is not None]
        elif self._reply_loss is not None:
            rows, intercept = self._reply_loss(rows)
        sampled_tokens = count_sampled_tokens(rows)
        if not sampled_tokens:
            return None
        by_expert = torch.tensor([credited.row.by_expert for credited in rows], device=device)
        totals = torch.zeros(6, dtype=torch.float64, device=device)
        for batch in micro_batches(rows, config.micro_batch_tokens, device, warm_up):
            objectives = list(map(_warm_up, batch.entries)) if warm_up else self._objectives(batch, iteration)
            results = self._policy(batch.tree, objectives, config.temperature)
            share = 0 if batch.is_filler else ranks.count()  # FSDP takes the mean of the ranks' gradients
            (torch.stack([result.loss for result in results]).sum() * share / sampled_tokens).backward()
            if batch.is_filler:
                continue
            for result, entries in zip(results, batch.entries, strict=True):
                drawn = ~by_expert[entries.row]
                gaps = (result.logp - entries.old_logp).abs().where(drawn, 0)
                per_entry = torch.stack([result.entropy, result.kl, gaps, drawn.float()])
                totals[0] += result.loss.detach()
                totals[1:5] += per_entry.where(entries.is_sampled, 0).sum(1)
            totals[5] += len(batch.tree.tokens)
        ranks.add_up(totals)
        loss, entropy, kl, gap, drawn_share = (totals[:5] / sampled_tokens).tolist()
        gap = gap / drawn_share if drawn_share else 0.0
        return StepStats(loss + intercept, entropy, kl, gap, sampled_tokens, int(totals[5]))

    def _objectives(self, batch: MicroBatch, iteration: int) -> list[Objective]:
        config = self._config
        ref_logps: Sequence[Tensor | None] = [None] * len(batch.entries)
        if config.kl_coef:
            with torch.no_grad(), adapters_off(self._policy.decoder):
                ref_logps = (self._reference or self._policy).logprobs(batch.tree, config.temperature)
        for_play = config.entropy_coef * self._decay(iteration)
        # The bonus that keeps a few choices open would turn free text into noise.
        has_own_bonus = config.actions == "choice" and not config.imitates
        for_reflection = TEXT_ENTROPY_COEF if has_own_bonus else for_play
        return [
            Objective(
                entries.advantage,
                torch.where(entries.is_reflection, for_reflection, for_play),
                entries.old_logp if self._reply_loss is None else None,
                ref_logp,
                config.kl_coef,
            )
            for entries, ref_logp in zip(batch.entries, ref_logps, strict=True)
        ]

    def _step(self) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        norm = whole(torch.nn.utils.clip_grad_norm_(self._policy.parameters(), MAX_GRAD_NORM)).item()
        if math.isfinite(norm):
            self.optimiser.step()
        self.optimiser.zero_grad()
        return norm

    def _memory_remedy(self) -> str:
        remedies = [f"lower --micro-batch-tokens (now {self._config.micro_batch_tokens})"]
        if not self._config.gradient_checkpointing:
            remedies.append("add --gradient-checkpointing")
        return ", ".join([*remedies, "or lower --max-context-tokens, since one context is never split"])

    def _warms_up(self, iteration: int) -> bool:
        return iteration <= self._config.warmup_iterations

    def _decay(self, iteration: int) -> float:
        span = self._config.decay_iterations
        return 1 - (1 - DECAY_FLOOR) * min((iteration - 1) / span, 1) if span else 1.0

    def _split_by_groups(self, rows: Sequence[CreditedRow], iteration: int) -> list[list[CreditedRow]]:
        """Whole groups, so that their prefixes stay shared."""
        config = self._config
        places = random.Random(derive_seed(config.seed, "steps", iteration)).sample(
            range(config.groups), config.groups
        )
        steps: list[list[CreditedRow]] = [[] for _ in range(config.updates_per_iteration)]
        for credited in rows:
            steps[places[credited.group] % len(steps)].append(credited)
        return steps


def _warm_up(entries: Entries) -> Objective:
    return Objective(entries.advantage, entropy_coef=torch.zeros_like(entries.advantage))
