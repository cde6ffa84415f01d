"""The device that a run uses, its precision, and what to say when it lacks memory or a kernel."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mage_fast.base import ranks
from mage_fast.base.errors import UsageError, one_line
from mage_kernels.selection import BackendUnavailableError


def choose_device(name: str, backend: str = "auto") -> torch.device:
    """A GPU also becomes the current one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and backend != "native" else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == kind or index.isdecimal()):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if ranks.count() > 1:
        if index and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            raise UsageError(f"--device {name} would put several ranks on one card: use --device cuda")
        index = index or os.environ.get("LOCAL_RANK", "0")
        name = f"cuda:{index}"
    if int(index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device {name} is not there: torch sees {torch.cuda.device_count()} CUDA devices")
    try:
        torch.cuda.set_device(int(index or 0))  # Triton launches on the current device, not its tensors'
    except RuntimeError as error:
        raise UsageError(f"--device {name} does not start: {one_line(error)}") from error
    return torch.device(kind, int(index or 0))


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        precision = "bf16" if has_bf16 else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


@contextmanager
def unavailable_as_mistake() -> Iterator[None]:
    try:
        yield
    except BackendUnavailableError as error:
        raise UsageError(str(error)) from error


class OutOfMemory(UsageError):
    """Work did not fit, and has changed no weight."""

    def __init__(self, message: str, fitting_context: int = 0) -> None:
        super().__init__(message)
        self.fitting_context = fitting_context  # tokens that are likely to fit; 0 if that is not known


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuBLAS and Triton report it as a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(s in str(error) for s in signs)


@contextmanager
def memory_for(purpose: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(f"out of memory for {purpose}: {remedy}") from error
