"""Loads the C++ module that suits this CPU, and turns tensors into its checked arguments."""

import functools
import importlib
from types import ModuleType

import torch  # before the extension, so that both use torch's OpenMP threads
from torch import Tensor

_MODULE_BY_CAPABILITY = {"AVX512": "avx512", "AVX2": "avx2"}


def instruction_set() -> str:
    """Follows torch's own choice, which the ATEN_CPU_CAPABILITY variable can lower."""
    return _MODULE_BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), "portable")


@functools.cache
def module() -> ModuleType:
    return importlib.import_module(f"mage_kernels._cpu_{instruction_set()}")


def vector(tensor: Tensor | None, dtype: torch.dtype, length: int) -> int:
    """The address of `length` contiguous elements; null for None."""
    if tensor is None:
        return 0
    check_type(tensor, dtype)
    check_vector(tensor, dtype, length)
    return tensor.data_ptr()


def check_vector(tensor: Tensor | None, dtype: torch.dtype, length: int) -> None:
    if tensor is not None and (tensor.dtype, tensor.numel(), tensor.is_contiguous()) != (dtype, length, True):
        given = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        raise ValueError(f"expected {length} contiguous elements of {dtype}, got {given}")


def rows(tensor: Tensor) -> tuple[int, ...]:
    """A float tensor as a `Matrix` (2 dimensions) or as `Heads` (3): address, outer strides, sizes."""
    check_type(tensor, torch.float32)
    *outer, last = tensor.stride()
    *_, count, width = tensor.shape
    if last != 1 and width != 1:
        raise ValueError(f"the last dimension must be contiguous, got strides {tensor.stride()}")
    return tensor.data_ptr(), *outer, count, width


def strided(matrix: Tensor) -> tuple[int, ...]:
    check_type(matrix, torch.float32)
    return matrix.data_ptr(), *matrix.stride()


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def check_type(tensor: Tensor, dtype: torch.dtype) -> None:
    if not tensor.is_cpu or tensor.dtype != dtype:
        raise TypeError(f"native kernels need {dtype} on the CPU, got {tensor.dtype} on {tensor.device}")
