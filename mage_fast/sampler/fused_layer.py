"""A Llama-style layer for the sampler on a CPU, in one kernel call where the stock one makes fifty."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.layer_parts import LayerParts, RmsNorm
from mage_fast.model.llama_layer import PROBED_TOKENS, Angles, EachAlone, LlamaLayer, Probe
from mage_fast.model.lora import adapters_change, adapters_of, base_of, is_adapted
from mage_fast.sampler.cached_attention import CachedAttention
from mage_kernels.attention import AttentionShape, Scoring
from mage_kernels.backend import Kernels
from mage_kernels.packed_layer import AfterAttention, BeforeAttention, Branch, Norm, PackedLayer, Projection
from mage_kernels.packed_linear import PackedWeight
from mage_kernels.paged_attention import PageTables


class FusedLayer(nn.Module):
    def __init__(self, parts: LayerParts, scoring: Scoring) -> None:
        super().__init__()
        self._parts, self._scoring = parts, scoring
        self._weights = [PackedWeight(_weight(group)) for group in parts.linears]
        self._assemble()

    def refresh(self) -> None:
        for packed, group in zip(self._weights, self._parts.linears, strict=True):
            packed.repack(_weight(group))
        self._assemble()

    def forward(
        self, hidden: Tensor, *_: Any, position_embeddings: Angles, attend: CachedAttention, **__: Any
    ) -> Tensor:
        """Adds to `hidden`, [1, tokens, width], in place."""
        cos, sin = position_embeddings
        self._packed(hidden[0], cos[0], sin[0], *next(attend.layers), attend.tables)
        return hidden

    @torch.no_grad()
    def _assemble(self) -> None:
        parts = self._parts
        into_heads, from_heads, into_mlp, from_mlp = map(_projection, self._weights, parts.linears)
        first, second = map(_norm, parts.norms_before)
        self._packed = PackedLayer(
            BeforeAttention(first, into_heads, *map(_norm, parts.head_norms or (None, None))),
            AttentionShape(*parts.heads[:2], parts.dim, parts.dim, self._scoring),
            AfterAttention(
                Branch(from_heads, _norm(parts.norms_after[0]), parts.multiplier),
                second,
                into_mlp,
                parts.is_gelu,
                Branch(from_mlp, _norm(parts.norms_after[1]), parts.multiplier),
            ),
        )


def fuse(layer: Any, kernels: Kernels) -> FusedLayer | None:
    """None unless the layer is of a known kind, and both versions agree on a random input."""
    if kernels.paged_attention != "native" or (known := LlamaLayer.of(layer, kernels, EachAlone)) is None:
        return None
    fused, pages = FusedLayer(known.parts, known.scoring), torch.arange(PROBED_TOKENS)
    pools = torch.empty(2, 2, len(pages), known.parts.heads[1], known.parts.dim)  # for each version
    tables = PageTables.build([pages], [len(pages)])
    attend = CachedAttention(zip(*pools, strict=True), pages, tables, "reference")
    return fused if Probe(layer, attend).is_matched_by(fused, kernels.dtype) else None


def _norm(norm: RmsNorm | None) -> Norm:
    return Norm() if norm is None else Norm(norm.weight.detach(), norm.epsilon)


def _merges(layer: Any) -> bool:
    """Only fp32 keeps so small a change as an adapter's."""
    return is_adapted(layer) and base_of(layer).weight.dtype == torch.float32


@torch.no_grad()
def _weight(layers: Sequence[Any]) -> Tensor:
    return torch.cat(
        [
            base_of(each).weight + adapters_change(each) if _merges(each) else base_of(each).weight
            for each in layers
        ]
    )


def _projection(weight: PackedWeight, layers: Sequence[Any]) -> Projection:
    biases = [bias for layer in layers if (bias := base_of(layer).bias) is not None]
    adapter = None
    if is_adapted(layers[0]) and not _merges(layers[0]):
        downs, ups, scale = adapters_of(layers)
        adapter = PackedWeight(torch.cat([*downs])), PackedWeight(scale * torch.block_diag(*ups))
    return Projection(weight, torch.cat(biases) if biases else None, adapter)
