"""The policy with stand-ins for the modules that decoding can run faster.

All other weights are shared with the policy, so the sampler computes the function that the update does.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.llama_layer import LlamaLayer
from mage_fast.model.policy import Policy
from mage_fast.model.precision import PRODUCTS, matrix_of
from mage_fast.sampler.fused_layer import FusedLayer, fuse
from mage_fast.sampler.joined_layer import JoinedLayer, JoinedProducts
from mage_kernels.backend import Kernels
from mage_kernels.packed_linear import PackedWeight, packing_pays
from mage_kernels.product import wide_product

_ALIGNMENT = 16  # cuBLAS keeps its fast kernels for outputs whose rows are aligned


class InferenceCopy:
    def __init__(self, policy: Policy) -> None:
        head, kernels = policy.head_over(None, temperature=1.0), policy.kernels
        self.decoder = policy.decoder
        self.logits: Callable[[Tensor], Tensor] = head.wide_logits  # over the whole vocabulary, in fp32
        self._stand_ins: list[PackedLinear | CastHead | FusedLayer | JoinedLayer] = []
        if kernels.layers == "native" and (packing_pays() or kernels.dtype != torch.float32):
            self._replace(policy, partial(_packed, kernels=kernels))
            self.logits = packed = PackedLinear(head.weight, head.bias, kernels.dtype)
            self._stand_ins.append(packed)
            return
        if kernels.layers == "triton":
            self._replace(policy, partial(_joined, kernels=kernels))
        if kernels.head != "reference" and kernels.dtype != torch.float32:
            self.logits = cast = CastHead(policy.head.weight, head.bias, kernels.head_dtype, len(head.weight))
            self._stand_ins.append(cast)

    def refresh(self) -> None:
        for module in self._stand_ins:
            module.refresh()

    def _replace(self, policy: Policy, stand_in_for: Callable[[nn.Module], Any]) -> None:
        replacements: dict[int, object] = {id(tensor): tensor for tensor in policy.decoder.parameters()}

        def replace_within(module: nn.Module) -> None:
            if (stand_in := stand_in_for(module)) is not None:
                self._stand_ins.append(stand_in)
                replacements[id(module)] = stand_in
            else:
                for child in module.children():
                    replace_within(child)

        replace_within(policy.decoder)
        for layer, following in pairwise(replacements.get(id(each)) for each in policy.layers):
            if isinstance(layer, JoinedLayer):
                layer.hands_on_update = isinstance(following, JoinedLayer)
        self.decoder = copy.deepcopy(policy.decoder, replacements)


def _packed(module: Any, kernels: Kernels) -> nn.Module | None:
    if type(module) in PRODUCTS:
        return PackedLinear(matrix_of(module), module.bias, module.weight.dtype)
    return fuse(module, kernels)


def _joined(module: nn.Module, kernels: Kernels) -> nn.Module | None:
    layer = LlamaLayer.of(module, kernels, JoinedProducts)
    return None if layer is None else JoinedLayer(layer)


class PackedLinear(nn.Module):
    """A linear layer with its weight packed for a CPU's small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self._dtype = weight.detach(), None if bias is None else bias.detach(), dtype
        self._packed = PackedWeight(self.weight.to(dtype))

    def refresh(self) -> None:
        self._packed.repack(self.weight.to(self._dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self._packed.linear(x.reshape(-1, x.shape[-1]).float(), self.bias).view(*x.shape[:-1], -1)


class CastHead:
    """The head in its product's type, with its outputs padded. A weight that is so already is not copied."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, outputs: int) -> None:
        rows, self._source, self._bias = outputs + -outputs % _ALIGNMENT, weight.detach()[:outputs], bias
        self._is_a_copy = weight.dtype != dtype or len(weight) < rows
        self._weight = (
            weight.new_zeros(rows, weight.shape[1], dtype=dtype)
            if self._is_a_copy
            else weight.detach()[:rows]
        )
        self.refresh()

    def refresh(self) -> None:
        if self._is_a_copy:
            self._weight[: len(self._source)] = self._source

    def __call__(self, hidden: Tensor) -> Tensor:
        padded = hidden.new_empty(len(hidden), len(self._weight), dtype=torch.float32)
        wide_product(hidden, self._weight.T, out=padded)
        logits = padded[:, : len(self._source)]
        return logits if self._bias is None else logits.add_(self._bias.detach())
