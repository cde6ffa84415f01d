"""The policy with stand-ins for the modules that decoding can run faster.

All other weights are shared with the policy, so the sampler computes the function that the update does.
"""

import copy
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mage_fast.model.llama_layer import LlamaLayer
from mage_fast.model.policy import Policy
from mage_fast.sampler.fused_layer import FusedLayer, fuse
from mage_fast.sampler.joined_layer import JoinedLayer, JoinedProducts
from mage_kernels.packed_linear import PackedWeight, packing_pays

_ALIGNMENT = 16  # cuBLAS keeps its fast kernels for outputs whose rows are aligned
_MOST_UNPADDED = 2**14  # outputs: only a vocabulary is both this large and of an odd size


class InferenceCopy:
    def __init__(self, policy: Policy) -> None:
        head, dtype = policy.head_over(None, temperature=1.0), policy.kernels.dtype
        self.decoder = policy.decoder
        self.logits: Callable[[Tensor], Tensor] = head.logits  # over the whole vocabulary
        self._stand_ins: list[PackedLinear | CastLinear | FusedLayer | JoinedLayer] = []
        packs = policy.kernels.layers == "native" and packing_pays()
        joins = policy.kernels.layers == "triton"
        if not packs and not joins and dtype == torch.float32:
            return
        replacements: dict[int, object] = {id(tensor): tensor for tensor in policy.decoder.parameters()}

        def linear(weight: Tensor, bias: Tensor | None, outputs: int) -> nn.Module:
            """Rows from `outputs` on are padding."""
            layer = (
                PackedLinear(weight[:outputs], bias) if packs else CastLinear(weight, bias, dtype, outputs)
            )
            self._stand_ins.append(layer)
            return layer

        def join(module: nn.Module) -> JoinedLayer | None:
            layer = LlamaLayer.of(module, policy.kernels, JoinedProducts)
            return None if layer is None else JoinedLayer(layer)

        def replace_within(module: nn.Module) -> None:
            if type(module) is nn.Linear:
                replacements[id(module)] = linear(module.weight, module.bias, module.out_features)
            elif (fused := fuse(module) if packs else join(module) if joins else None) is not None:
                self._stand_ins.append(fused)
                replacements[id(module)] = fused
            else:
                for child in module.children():
                    replace_within(child)

        replace_within(policy.decoder)
        for layer, following in pairwise(replacements.get(id(each)) for each in policy.layers):
            if isinstance(layer, JoinedLayer):
                layer.hands_on_update = isinstance(following, JoinedLayer)
        self.decoder = copy.deepcopy(policy.decoder, replacements)
        self.logits = linear(policy.head.weight, head.bias, len(head.weight))

    def refresh(self) -> None:
        for module in self._stand_ins:
            module.refresh()


class PackedLinear(nn.Module):
    """A linear layer with its weight packed for a CPU's small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self._packed = PackedWeight(self.weight)

    def refresh(self) -> None:
        self._packed.repack(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self._packed.linear(x.reshape(-1, x.shape[-1]), self.bias).view(
            *x.shape[:-1], self._packed.outputs
        )


class CastLinear(nn.Module):
    """A linear layer in 16 bits, with its outputs padded. It copies only what is not like that already."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, outputs: int) -> None:
        super().__init__()
        self._outputs = outputs
        self._copies: list[tuple[Tensor, Tensor]] = []
        rows = outputs + -outputs % _ALIGNMENT if outputs > _MOST_UNPADDED else outputs

        def cast(source: Tensor) -> Tensor:
            if source.dtype == dtype and len(source) >= rows:
                return source.detach()[:rows]
            padded = source.new_zeros(rows, *source.shape[1:], dtype=dtype)
            self._copies.append((padded[:outputs], source.detach()[:outputs]))
            return padded

        self.weight, self.bias = cast(weight), None if bias is None else cast(bias)
        self.refresh()

    def refresh(self) -> None:
        """In place: CUDA graphs hold these addresses."""
        for cast, source in self._copies:
            cast.copy_(source)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)[..., : self._outputs]
