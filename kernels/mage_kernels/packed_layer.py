"""A Llama-style layer for inference, in one kernel call. Its reference is transformers' own layer.

Its parts are checked when it is made, since a decode step is too short to check them again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mage_kernels import native
from mage_kernels.attention import AttentionShape
from mage_kernels.packed_linear import PackedWeight
from mage_kernels.paged_attention import PageTables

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


class BeforeAttention(NamedTuple):
    norm: Norm
    into_heads: Projection  # the queries, the keys, and then the values
    query_norm: Norm
    key_norm: Norm


class AfterAttention(NamedTuple):
    from_heads: Branch
    norm: Norm
    into_mlp: Projection  # the gates, and then what they multiply
    is_gelu: bool
    from_mlp: Branch


class PackedLayer:
    def __init__(self, before: BeforeAttention, attention: AttentionShape, after: AfterAttention) -> None:
        self._parts = before, after  # whose addresses the arguments hold
        heads, shared, dim, value_dim, self._scoring = attention
        width, inner = before.into_heads.weight.inputs, after.from_mlp.projection.weight.inputs
        if heads % shared or dim != value_dim:
            raise ValueError(f"a Llama-style layer cannot have the heads of {attention}")
        self._width, self._page = width, (shared, dim)
        self._before = (
            before.norm.argument(width),
            before.into_heads.argument(width, (heads + 2 * shared) * dim),
            before.query_norm.argument(dim),
            before.key_norm.argument(dim),
        )
        self._after = (
            after.from_heads.argument(heads * dim, width),
            after.norm.argument(width),
            after.into_mlp.argument(width, 2 * inner),
            after.is_gelu,
            after.from_mlp.argument(inner, width),
        )

    def __call__(
        self,
        residual: Tensor,
        cos: Tensor,
        sin: Tensor,
        key_pages: Tensor,
        value_pages: Tensor,
        tables: PageTables,
    ) -> None:
        """Adds to `residual`, [tokens, width], and fills its pages. The angles are [tokens, turned]."""
        (tokens, turned), pool = cos.shape, (key_pages.shape[0], *self._page)
        shapes = residual.shape, sin.shape, key_pages.shape, value_pages.shape
        if shapes != ((tokens, self._width), (tokens, turned), pool, pool) or turned % 2 or turned > pool[2]:
            raise ValueError(
                f"these do not fit a layer of {self._width} with pages of {self._page}: {shapes}"
            )
        tables.check(tokens, pool[0])
        pools = native.pools(key_pages, value_pages)
        matrices = native.rows(residual), native.rows(cos), native.rows(sin)
        native.module().packed_layer(
            *matrices, self._before, *pools, tables.argument, self._scoring, self._after
        )
