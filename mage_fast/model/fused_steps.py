"""Moves the update's Llama-style layers onto our kernels, and on a CPU its other linear layers too."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.llama_layer import EachAlone, LlamaLayer, Products
from mage_fast.model.lora import base_of, factors, is_adapted
from mage_fast.model.precision import PRODUCTS, matrix_of
from mage_kernels.backend import Kernels
from mage_kernels.product import LEAST_WIDTH, Remake, beats_torch, linears


def fuse_steps(decoder: nn.Module, kernels: Kernels) -> None:
    if kernels.layers == "reference":
        return
    layer: Any
    for layer in decoder.modules():
        if fused := LlamaLayer.of(layer, kernels, _products if kernels.layers == "native" else EachAlone):
            layer.forward = fused
        elif kernels.layers == "native" and _needs_our_product(layer):
            layer.forward = partial(_linear, layer)


class CpuProducts:
    """Linear layers that read the same input, with their adapters. They keep no input that can be remade."""

    def __init__(self, *layers: Any) -> None:
        self._layers = layers

    def __call__(self, x: Tensor, remake: Remake | None) -> Sequence[Tensor]:
        bases = list(map(base_of, self._layers))
        adapters = {place: factors(layer) for place, layer in enumerate(self._layers) if is_adapted(layer)}
        outs = linears(x, [*map(matrix_of, bases), *(down for down, _, _ in adapters.values())], remake)
        for low, (place, (_, up, scale)) in zip(outs[len(bases) :], adapters.items(), strict=True):
            outs[place].addmm_(low, up.T, alpha=scale)
        return [
            out if base.bias is None else out.add_(base.bias) for base, out in zip(bases, outs, strict=False)
        ]


def _products(*layers: Any) -> Products:
    weight = base_of(layers[0]).weight
    is_small = weight.dtype == torch.float32 and min(weight.shape) < LEAST_WIDTH
    return EachAlone(*layers) if is_small else CpuProducts(*layers)


def _needs_our_product(layer: Any) -> bool:
    return type(layer) in PRODUCTS and (layer.weight.dtype != torch.float32 or beats_torch(layer.weight))


def _linear(layer: nn.Module, x: Tensor) -> Tensor:
    return CpuProducts(layer)(x.reshape(-1, x.shape[-1]), None)[0].view(*x.shape[:-1], -1)
