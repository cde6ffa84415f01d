"""Linear layers that read the same input, with their LoRA adapters, forward and backward.

Beside torch's own, they add up the input's gradient inside the products, give the weights' gradients in fp32
with no rounding on the way, and need not keep their input.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mage_kernels.backend import Backend
from mage_kernels.product import fastest_product, wide_product


class Remake(NamedTuple):
    """A cheap step, which the backward pass repeats so that its result need not be kept."""

    step: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


class Adapters(NamedTuple):
    """One for each layer, of one rank. It adds scale * up @ down to the weight."""

    downs: Sequence[Tensor] = ()
    ups: Sequence[Tensor] = ()
    scale: float = 0.0


def linears(
    x: Tensor, weights: Sequence[Tensor], adapters: Adapters, backend: Backend, remake: Remake | None = None
) -> Sequence[Tensor]:
    """[tokens, inputs] -> x @ weight.T for each, in the type of `x`. `remake` is what made `x`."""
    downs, ups, scale = adapters
    if backend != "reference":
        return _Linears.apply(x, backend == "native", remake, scale, len(weights), *weights, *downs, *ups)
    if downs:
        weights = [weight + scale * up @ down for weight, down, up in zip(weights, downs, ups, strict=True)]
    return [x @ weight.to(x.dtype).T for weight in weights]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, is_native: bool, remake: Remake | None, scale: float, count: int, *given: Tensor
    ) -> tuple[Tensor, ...]:
        weights, downs, ups = given[:count], given[count : 2 * count], given[2 * count :]
        outs = tuple(_product(x, weight.T, is_native) for weight in weights)
        adapters = []
        if downs:
            down, *cast_ups = _cast(downs, ups, x)
            adapters = [low := x @ down.T, down, *cast_ups]
            for out, part, up in zip(outs, low.chunk(count, 1), cast_ups, strict=True):
                out.addmm_(part, up.T, alpha=scale)
        ctx.step, kept = remake or (None, (x,))
        ctx.is_native, ctx.scale, ctx.sizes = is_native, scale, (count, count + len(adapters))
        ctx.save_for_backward(*weights, *adapters, *(kept if any(ctx.needs_input_grad[5:]) else ()))
        return outs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        saved, (count, end), wanted = ctx.saved_tensors, ctx.sizes, ctx.needs_input_grad[5:]
        weights, adapters, kept = saved[:count], saved[count:end], saved[end:]
        if kept:
            x = ctx.step(*kept) if ctx.step else kept[0]
        grads: list[Tensor | None] = [None] * len(wanted)
        grad_x = None
        for place, (grad, weight) in enumerate(zip(grad_outs, weights, strict=True)):
            if wanted[place]:
                grads[place] = fastest_product(grad.T, x, weight.dtype) if ctx.is_native else _wide(grad.T, x)
            if ctx.needs_input_grad[0]:
                grad_x = _product(grad, weight, ctx.is_native, onto=grad_x)
        if adapters:
            low, down, *ups = adapters
            grad_low = torch.empty_like(low)
            for grad, up, part in zip(grad_outs, ups, grad_low.chunk(count, 1), strict=True):
                torch.mm(grad, up, out=part)
            if grad_x is not None:
                grad_x.addmm_(grad_low, down, alpha=ctx.scale)
            if any(wanted[count:]):
                parts = zip(grad_outs, low.chunk(count, 1), strict=True)
                grad_ups = [_wide(grad.T, part, ctx.scale) for grad, part in parts]
                grads[count:] = *_wide(grad_low.T, x, ctx.scale).chunk(count), *grad_ups
        return grad_x, None, None, None, None, *grads


def _product(left: Tensor, weight: Tensor, is_native: bool, onto: Tensor | None = None) -> Tensor:
    if is_native:
        return fastest_product(left, weight, weight.dtype, out=onto, accumulate=True)
    return left @ weight.to(left.dtype) if onto is None else onto.addmm_(left, weight.to(left.dtype))


def _wide(left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    out = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    wide_product(left, right, out=out, scale=scale)
    return out


def _cast(downs: Sequence[Tensor], ups: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """The downs as one matrix, and then the ups. On a GPU that is one launch."""
    down = like.new_empty(len(downs) * len(downs[0]), like.shape[1])
    copies = [like.new_empty(up.shape) for up in ups]
    torch._foreach_copy_([*down.chunk(len(downs)), *copies], [*downs, *ups])
    return [down, *copies]
