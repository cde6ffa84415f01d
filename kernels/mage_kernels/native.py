"""Loads the C++ module that suits this CPU, and turns tensors into its checked arguments."""

import enum
import functools
import importlib
import math
from types import ModuleType

import numpy as np
import torch  # before the extension, so that both use torch's OpenMP threads
from torch import Tensor

_MODULE_BY_CAPABILITY = {"AVX512": "avx512", "AVX2": "avx2"}
_LARGE_BYTES, _LINE_BYTES = 2**18, 64


class Arithmetic(enum.IntEnum):
    """How a product multiplies. All but the first are for bf16, from the slowest to the fastest."""

    FP32 = 0
    WIDENED = 1
    AVX512_BF16 = 2
    AMX = 3


def instruction_set() -> str:
    """Follows torch's own choice, which the ATEN_CPU_CAPABILITY variable can lower."""
    return _MODULE_BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), "portable")


@functools.cache
def module() -> ModuleType:
    return importlib.import_module(f"mage_kernels._cpu_{instruction_set()}")


@functools.cache
def bf16_arithmetic() -> Arithmetic:
    """The fastest that this processor has, and that the compiler knew."""
    return Arithmetic(module().best_bf16_arithmetic())


def arithmetic_for(dtype: torch.dtype) -> Arithmetic:
    return bf16_arithmetic() if dtype == torch.bfloat16 else Arithmetic.FP32


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """For a kernel's result. A large one is numpy's, which asks Linux for huge pages.

    glibc also cannot put one of torch's aligned blocks into the hole that an equal one left, and a pass
    would so take twice its size.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    aligned = memory[-memory.ctypes.data % _LINE_BYTES :][:size]
    return torch.from_numpy(aligned.view(f"i{dtype.itemsize}").reshape(shape)).view(dtype).detach()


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


def rows(tensor: Tensor, dtype: torch.dtype = torch.float32) -> tuple[int, ...]:
    """A float tensor as a `Matrix` (2 dimensions) or as `Heads` (3): address, outer strides, sizes."""
    check_type(tensor, dtype)
    *outer, last = tensor.stride()
    *_, count, width = tensor.shape
    if last != 1 and width != 1:
        raise ValueError(f"the last dimension must be contiguous, got strides {tensor.stride()}")
    return tensor.data_ptr(), *outer, count, width


def pools(keys: Tensor, values: Tensor) -> list[tuple[int, ...]]:
    """Each is [tokens, heads, dim]. Both are fp32, or both are bf16."""
    is_bf16 = keys.dtype == torch.bfloat16
    return [(*rows(each, torch.bfloat16 if is_bf16 else torch.float32), is_bf16) for each in (keys, values)]


def strided(matrix: Tensor) -> tuple[int, ...]:
    check_type(matrix, torch.float32)
    return matrix.data_ptr(), *matrix.stride()


def source(matrix: Tensor) -> tuple[int, ...]:
    is_bf16 = matrix.dtype == torch.bfloat16
    check_type(matrix, torch.bfloat16 if is_bf16 else torch.float32)
    return matrix.data_ptr(), *matrix.stride(), is_bf16


def with_a_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def check_type(tensor: Tensor, dtype: torch.dtype) -> None:
    if not tensor.is_cpu or tensor.dtype != dtype:
        raise TypeError(f"native kernels need {dtype} on the CPU, got {tensor.dtype} on {tensor.device}")
