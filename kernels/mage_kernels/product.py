"""The update's large matrix products on a CPU: on our own kernels where they beat torch's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels import native
from mage_kernels.native import Arithmetic
from mage_kernels.packed_linear import packing_pays

LEAST_WIDTH = 128  # narrower steps are too quick to repay a call from Python


class Remake(NamedTuple):
    """A cheap step, which the backward pass repeats so that its result need not be kept."""

    step: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def linears(x: Tensor, weights: Sequence[Tensor], remake: Remake | None = None) -> tuple[Tensor, ...]:
    """x @ weight.T for each, with gradients. All but the weights is fp32. `remake` is what made `x`."""
    return _Linears.apply(x, remake, *weights)


def fastest_product(
    left: Tensor, right: Tensor, dtype: torch.dtype, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """As `product`, or by torch in fp32."""
    if _rounds(dtype) or beats_torch(right):
        return product(left, right, dtype, out=out, accumulate=accumulate)
    if out is not None and accumulate:
        return out.addmm_(left, right.float())
    return torch.mm(left, right.float(), out=out)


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
        out, accumulate = left.new_empty(rows, columns), False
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


def _rounds(dtype: torch.dtype) -> bool:
    return native.arithmetic_for(dtype) > Arithmetic.WIDENED


@functools.cache
def _is_mkl_on_amd() -> bool:
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in processor.get("cpu_name", "") and torch.backends.mkl.is_available()


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, remake: Remake | None, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.step, kept = remake or (None, (x,))
        ctx.save_for_backward(*weights, *(kept if any(ctx.needs_input_grad[2:]) else ()))
        return tuple(fastest_product(x, weight.T, weight.dtype) for weight in weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(grad_outs)
        weights, kept = saved[:count], saved[count:]
        if kept:
            x = ctx.step(*kept) if ctx.step else kept[0]
        grad_weights = [
            fastest_product(grad.T, x, weight.dtype) if wanted else None
            for grad, weight, wanted in zip(grad_outs, weights, ctx.needs_input_grad[2:], strict=True)
        ]
        grad_x = None
        if ctx.needs_input_grad[0]:
            for grad, weight in zip(grad_outs, weights, strict=True):
                grad_x = fastest_product(grad, weight, weight.dtype, out=grad_x, accumulate=True)
        return grad_x, None, *grad_weights
