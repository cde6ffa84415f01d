"""A linear layer for inference, on a weight that is packed once."""

import torch
from torch import Tensor

from mage_kernels import native

_PADDED_DEPTH = {torch.float32: 1, torch.bfloat16: 32}


def packing_pays() -> bool:
    """The portable build is no match for a vendor's GEMM, and one thread is none for several."""
    return native.instruction_set() != "portable" and native.module().THREADED


class PackedWeight:
    """It keeps its weight's type, fp32 or bf16. Inputs, sums and results are fp32."""

    def __init__(self, weight: Tensor) -> None:  # [outputs, inputs]
        native.source(weight)
        self.outputs, self.inputs = weight.shape
        panel, depth = native.module().PANEL, self.inputs + -self.inputs % _PADDED_DEPTH[weight.dtype]
        self._panels = native.empty(-(-self.outputs // panel), depth, panel, dtype=weight.dtype)
        self._arithmetic = native.arithmetic_for(weight.dtype)
        self.repack(weight)

    def argument(self) -> tuple[int, int, int]:
        return self._panels.data_ptr(), self.outputs, self._arithmetic

    def repack(self, weight: Tensor) -> None:
        if weight.shape != (self.outputs, self.inputs):
            raise ValueError(f"expected a {self.outputs} x {self.inputs} weight, got {tuple(weight.shape)}")
        native.check_type(weight, self._panels.dtype)
        weight = native.with_a_unit_stride(weight)
        native.module().pack_weight(native.source(weight), self.inputs, self.argument())

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""
        if x.shape[1:] != (self.inputs,):
            raise ValueError(f"a layer of {self.inputs} inputs cannot take {tuple(x.shape)}")
        x, out = native.with_contiguous_rows(x), x.new_empty(x.shape[0], self.outputs)
        native.module().packed_linear(native.rows(x), self.argument(), native.rows(out), False)
        return out if bias is None else out.add_(bias)
