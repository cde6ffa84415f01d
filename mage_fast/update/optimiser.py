"""AdamW or Muon on fp32 master weights. One rank steps each weight."""

import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mage_fast.base import ranks
from mage_fast.model.offload import page_out, to_host
from mage_fast.model.policy import Policy
from mage_fast.model.retrying import retried
from mage_fast.settings.resolved import UpdateSettings
from mage_fast.update.muon import muon_step
from mage_fast.update.optimiser_state import MASTER, MOMENTS, OptimiserState, States, state_size

MAX_GRAD_NORM = 1.0


class Optimiser:
    def __init__(self, policy: Policy, settings: UpdateSettings) -> None:
        self._weights = {name: each for name, each in policy.named_parameters() if name not in policy.frozen}
        self._weight_decay, self._device = settings.weight_decay, policy.device
        self._by_muon = _hidden_matrices(policy) if settings.optimiser == "muon" else set()
        owners = ranks.deal(list(map(state_size, self._weights.values())), ranks.count())
        self._owners = dict(zip(self._weights, owners, strict=True))
        for name, weight in self._weights.items():
            if not weight.is_contiguous():  # the fused step pairs its tensors' numbers by their addresses
                raise ValueError(f"{name} is not contiguous")
            weight.grad_dtype = torch.float32  # micro-batches add up in it
        self._own = {name: w for name, w in self._weights.items() if self._owners[name] == ranks.rank()}
        self._steps = {name: torch.zeros((), device=self._device) for name in self._own}
        self.state, self.steps_taken = OptimiserState(self._own, self._device, settings.plan), 0
        for name, state in self.state.current.items():
            if MASTER in state:
                state[MASTER].copy_(policy.unrounded.get(name, self._own[name].detach()))
                page_out()
        policy.unrounded = {name: each for name, each in policy.unrounded.items() if name in policy.frozen}

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        ranks.on_each(lambda: retried(self.state.rehearse, "the optimiser's step"))
        gradients = self._summed_gradients()
        norm = torch.nn.utils.get_total_norm(list(gradients.values())).to(self._device)
        if ranks.count() > 1:
            norm = norm.new_tensor(math.hypot(*ranks.gather(norm.item())))
        if math.isfinite(found := norm.item()):
            if gradients:
                torch.nn.utils.clip_grads_with_norm_([self._own[n] for n in gradients], MAX_GRAD_NORM, norm)
            for states in self.state.on_device(gradients):
                self._move(states, lr)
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
        for name, state in self.state.current.items():
            tensors[f"{prefix}.weights.{name}"] = state.get(MASTER, self._own[name].detach())
            if f"{prefix}.optimiser.{name}.step" in stored or self._steps[name]:
                kinds = {"step": self._steps[name], **{kind: state[kind] for kind in MOMENTS}}
                tensors |= {f"{prefix}.optimiser.{name}.{kind}": each for kind, each in kinds.items()}
        return tensors

    @torch.no_grad()
    def loaded(self) -> None:
        """Brings every rank's weights up to date with the masters."""
        for name, state in self.state.current.items():
            if MASTER in state:
                self._own[name].copy_(state[MASTER].to(self._device))
                page_out()
        self._share_weights()

    def masters(self) -> dict[str, Tensor]:
        """Of the weights that are held in 16 bits. All ranks call it, and the leading one gets them."""
        masters = {}
        for name, weight in self._weights.items():
            if weight.dtype == torch.float32:
                continue
            master = self.state.current[name][MASTER] if name in self._own else None
            if ranks.count() > 1:
                master = torch.empty_like(weight, dtype=torch.float32) if master is None else master
                ranks.copy_from_owners([master := master.to(self._device)], [self._owners[name]])
                master = to_host(master) if ranks.leads() else None
            if master is not None:
                masters[name] = master
        return masters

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

    def _move(self, states: States, lr: float) -> None:
        masters = {name: state.get(MASTER, self._own[name]) for name, state in states.items()}
        for name in self._by_muon.intersection(states):
            gradient = self._own[name].grad
            assert gradient is not None
            muon_step(masters[name], gradient, states[name][MOMENTS[0]], lr, self._weight_decay)
            self._steps[name] += 1
        self._adamw({name: state for name, state in states.items() if name not in self._by_muon}, masters, lr)
        for name, master in masters.items():
            if master is not self._own[name]:
                self._own[name].copy_(master)

    def _adamw(self, states: States, masters: dict[str, Tensor], lr: float) -> None:
        means, squares = ([state[kind] for state in states.values()] for kind in MOMENTS)
        gradients = [gradient for name in states if (gradient := self._own[name].grad) is not None]
        steps = [self._steps[name] for name in states]
        adamw(
            *([masters[name] for name in states], gradients, means, squares, [], steps),
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            lr=lr,
            weight_decay=self._weight_decay,
            fused=True,
        )

    def _share_weights(self) -> None:
        ranks.copy_from_owners([each.detach() for each in self._weights.values()], [*self._owners.values()])


def _hidden_matrices(policy: Policy) -> set[str]:
    """Those of the layers. A row of the embeddings or the head is one token's, and is left to AdamW."""
    matrices = {id(weight) for layer in policy.layers for weight in layer.parameters() if weight.ndim == 2}
    return {name for name, weight in policy.named_parameters() if id(weight) in matrices}
