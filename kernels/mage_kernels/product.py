"""The update's large matrix products on our own kernel, for the processors where it beats torch's."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels import native
from mage_kernels.backend import Backend
from mage_kernels.packed_linear import packing_pays

_LEAST_WIDTH = 128  # narrower products are too quick to repay a call from Python


def beats_torch(weight: Tensor) -> bool:
    """Only where it was measured to: against Intel's MKL, on AMD processors."""
    return min(weight.shape) >= _LEAST_WIDTH and _is_mkl_on_amd() and packing_pays()


@functools.cache
def _is_mkl_on_amd() -> bool:
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in processor.get("cpu_name", "") and torch.backends.mkl.is_available()


def product(left: Tensor, right: Tensor, *, out: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """`torch.mm` with no autograd. The sides may have any strides, and must not overlap `out`."""
    (rows, depth), columns = left.shape, right.shape[1]
    if out is None:
        out, accumulate = left.new_empty(rows, columns), False
    if right.shape != (depth, columns) or out.shape != (rows, columns):
        raise ValueError(f"{tuple(left.shape)} by {tuple(right.shape)} cannot make {tuple(out.shape)}")
    if not depth or not out.numel():
        return out if accumulate else out.zero_()
    native.module().product(native.strided(left), native.strided(right), depth, native.rows(out), accumulate)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: Backend) -> Tensor:
    if backend == "reference":
        return F.linear(x, weight, bias)
    out = _Linear.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))
    return out if bias is None else out + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = product(grad_out, weight) if ctx.needs_input_grad[0] else None
        return grad_x, product(grad_out.T, x) if ctx.needs_input_grad[1] else None
