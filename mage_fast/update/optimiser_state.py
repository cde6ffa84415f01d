"""The fp32 masters and Adam's moments of one rank's weights, on the device or off it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from mage_fast.base.terminal import say_aside
from mage_fast.model.device import is_out_of_memory
from mage_fast.model.offload import offloaded, page_out
from mage_fast.model.retrying import ask_as_a_last_resort
from mage_fast.settings.resolved import UpdatePlan

MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "master"  # only a weight that is held in 16 bits has one: an fp32 weight is its own
States: TypeAlias = dict[str, dict[str, Tensor]]  # by weight, then by kind


class OptimiserState:
    def __init__(self, weights: Mapping[str, Tensor], device: torch.device, plan: UpdatePlan) -> None:
        """All is 0 at first."""
        self._weights, self._device = weights, device
        self._offload, self._folder = plan.offload, plan.offload_folder
        self._shapes = [weight.shape for weight in weights.values() for _ in _kinds(weight)]
        self._on_device: States | None = None
        self._off_device: States = {}
        if plan.offload == "never":
            self._on_device = self._named(torch.zeros(shape, device=device) for shape in self._shapes)
        else:
            self._off_device = self._named(offloaded(self._shapes, self._folder))
        ask_as_a_last_resort(self)

    @property
    def current(self) -> States:
        """Wherever they are now."""
        return self._off_device if self._on_device is None else self._on_device

    @contextmanager
    def at_hand(self) -> Iterator[None]:
        """Goes around an iteration's steps. A state that is offloaded only in the rollout comes back."""
        if self._offload == "in the rollout":
            try:
                self._on_device = {name: self._fetched(name) for name in self._weights}
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                say_aside("warning: out of memory for the optimiser's state, which now stays offloaded")
                self._offload = "always"
        try:
            yield
        finally:
            if self._offload != "never":
                self._leave_device()

    def on_device(self, names: Collection[str]) -> Iterator[States]:
        """To be changed in place: all at once, or one weight's at a time if they are offloaded."""
        if self._on_device is not None:
            yield {name: self._on_device[name] for name in names}
            return
        for name in names:
            yield (visiting := {name: self._fetched(name)})
            self._put_back(name, visiting.pop(name))

    def rehearse(self) -> None:
        """Raises if `on_device` would have no room, which must show before any weight has changed."""
        if self._on_device is None and self._weights:
            torch.empty(max(map(state_size, self._weights.values())), device=self._device)

    def spare_memory(self) -> str | None:
        if self._on_device is None:
            return None
        self._leave_device()
        self._offload = "always"
        return "the optimiser's state offloaded"

    def _named(self, tensors: Iterable[Tensor]) -> States:
        remaining = iter(tensors)
        return {name: {kind: next(remaining) for kind in _kinds(w)} for name, w in self._weights.items()}

    def _leave_device(self) -> None:
        if self._on_device is not None:
            self._off_device = self._off_device or self._named(offloaded(self._shapes, self._folder))
            for name, state in self._on_device.items():
                self._put_back(name, state)
            self._on_device = None

    def _fetched(self, name: str) -> dict[str, Tensor]:
        fetched = {kind: each.to(self._device, copy=True) for kind, each in self._off_device[name].items()}
        page_out()
        return fetched

    def _put_back(self, name: str, state: Mapping[str, Tensor]) -> None:
        for kind, tensor in state.items():
            self._off_device[name][kind].copy_(tensor)
        page_out()


def state_size(weight: Tensor) -> int:
    return weight.numel() * len(_kinds(weight))


def _kinds(weight: Tensor) -> Sequence[str]:
    return MOMENTS if weight.dtype == torch.float32 else (MASTER, *MOMENTS)
