"""A linear layer for inference on weights packed once. Its reference is `torch.nn.functional.linear`."""

import torch
from torch import Tensor

from mage_kernels import native


def packing_pays() -> bool:
    """The portable build is no match for a vendor's GEMM, and one thread is none for several."""
    return native.instruction_set() != "portable" and native.module().THREADED


class PackedWeight:
    def __init__(self, weight: Tensor) -> None:  # [outputs, inputs]
        self.outputs, self.inputs = weight.shape
        panel = native.module().PANEL
        self._panels = torch.empty(-(-self.outputs // panel), self.inputs, panel, dtype=torch.float32)
        self.repack(weight)

    def repack(self, weight: Tensor) -> None:
        if weight.shape != (self.outputs, self.inputs):
            raise ValueError(f"expected a {self.outputs} x {self.inputs} weight, got {tuple(weight.shape)}")
        weight = native.with_contiguous_rows(weight)
        native.module().pack_weight(native.rows(weight), self._panels.data_ptr())

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:  # [..., inputs] -> [..., outputs]
        if x.shape[-1] != self.inputs:
            raise ValueError(f"expected {self.inputs} inputs, got {x.shape[-1]}")
        flat = native.with_contiguous_rows(x.reshape(-1, self.inputs))
        out = flat.new_empty(flat.shape[0], self.outputs)
        native.module().packed_linear(native.rows(flat), self._panels.data_ptr(), native.rows(out))
        if bias is not None:
            out += bias
        return out.view(*x.shape[:-1], self.outputs)
