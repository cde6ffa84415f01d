"""Stand-ins for linear layers, as decoding wants them: packed on a CPU, cast to 16 bits on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mage_kernels.packed_linear import PackedWeight


class PackedLinear(nn.Module):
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
