"""Loads the CUDA module, and launches its kernels on torch's current stream."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

FLOAT_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as in csrc/cuda/bindings.cu


@functools.cache
def module() -> ModuleType:
    return importlib.import_module("mage_kernels._cuda")


def launch(name: str, first: Tensor, *others: Tensor | float | None) -> None:
    """Tensors go as addresses. The caller has checked their shapes, types and strides."""
    tensors = [argument for argument in (first, *others) if isinstance(argument, Tensor)]
    if not first.is_cuda or any(tensor.device != first.device for tensor in tensors):
        devices = ", ".join(str(tensor.device) for tensor in tensors)
        raise TypeError(f"a CUDA kernel needs its tensors on one GPU, got {devices}")
    with torch.cuda.device(first.device):
        stream = torch.cuda.current_stream().cuda_stream
        getattr(module(), name)(first.device.index, stream, *map(as_argument, (first, *others)))


def as_argument(value: Tensor | float | None) -> float:
    return value.data_ptr() if isinstance(value, Tensor) else 0 if value is None else value
