"""AdamW on fp32 master weights, wherever the memory plan puts them. One rank steps each weight."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mage_fast.base import ranks
from mage_fast.base.terminal import say_aside
from mage_fast.model.device import is_out_of_memory
from mage_fast.model.offload import offloaded, page_out, to_host
from mage_fast.model.policy import Policy
from mage_fast.model.retrying import ask_as_a_last_resort, retried
from mage_fast.settings.resolved import UpdatePlan

MAX_GRAD_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")
_MASTER = "master"  # only a weight that is held in 16 bits has one: an fp32 weight is its own
State: TypeAlias = dict[str, dict[str, Tensor]]  # by weight, then by kind


class Optimiser:
    def __init__(self, policy: Policy, weight_decay: float, plan: UpdatePlan) -> None:
        self._weights = {name: each for name, each in policy.named_parameters() if name not in policy.frozen}
        self._weight_decay, self._device, self._folder = weight_decay, policy.device, plan.offload_folder
        owners = ranks.deal(list(map(_state_size, self._weights.values())), ranks.count())
        self._owners = dict(zip(self._weights, owners, strict=True))
        for name, weight in self._weights.items():
            if not weight.is_contiguous():  # the fused step pairs its tensors' numbers by their addresses
                raise ValueError(f"{name} is not contiguous")
            weight.grad_dtype = torch.float32  # micro-batches add up in it
        self._own = {name: w for name, w in self._weights.items() if self._owners[name] == ranks.rank()}
        self._steps = {name: torch.zeros((), device=self._device) for name in self._own}

        self._offload, self.steps_taken = plan.offload, 0
        self._on_device: State | None = None
        self._off_device: State | None = None
        if plan.offload == "never":
            self._on_device = self._new_state(
                torch.zeros(shape, device=self._device) for shape in self._shapes
            )
        else:
            self._off_device = self._new_state(offloaded(self._shapes, self._folder))
        for name, state in self._state.items():
            if _MASTER in state:
                state[_MASTER].copy_(policy.unrounded.get(name, self._own[name].detach()))
                page_out()
        policy.unrounded = {name: each for name, each in policy.unrounded.items() if name in policy.frozen}
        ask_as_a_last_resort(self)

    @contextmanager
    def at_hand(self) -> Iterator[None]:
        """Goes around an iteration's steps. A state that is offloaded only in the rollout comes back."""
        if self._offload == "in the rollout":
            try:
                self._on_device = {name: self._staged(name) for name in self._own}
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                say_aside("warning: out of memory for the optimiser's state, which now stays offloaded")
                self._offload = "always"
        try:
            yield
        finally:
            if self._offload != "never":
                self._leave_device()

    def spare_memory(self) -> str | None:
        """Each weight's state then visits the device only for its step."""
        if self._on_device is None:
            return None
        self._leave_device()
        self._offload = "always"
        return "the optimiser's state offloaded"

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        if ranks.count() > 1 or self._on_device is None:
            ranks.on_each(lambda: retried(self._rehearse_staging, "the optimiser's step"))
        gradients = self._summed_gradients()
        norm = torch.nn.utils.get_total_norm(list(gradients.values())).to(self._device)
        if ranks.count() > 1:
            norm = norm.new_tensor(math.hypot(*ranks.gather(norm.item())))
        if math.isfinite(found := norm.item()):
            if gradients:
                torch.nn.utils.clip_grads_with_norm_([self._own[n] for n in gradients], MAX_GRAD_NORM, norm)
            if self._on_device is not None:
                self._adamw({name: self._on_device[name] for name in gradients}, lr)
            else:
                for name in gradients:
                    self._adamw({name: (staged := self._staged(name))}, lr)
                    self._put_back(name, staged)
                    del staged
            self._share_weights()
            self.steps_taken += 1
        self.zero_grad()
        return found

    def zero_grad(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def tensors(self, prefix: str, stored: Collection[str]) -> dict[str, Tensor]:
        """This rank's, to save or to load into. A weight with no step has moments only if `stored` does."""
        tensors = {}
        for name, state in self._state.items():
            tensors[f"{prefix}.weights.{name}"] = state.get(_MASTER, self._own[name].detach())
            if f"{prefix}.optimiser.{name}.step" in stored or self._steps[name]:
                kinds = {"step": self._steps[name], **{kind: state[kind] for kind in _MOMENTS}}
                tensors |= {f"{prefix}.optimiser.{name}.{kind}": each for kind, each in kinds.items()}
        return tensors

    @torch.no_grad()
    def loaded(self) -> None:
        """Brings every rank's weights up to date with the masters."""
        for name, state in self._state.items():
            if _MASTER in state:
                self._own[name].copy_(state[_MASTER].to(self._device))
                page_out()
        self._share_weights()

    def masters(self) -> dict[str, Tensor]:
        """Of the weights that are held in 16 bits. All ranks call it, and the leading one gets them."""
        masters = {}
        for name, weight in self._weights.items():
            if weight.dtype == torch.float32:
                continue
            master = self._state[name][_MASTER] if name in self._own else None
            if ranks.count() > 1:
                master = torch.empty_like(weight, dtype=torch.float32) if master is None else master
                ranks.copy_from_owners([master := master.to(self._device)], [self._owners[name]])
                master = to_host(master) if ranks.leads() else None
            if master is not None:
                masters[name] = master
        return masters

    @property
    def _state(self) -> State:
        return self._on_device or self._off_device or {}

    @property
    def _shapes(self) -> list[torch.Size]:
        return [weight.shape for weight in self._own.values() for _ in _kinds(weight)]

    def _new_state(self, zeros: Iterable[Tensor]) -> State:
        remaining = iter(zeros)
        return {name: {kind: next(remaining) for kind in _kinds(each)} for name, each in self._own.items()}

    def _leave_device(self) -> None:
        if self._on_device is not None:
            self._off_device = self._off_device or self._new_state(offloaded(self._shapes, self._folder))
            for name, state in self._on_device.items():
                self._put_back(name, state)
            self._on_device = None

    def _rehearse_staging(self) -> None:
        """If there is no room for the largest state, that must show before any weight has changed."""
        if self._on_device is None and self._own:
            largest = max(self._own.values(), key=_state_size)
            _ = [torch.empty_like(largest, dtype=torch.float32) for _ in _kinds(largest)]

    def _staged(self, name: str) -> dict[str, Tensor]:
        assert self._off_device is not None
        staged = {kind: each.to(self._device, copy=True) for kind, each in self._off_device[name].items()}
        page_out()
        return staged

    def _put_back(self, name: str, state: Mapping[str, Tensor]) -> None:
        assert self._off_device is not None
        for kind, tensor in state.items():
            self._off_device[name][kind].copy_(tensor)
        page_out()

    def _summed_gradients(self) -> dict[str, Tensor]:
        """Over the ranks, for this rank's weights. One that no rank has used takes no step."""
        used = set().union(*ranks.gather({name for name, w in self._weights.items() if w.grad is not None}))
        gradients = {}
        for name, weight in self._weights.items():
            if name in used:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight, dtype=torch.float32)
                gradients[name] = weight.grad
        ranks.add_up_at_owners(list(gradients.values()), [self._owners[name] for name in gradients])
        return {name: gradient for name, gradient in gradients.items() if name in self._own}

    def _adamw(self, states: State, lr: float) -> None:
        weights = [self._own[name] for name in states]
        masters = [state.get(_MASTER, self._own[name]) for name, state in states.items()]
        means, squares = ([state[kind] for state in states.values()] for kind in _MOMENTS)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        steps = [self._steps[name] for name in states]
        adamw(
            *(masters, gradients, means, squares, [], steps),
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            lr=lr,
            weight_decay=self._weight_decay,
            fused=True,
        )
        for weight, master in zip(weights, masters, strict=True):
            if master is not weight:
                weight.copy_(master)

    def _share_weights(self) -> None:
        ranks.copy_from_owners([each.detach() for each in self._weights.values()], [*self._owners.values()])


def _state_size(weight: nn.Parameter) -> int:
    return weight.numel() * len(_kinds(weight))


def _kinds(weight: nn.Parameter) -> Sequence[str]:
    return _MOMENTS if weight.dtype == torch.float32 else (_MASTER, *_MOMENTS)
