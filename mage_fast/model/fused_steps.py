"""Moves the update's Llama-style layers onto our kernels, and on a CPU its other linear layers too."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mage_fast.model.llama_layer import EachAlone, LlamaLayer, Products
from mage_fast.model.lora import adapters_of, base_of
from mage_fast.model.precision import PRODUCTS, matrix_of
from mage_kernels.backend import Backend, Kernels
from mage_kernels.linears import Remake, linears
from mage_kernels.product import LEAST_WIDTH, beats_torch


def fuse_steps(decoder: nn.Module, kernels: Kernels) -> None:
    if kernels.layers == "reference":
        return
    layer: Any
    for layer in decoder.modules():
        if fused := LlamaLayer.of(layer, kernels, partial(_products, kernels.layers)):
            layer.forward = fused
        elif kernels.layers == "native" and _needs_our_product(layer):
            layer.forward = partial(_alone, layer)


def _products(backend: Backend, *layers: Any) -> Products:
    weight = base_of(layers[0]).weight
    if backend == "native" and weight.dtype == torch.float32 and min(weight.shape) < LEAST_WIDTH:
        return EachAlone(*layers)
    return partial(_together, layers, backend)


def _needs_our_product(layer: Any) -> bool:
    return type(layer) in PRODUCTS and (layer.weight.dtype != torch.float32 or beats_torch(layer.weight))


def _together(layers: tuple[Any, ...], backend: Backend, x: Tensor, remake: Remake | None) -> list[Tensor]:
    bases = list(map(base_of, layers))
    outs = linears(x, list(map(matrix_of, bases)), adapters_of(layers), backend, remake)
    return [out if base.bias is None else out.add_(base.bias) for base, out in zip(bases, outs, strict=True)]


def _alone(layer: nn.Module, x: Tensor) -> Tensor:
    return _together((layer,), "native", x.reshape(-1, x.shape[-1]), None)[0].view(*x.shape[:-1], -1)
