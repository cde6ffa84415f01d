"""A linear layer for inference, on a weight that is packed once."""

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
        self.panels = torch.empty(-(-self.outputs // panel), self.inputs, panel, dtype=torch.float32)
        self.repack(weight)

    def repack(self, weight: Tensor) -> None:
        if weight.shape != (self.outputs, self.inputs):
            raise ValueError(f"expected a {self.outputs} x {self.inputs} weight, got {tuple(weight.shape)}")
        native.check_type(weight, torch.float32)
        native.module().pack_weight(
            weight.data_ptr(), *weight.stride(), *weight.shape, self.panels.data_ptr()
        )

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""
        if x.shape[1:] != (self.inputs,):
            raise ValueError(f"a layer of {self.inputs} inputs cannot take {tuple(x.shape)}")
        x, out = native.with_contiguous_rows(x), x.new_empty(x.shape[0], self.outputs)
        native.module().packed_linear(native.rows(x), self.panels.data_ptr(), native.rows(out), False)
        return out if bias is None else out.add_(bias)
