"""The policy with its linear layers as decoding wants them: packed on a CPU, cast to 16 bits on a GPU.

All other weights are shared with the policy, so the sampler computes the function that the update does.
"""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mage_fast.model.policy import Policy
from mage_kernels.packed_linear import PackedWeight, packing_pays

_ALIGNMENT = 16  # cuBLAS keeps its fast kernels for outputs whose rows are aligned


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self._packed = PackedWeight(self.weight)

    def refresh(self) -> None:
        self._packed.repack(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self._packed.linear(x, self.bias)


class CastLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, alignment: int = 1) -> None:
        super().__init__()
        self._masters = [tensor.detach() for tensor in (weight, bias) if tensor is not None]
        self._outputs = len(weight)
        padded = self._outputs + -self._outputs % alignment
        self.weight = weight.new_zeros(padded, weight.shape[1], dtype=dtype)
        self.bias = None if bias is None else bias.new_zeros(padded, dtype=dtype)
        self.refresh()

    def refresh(self) -> None:
        """In place: CUDA graphs hold these addresses."""
        for cast, master in zip((self.weight, self.bias), self._masters, strict=False):
            assert cast is not None
            cast[: self._outputs].copy_(master)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)[..., : self._outputs]


class InferenceCopy:
    def __init__(self, policy: Policy) -> None:
        head, dtype = policy.head_over(None, temperature=1.0), policy.kernels.dtype
        self.decoder = policy.decoder
        self.logits: Callable[[Tensor], Tensor] = head.logits  # over the whole vocabulary
        self._copies: list[PackedLinear | CastLinear] = []
        packs = policy.kernels.packed_linear == "native" and packing_pays()
        if not packs and dtype == torch.float32:
            return

        def stand_in(weight: Tensor, bias: Tensor | None, alignment: int = 1) -> nn.Module:
            layer = PackedLinear(weight, bias) if packs else CastLinear(weight, bias, dtype, alignment)
            self._copies.append(layer)
            return layer

        kept: dict[int, object] = {id(tensor): tensor for tensor in policy.decoder.parameters()}
        for module in policy.decoder.modules():
            if type(module) is nn.Linear:
                kept[id(module)] = stand_in(module.weight, module.bias)
        self.decoder = copy.deepcopy(policy.decoder, kept)
        self.logits = stand_in(head.weight, head.bias, _ALIGNMENT)

    def refresh(self) -> None:
        for layer in self._copies:
            layer.refresh()
