"""The update's large matrix products. On a CPU they run on our own kernels, where those beat torch's."""

import functools
from typing import Any

import torch
from torch import Tensor

from mage_kernels import native
from mage_kernels.native import Arithmetic
from mage_kernels.packed_linear import packing_pays

LEAST_WIDTH = 128  # narrower steps are too quick to repay a call from Python


def fastest_product(
    left: Tensor, right: Tensor, dtype: torch.dtype, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """As `product`, or by torch in fp32."""
    if (_rounds(dtype) and packing_pays()) or beats_torch(right):
        return product(left, right, dtype, out=out, accumulate=accumulate)
    if out is not None and accumulate:
        return out.addmm_(left, right.float())
    return torch.mm(left, right.float(), out=native.empty(len(left), right.shape[1]) if out is None else out)


def beats_torch(weight: Tensor) -> bool:
    """In fp32, only where it was measured to: against Intel's MKL, on AMD processors."""
    return min(weight.shape) >= LEAST_WIDTH and _is_mkl_on_amd() and packing_pays()


def product(
    left: Tensor,
    right: Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """`torch.mm` with no autograd. The sides may have any strides, and must not overlap `out`.

    Only `right` may be held in bf16. If `dtype` is bf16, a processor that is faster in it rounds both sides.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    if out is None:
        out, accumulate = native.empty(rows, columns), False
    if right.shape != (depth, columns) or out.shape != (rows, columns):
        raise ValueError(f"{tuple(left.shape)} by {tuple(right.shape)} cannot make {tuple(out.shape)}")
    if not depth or not out.numel():
        return out if accumulate else out.zero_()
    rest = depth, native.rows(out), accumulate
    if _rounds(dtype):
        left, right = native.with_a_unit_stride(left), native.with_a_unit_stride(right)
        native.module().rounded_product(*map(native.source, (left, right)), *rest, native.bf16_arithmetic())
    else:
        native.module().product(native.strided(left), native.source(right), *rest)
    return out


def wide_product(
    left: Tensor, right: Tensor, *, out: Tensor, accumulate: bool = False, scale: float = 1.0
) -> None:
    """Into fp32, with no rounding to 16 bits on the way. Only CUDA has a product that does so itself."""
    if left.dtype != right.dtype:  # on any device, so that a CPU's tests find what CUDA would refuse
        raise TypeError(f"a product needs sides of one type, got {left.dtype} and {right.dtype}")
    if left.is_cuda and left.dtype != out.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(accumulate), alpha=scale, out=out)
    else:
        out.addmm_(left.float(), right.float(), beta=int(accumulate), alpha=scale)


def _rounds(dtype: torch.dtype) -> bool:
    return native.arithmetic_for(dtype) > Arithmetic.WIDENED


@functools.cache
def _is_mkl_on_amd() -> bool:
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in processor.get("cpu_name", "") and torch.backends.mkl.is_available()
