"""Moves the update's linear layers, and Llama-style norms and gated activations, onto our CPU kernels."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mage_kernels.layer_steps import gate_silu, rms_norm
from mage_kernels.product import beats_torch, linear

# By name, since a short probe cannot show what another family does only at far positions or large values.
_KNOWN = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_TOLERANCE = 1e-4


def is_llama_style(layer: Any) -> bool:
    return type(layer).__name__ in _KNOWN and layer.mlp.config.hidden_act == "silu"


def agrees(module: nn.Module, fused: Tensor, stock: Tensor) -> bool:
    """A later transformers may change what a known module does."""
    if (fused - stock).abs().max() > _TOLERANCE * stock.abs().max():
        name = type(module).__name__
        warnings.warn(f"{name} differs from its fused form, so the slower stock one runs", stacklevel=2)
        return False
    return True


@torch.no_grad()
def fuse_steps(decoder: nn.Module) -> None:
    generator = torch.Generator().manual_seed(0)
    layer: Any
    for layer in filter(_is_worth_packing, decoder.modules()):
        layer.forward = partial(_linear, layer)
    for layer in filter(is_llama_style, decoder.modules()):
        for module in layer.modules():
            if type(module).__name__.endswith("RMSNorm"):
                fused, width = partial(_norm, module), len(module.weight)
            elif module is layer.mlp:
                fused, width = partial(_gated_mlp, module), module.gate_proj.in_features
            else:
                continue
            probe = torch.randn(3, width, generator=generator) * torch.tensor([[1e-3], [1], [30]])
            if agrees(module, fused(probe), module.forward(probe)):
                module.forward = fused


def _is_worth_packing(module: nn.Module) -> bool:
    return type(module) is nn.Linear and beats_torch(module.weight)


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias, "native")


def _norm(module: Any, x: Tensor) -> Tensor:
    return rms_norm(x, module.weight, module.variance_epsilon, "native")


def _gated_mlp(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(gate_silu(module.gate_proj(x), module.up_proj(x), "native"))
