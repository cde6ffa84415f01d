"""The policy with stand-ins for the modules that decoding can run faster.

All other weights are shared with the policy, so the sampler computes the function that the update does.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mage_fast.model.policy import Policy
from mage_fast.sampler.fused_layer import FusedLayer, fuse
from mage_fast.sampler.linears import CastLinear, PackedLinear
from mage_kernels.packed_linear import packing_pays

_ALIGNMENT = 16  # cuBLAS keeps its fast kernels for outputs whose rows are aligned


class InferenceCopy:
    def __init__(self, policy: Policy) -> None:
        head, dtype = policy.head_over(None, temperature=1.0), policy.kernels.dtype
        self.decoder = policy.decoder
        self.logits: Callable[[Tensor], Tensor] = head.logits  # over the whole vocabulary
        self._stand_ins: list[PackedLinear | CastLinear | FusedLayer] = []
        packs = policy.kernels.layers == "native" and packing_pays()
        if not packs and dtype == torch.float32:
            return
        replacements: dict[int, object] = {id(tensor): tensor for tensor in policy.decoder.parameters()}

        def linear(weight: Tensor, bias: Tensor | None, alignment: int = 1) -> nn.Module:
            layer = PackedLinear(weight, bias) if packs else CastLinear(weight, bias, dtype, alignment)
            self._stand_ins.append(layer)
            return layer

        def replace_within(module: nn.Module) -> None:
            if type(module) is nn.Linear:
                replacements[id(module)] = linear(module.weight, module.bias)
            elif packs and (fused := fuse(module)) is not None:
                self._stand_ins.append(fused)
                replacements[id(module)] = fused
            else:
                for child in module.children():
                    replace_within(child)

        replace_within(policy.decoder)
        self.decoder = copy.deepcopy(policy.decoder, replacements)
        self.logits = linear(head.weight, head.bias, _ALIGNMENT)

    def refresh(self) -> None:
        for module in self._stand_ins:
            module.refresh()
