"""A Llama-style layer as matrix products and the fused steps between them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.attention import Attend
from mage_fast.model.layer_parts import LayerParts, RmsNorm, is_llama_style
from mage_fast.model.precision import widened_in_turn
from mage_kernels.attention import Scoring
from mage_kernels.backend import Backend, Kernels
from mage_kernels.layer_steps import add_norm, gated, norm_rotate, rms_norm
from mage_kernels.linears import Remake
from mage_kernels.self_check import TOLERANCES

PROBED_TOKENS = 3
Angles = tuple[Tensor, ...]  # the cosines and sines, each [1, tokens, dim]
Products = Callable[[Tensor, Remake | None], Sequence[Tensor]]  # of linear layers that read the same input


class Probe:
    """A stock layer's result on a random input, in fp32, with `attend` or a stand-in for attention."""

    def __init__(self, layer: Any, attend: Attend | None = None) -> None:
        self._attend = attend or self._mix
        self._layer, parts, generator = layer, LayerParts.of(layer), torch.Generator().manual_seed(0)
        device, turned = layer.input_layernorm.weight.device, parts.dim - 2 * parts.turns_part_of_a_head
        self._hidden = torch.randn(1, PROBED_TOKENS, parts.width, generator=generator).to(device) / 100
        self._angles = tuple(torch.randn(2, 1, PROBED_TOKENS, turned, generator=generator).to(device))
        self._expected = self._result(partial(type(layer).forward, layer))

    def is_matched_by(self, forward: Callable[..., Tensor], dtype: torch.dtype = torch.float32) -> bool:
        """A later transformers may change what a known layer does."""
        gap = (self._result(forward) - self._expected).abs().max()
        if gap > TOLERANCES[dtype] * self._expected.abs().max():
            name = type(self._layer).__name__
            warnings.warn(f"{name} differs from its fused form, so the slower stock one runs", stacklevel=2)
            return False
        return True

    @torch.no_grad()
    def _result(self, forward: Callable[..., Tensor]) -> Tensor:
        with widened_in_turn(self._layer):
            return forward(self._hidden.clone(), position_embeddings=self._angles, attend=self._attend)

    def _mix(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.scoring = scoring
        return query + (key - 2 * value).repeat_interleave(query.shape[1] // key.shape[1], 1)


class EachAlone:
    """The layers' own forward passes, with their adapters if they have any."""

    def __init__(self, *layers: nn.Module) -> None:
        self._layers = layers

    def __call__(self, x: Tensor, _: Remake | None) -> list[Tensor]:
        return [layer(x) for layer in self._layers]


@dataclass(frozen=True)
class LlamaLayer:
    parts: LayerParts
    scoring: Scoring
    backend: Backend
    dtype: torch.dtype
    products: tuple[Products, ...]  # of `parts.linears`

    @classmethod
    def of(cls, layer: Any, kernels: Kernels, products: Callable[..., Products]) -> "LlamaLayer | None":
        """None unless the layer is of a known kind, and both versions agree on a random input."""
        if not is_llama_style(layer):
            return None
        parts, probe = LayerParts.of(layer), Probe(layer)
        alone = tuple(EachAlone(*group) for group in parts.linears)
        plain = cls(parts, probe.scoring, "reference", torch.float32, alone)  # kernels have their own check
        if not probe.is_matched_by(plain):
            return None
        chosen = tuple(products(*group) for group in parts.linears)
        return replace(plain, backend=kernels.layers, dtype=kernels.activation_dtype, products=chosen)

    def __call__(
        self, hidden: Tensor, *_: Any, position_embeddings: Angles, attend: Attend, **__: Any
    ) -> Tensor:
        """As the stock layer's, on [1, tokens, width]."""
        residual, update = self.run(hidden.squeeze(0), None, position_embeddings, attend)
        return (residual + update).unsqueeze(0)

    def run(
        self, residual: Tensor, update: Tensor | None, angles: Angles, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """The residual stream comes and goes with an update that the next norm can add as it reads."""
        parts, (into_heads, from_heads, into_mlp, from_mlp) = self.parts, self.products
        residual, heads = self._project(residual, update, parts.norms_before[0], into_heads)
        (update,) = from_heads(attend(*self._turned(heads, angles), self.scoring).flatten(1), None)
        update = self._finished(update, parts.norms_after[0])
        residual, inner = self._project(residual, update, parts.norms_before[1], into_mlp)
        halves = tuple(inner if len(inner) == 2 else inner[0].chunk(2, 1))
        gate = partial(gated, is_gelu=parts.is_gelu, backend=self.backend)
        (update,) = from_mlp(gate(*halves), Remake(gate, halves))
        return residual, self._finished(update, parts.norms_after[1])

    def _project(
        self, residual: Tensor, update: Tensor | None, norm: RmsNorm, products: Products
    ) -> tuple[Tensor, Sequence[Tensor]]:
        weight, again = norm.weight, partial(rms_norm, epsilon=norm.epsilon, backend=self.backend)
        residual, normed = add_norm(residual, update, weight, norm.epsilon, self.dtype, self.backend)
        # On a GPU the result is in 16 bits, and too small to be worth another launch.
        return residual, products(
            normed, Remake(again, (residual, weight)) if self.backend == "native" else None
        )

    def _turned(self, projected: Sequence[Tensor], angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        parts, (cos, sin) = self.parts, angles
        heads = [each.unflatten(1, (-1, parts.dim)) for each in projected]
        query, key, value = heads if len(heads) == 3 else heads[0].split_with_sizes(parts.heads, 1)
        if value.requires_grad:  # attention keeps it, and with it all that it is a part of
            value = value.contiguous()
        norms = None
        if parts.head_norms:
            norms = parts.head_norms[0].weight, parts.head_norms[1].weight, parts.head_norms[0].epsilon
        return *norm_rotate(query, key, norms, cos[0], sin[0], self.backend), value

    def _finished(self, update: Tensor, norm: RmsNorm | None) -> Tensor:
        if norm is not None:
            update = rms_norm(update, norm.weight, norm.epsilon, self.backend)
        return update if self.parts.multiplier == 1 else update * self.parts.multiplier
