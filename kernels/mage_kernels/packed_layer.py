"""A Llama-style layer for inference, in two kernel calls. Its reference is transformers' own layer.

Its parts are checked when it is made, since a decode step is too short to check them again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mage_kernels import native
from mage_kernels.packed_linear import PackedWeight

_NO_WEIGHT = 0, 0, 0


class Norm(NamedTuple):
    weight: Tensor | None = None  # None: this step is left out
    epsilon: float = 0.0

    def argument(self, width: int) -> tuple[int, float]:
        return native.vector(self.weight, torch.float32, width), self.epsilon


class Projection(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None = None
    adapter: tuple[PackedWeight, PackedWeight] | None = None  # down, and then up

    def argument(self, inputs: int, outputs: int) -> tuple[object, ...]:
        down, up = self.adapter or (self.weight, self.weight)
        sizes = {(self.weight.inputs, self.weight.outputs), (down.inputs, up.outputs)}
        if sizes != {(inputs, outputs)} or (self.adapter and down.outputs != up.inputs):
            raise ValueError(f"expected a projection from {inputs} numbers to {outputs}, got {sizes}")
        adapter = (down.argument(), up.argument()) if self.adapter else (_NO_WEIGHT, _NO_WEIGHT)
        return self.weight.argument(), native.vector(self.bias, torch.float32, outputs), *adapter


class Branch(NamedTuple):
    """What attention or the MLP adds to the residual stream."""

    projection: Projection
    norm: Norm
    multiplier: float

    def argument(self, inputs: int, width: int) -> tuple[object, ...]:
        return self.projection.argument(inputs, width), self.norm.argument(width), self.multiplier


class BeforeAttention:
    def __init__(
        self,
        norm: Norm,
        into_heads: Projection,
        head_norms: tuple[Norm, Norm],
        heads: tuple[int, ...],
        dim: int,
    ) -> None:
        """`heads` counts those of the queries, the keys and the values."""
        self._parts = norm, into_heads, head_norms  # whose addresses the arguments hold
        self._width, self._heads, self._dim = into_heads.weight.inputs, heads, dim
        self._arguments = (
            norm.argument(self._width),
            into_heads.argument(self._width, sum(heads) * dim),
            *heads[:2],
            *(each.argument(dim) for each in head_norms),
        )

    def __call__(self, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """[tokens, width] and two of [tokens, turned] -> query, key and value, each [tokens, heads, dim]."""
        tokens, turned = cos.shape
        _check_shapes((residual, (tokens, self._width)), (sin, (tokens, turned)))
        if turned % 2 or turned > self._dim:
            raise ValueError(f"heads of {self._dim} numbers cannot turn by {turned} angles")
        heads = residual.new_empty(tokens, sum(self._heads), self._dim)
        rows = native.rows
        native.module().before_attention(rows(residual), *self._arguments, rows(cos), rows(sin), rows(heads))
        return tuple(heads.split_with_sizes(self._heads, 1))


class AfterAttention:
    def __init__(
        self, from_heads: Branch, norm: Norm, into_mlp: Projection, is_gelu: bool, from_mlp: Branch
    ) -> None:
        """The outputs of `into_mlp` are the gates, and then what they multiply."""
        self._parts = from_heads, norm, into_mlp, from_mlp  # whose addresses the arguments hold
        self._attended, self._width = from_heads.projection.weight.inputs, into_mlp.weight.inputs
        inner = from_mlp.projection.weight.inputs
        self._arguments = (
            from_heads.argument(self._attended, self._width),
            norm.argument(self._width),
            into_mlp.argument(self._width, 2 * inner),
            is_gelu,
            from_mlp.argument(inner, self._width),
        )

    def __call__(self, attended: Tensor, residual: Tensor) -> None:
        """Adds to `residual` in place."""
        tokens = residual.shape[0]
        _check_shapes((attended, (tokens, self._attended)), (residual, (tokens, self._width)))
        native.module().after_attention(native.rows(attended), *self._arguments, native.rows(residual))


def _check_shapes(*pairs: tuple[Tensor, tuple[int, int]]) -> None:
    for tensor, shape in pairs:
        if tensor.shape != shape:
            raise ValueError(f"expected shape {shape}, got {tuple(tensor.shape)}")
