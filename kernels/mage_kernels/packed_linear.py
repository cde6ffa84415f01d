"""Linear layers on packed weights: packed once for inference, or at each call under autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels import native
from mage_kernels.backend import Backend


def packing_pays() -> bool:
    """The portable build is no match for a vendor's GEMM, and one thread is none for several."""
    return native.instruction_set() != "portable" and native.module().THREADED


def beats_large_products() -> bool:
    """Only where it was measured to: against Intel's MKL, on an AMD processor with AVX2."""
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = "AMD" in processor.get("cpu_name", "")
    return (
        is_amd and torch.backends.mkl.is_available() and native.instruction_set() == "avx2" and packing_pays()
    )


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: Backend) -> Tensor:
    if backend == "reference":
        return F.linear(x, weight, bias)
    out = _Product.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))
    return out if bias is None else out + bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return PackedWeight(weight).linear(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = PackedWeight(weight.T).linear(grad_out) if ctx.needs_input_grad[0] else None
        # Here both sides would need packing, and the library is then as fast.
        return grad_x, grad_out.T @ x if ctx.needs_input_grad[1] else None
