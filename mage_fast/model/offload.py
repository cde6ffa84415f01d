"""Tensors that wait off the device: in the host's pinned memory, or in a file that is mapped as needed."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from mage_fast.base.terminal import say_aside
from mage_fast.model.device import OutOfMemory

Item = TypeVar("Item")
STAGED_BYTES = 2**29  # of a checkpoint, which pass through the host's memory together as one file
_ALIGNMENT = 64  # numbers
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def offloaded(shapes: Sequence[torch.Size], folder: Path | None) -> list[Tensor]:
    """Zeros in fp32, on the host. With a folder they are in a file there, which has no name to leave."""
    sizes = (shape.numel() + -shape.numel() % _ALIGNMENT for shape in shapes)
    *starts, total = accumulate(sizes, initial=0)
    memory = _block(4 * max(total, 1), folder)
    return [
        torch.frombuffer(memory, dtype=torch.float32, count=shape.numel(), offset=4 * start).view(shape)
        for shape, start in zip(shapes, starts, strict=True)
    ]


def page_out() -> None:
    """Takes what was read or written in such files out of the process's memory again."""
    for mapping in _mappings:
        mapping.madvise(mmap.MADV_DONTNEED)


def paging_out(items: Iterable[Item]) -> Iterator[Item]:
    """For a loop over tensors that may be in such files."""
    for item in items:
        yield item
        page_out()


def to_host(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor.to("cpu", copy=copy)


def _block(size: int, folder: Path | None) -> mmap.mmap:
    if folder is None:
        return _pinned(size)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
                os.posix_fallocate(file.fileno(), 0, size)
            mapping = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise OutOfMemory(
            f"cannot offload {size / 2**30:.3g} GiB to a file in {folder} ({error.strerror}): "
            "make room there, or name an --out on another disk"
        ) from error
    _mappings.add(mapping)
    return mapping


class _Pinned(mmap.mmap):
    address = 0

    def __del__(self) -> None:
        if self.address:
            _runtime().cudaHostUnregister(self.address)


def _pinned(size: int) -> mmap.mmap:
    """torch's own pinned tensors are rounded up to a power of two, which would waste up to half."""
    memory = _Pinned(-1, size, mmap.MAP_PRIVATE)
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    if code := int(_runtime().cudaHostRegister(address, size, 0)):
        with suppress(RuntimeError):  # CUDA keeps the error for the next launch
            torch.ones(1, device="cuda")
        say_aside(f"warning: cannot pin {size / 2**30:.3g} GiB (CUDA error {code}), so offloading is slower")
    else:
        memory.address = address
    return memory


def _runtime() -> Any:
    return torch.cuda.cudart()
