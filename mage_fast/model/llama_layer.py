"""A Llama-style layer as matrix products and the fused steps between them, for a GPU's sampler and update."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.attention import Attend
from mage_fast.model.precision import widened_in_turn
from mage_kernels.attention import Scoring
from mage_kernels.backend import Backend, Kernels
from mage_kernels.layer_steps import add_norm, gate_silu, norm_rotate

# By name, since a short probe cannot show what another family does only at far positions or large values.
_KNOWN = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_TOLERANCE = 1e-4
Angles = tuple[Tensor, ...]  # the cosines and sines, each [1, tokens, dim]
Products = Callable[[Tensor], list[Tensor]]  # of linear layers that read the same input


def is_llama_style(layer: Any) -> bool:
    return type(layer).__name__ in _KNOWN and layer.mlp.config.hidden_act == "silu"


def agrees(module: nn.Module, fused: Tensor, stock: Tensor) -> bool:
    """A later transformers may change what a known module does."""
    if (fused - stock).abs().max() > _TOLERANCE * stock.abs().max():
        name = type(module).__name__
        warnings.warn(f"{name} differs from its fused form, so the slower stock one runs", stacklevel=2)
        return False
    return True


class Probe:
    """A stock layer's result on a random input, in fp32, with a stand-in for attention."""

    def __init__(self, layer: Any) -> None:
        self._layer, generator = layer, torch.Generator().manual_seed(0)
        device, attention = layer.input_layernorm.weight.device, layer.self_attn
        self._hidden = torch.randn(1, 3, attention.q_proj.in_features, generator=generator).to(device) / 100
        self._angles = tuple(torch.randn(2, 1, 3, attention.head_dim, generator=generator).to(device))
        self._expected = self._result(lambda *inputs, **named: type(layer).forward(layer, *inputs, **named))

    def is_matched_by(self, forward: Callable[..., Tensor]) -> bool:
        return agrees(self._layer, self._result(forward), self._expected)

    @torch.no_grad()
    def _result(self, forward: Callable[..., Tensor]) -> Tensor:
        with widened_in_turn(self._layer):
            return forward(self._hidden.clone(), position_embeddings=self._angles, attend=self._mix)

    def _mix(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.scoring = scoring
        return query + (key - 2 * value).repeat_interleave(query.shape[1] // key.shape[1], 1)


class EachAlone:
    """The layers' own forward passes, with their adapters if they have any."""

    def __init__(self, *layers: nn.Module) -> None:
        self._layers = layers

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in self._layers]


@dataclass(frozen=True)
class LlamaLayer:
    stock: Any
    scoring: Scoring
    backend: Backend
    dtype: torch.dtype
    into_heads: Products
    from_heads: Products
    into_mlp: Products
    from_mlp: Products

    @classmethod
    def of(cls, layer: Any, kernels: Kernels, products: Callable[..., Products]) -> "LlamaLayer | None":
        """None unless the layer is of a known kind, and both versions agree on a random input."""
        if not is_llama_style(layer):
            return None
        attention, mlp, probe = layer.self_attn, layer.mlp, Probe(layer)
        groups = {
            "into_heads": (attention.q_proj, attention.k_proj, attention.v_proj),
            "from_heads": (attention.o_proj,),
            "into_mlp": (mlp.gate_proj, mlp.up_proj),
            "from_mlp": (mlp.down_proj,),
        }
        alone = {name: EachAlone(*group) for name, group in groups.items()}
        plain = cls(layer, probe.scoring, "reference", torch.float32, **alone)  # kernels have their own check
        if not probe.is_matched_by(plain):
            return None
        chosen: dict[str, Any] = {name: products(*group) for name, group in groups.items()}
        return replace(plain, backend=kernels.layers, dtype=kernels.dtype, **chosen)

    def __call__(self, hidden: Tensor, *, position_embeddings: Angles, attend: Attend, **_: Any) -> Tensor:
        """As the stock layer's, on [1, tokens, width]."""
        residual, update = self.run(hidden.squeeze(0), None, position_embeddings, attend)
        return (residual + update).unsqueeze(0)

    def run(
        self, residual: Tensor, update: Tensor | None, angles: Angles, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """The residual stream comes and goes with an update that the next norm can add as it reads."""
        attention, (cos, sin) = self.stock.self_attn, angles
        residual, normed = self._add_norm(residual, update, self.stock.input_layernorm)
        query, key, value = (each.unflatten(1, (-1, attention.head_dim)) for each in self.into_heads(normed))
        norms = None
        if hasattr(attention, "q_norm"):
            norms = attention.q_norm.weight, attention.k_norm.weight, attention.q_norm.variance_epsilon
        query, key = norm_rotate(query, key, norms, cos[0], sin[0], self.backend)
        (update,) = self.from_heads(attend(query, key, value, self.scoring).flatten(1))
        residual, normed = self._add_norm(residual, update, self.stock.post_attention_layernorm)
        gate, up = self.into_mlp(normed)
        return residual, self.from_mlp(gate_silu(gate, up, self.backend))[0]

    def _add_norm(self, residual: Tensor, update: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
        return add_norm(residual, update, norm.weight, norm.variance_epsilon, self.dtype, self.backend)
