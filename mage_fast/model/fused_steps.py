"""Moves the update's Llama-style layers onto our kernels, and on a CPU its other linear layers too."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.llama_layer import EachAlone, LlamaLayer, agrees, is_llama_style
from mage_kernels.backend import Kernels
from mage_kernels.layer_steps import gate_silu, rms_norm
from mage_kernels.product import beats_torch, linear


def fuse_steps(decoder: nn.Module, kernels: Kernels) -> None:
    if kernels.layers == "native":
        _fuse_for_a_cpu(decoder)
    elif kernels.layers == "triton":
        for layer in decoder.modules():
            if fused := LlamaLayer.of(layer, kernels, EachAlone):
                layer.forward = fused


@torch.no_grad()
def _fuse_for_a_cpu(decoder: nn.Module) -> None:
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
