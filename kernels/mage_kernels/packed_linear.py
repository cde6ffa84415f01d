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

    def linear(self, x: Tensor, bias: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs], which is added to `onto` if that is given."""
        rows = x.shape[0]
        out = x.new_empty(rows, self.outputs) if onto is None else onto
        if x.shape != (rows, self.inputs) or out.shape != (rows, self.outputs):
            shapes = f"{tuple(x.shape)} to {tuple(out.shape)}"
            raise ValueError(f"a layer from {self.inputs} to {self.outputs} cannot take {shapes}")
        x, panels = native.with_contiguous_rows(x), self._panels.data_ptr()
        native.module().packed_linear(native.rows(x), panels, native.rows(out), onto is not None)
        return out if bias is None else out.add_(bias)
