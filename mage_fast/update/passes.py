"""The size of each pass and the layers that it recomputes: as planned, and less if memory runs out."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import torch

from mage_fast.model.device import OutOfMemory
from mage_fast.model.policy import Policy
from mage_fast.model.retrying import Result, retried
from mage_fast.records import CreditedRow
from mage_fast.settings.resolved import UpdateSettings
from mage_fast.update.batches import MicroBatch, micro_batches


class Passes:
    def __init__(self, policy: Policy, settings: UpdateSettings) -> None:
        self._device, self._layers = policy.device, len(policy.layers)
        self._budget, self._recomputes_all = settings.micro_batch_tokens, settings.gradient_checkpointing
        self._fitting_tokens = settings.plan.fitting_tokens
        self._tokens = self._most_fitted = 0  # of the latest pass, and of the largest that has ended

    def over(
        self, rows: Sequence[CreditedRow], warm_up: bool = False, token_weights: Sequence[float] | None = None
    ) -> Iterator[MicroBatch]:
        for batch in micro_batches(rows, self._budget, self._device, warm_up, token_weights):
            self._tokens = len(batch.tree.tokens)
            yield batch
            self._most_fitted = max(self._most_fitted, self._tokens)

    @property
    def layers_to_recompute(self) -> int:
        """In the latest pass."""
        return self._layers if self._recomputes_all else bisect_left(self._fitting_tokens, self._tokens)

    def retried(self, work: Callable[[], Result], purpose: str) -> Result:
        try:
            return retried(work, purpose, self._shrink)
        except OutOfMemory as error:
            fitting = self._most_fitted if 0 < self._most_fitted < self._tokens else self._tokens // 2
            raise OutOfMemory(f"{error}, on a context of {self._tokens:,} tokens", fitting) from None

    def _shrink(self) -> str | None:
        if torch.is_grad_enabled() and self.layers_to_recompute < self._layers:
            self._recomputes_all = True
            return "every layer recomputed"
        if 1 < self._tokens <= self._budget:  # or it is one context, which cannot be split
            self._budget = self._tokens // 2
            return f"micro-batches of {self._budget:,} tokens"
        return None
