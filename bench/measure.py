"""Clocks and memory gauges, and the machine's own limits."""

import contextlib
import ctypes
import gc
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from bench.setting import Setting
from mage_kernels.product import product

# The side of a square matrix product, and the floats that are read.
_PROBES = {"smoke": (256, 2**20), "quick": (1536, 2**27), "full": (2304, 2**27), "gpu": (8192, 2**29)}


class Rates(NamedTuple):
    flops: float  # of a large matrix product, a second
    bytes: float  # read from memory, a second


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object]) -> float:
    started = now()
    work()
    return now() - started


def machine_rates(setting: Setting) -> Rates:
    """Each is the best of several ways, since a slow one would flatter us."""
    side, floats = _PROBES["gpu" if setting.on_gpu and setting.size != "smoke" else setting.size]
    memory = torch.ones(floats, device=setting.device) if setting.on_gpu else _kept_ones(floats)
    return Rates(2 * side**3 / _fastest(_products(setting, side)), memory.nbytes / _fastest(_reads(memory)))


def _fastest(ways: Iterator[Callable[[], object]]) -> float:
    def typical(work: Callable[[], object]) -> float:
        work()
        return median(seconds_of(work) for _ in range(3))

    return min(map(typical, ways))


def _products(setting: Setting, side: int) -> Iterator[Callable[[], object]]:
    """Torch's and ours, in the three layouts that training uses."""
    wide = torch.randn(3, side, side, device=setting.device)
    a, b, out = wide if setting.why_torch_crawls else wide.to(setting.dtype)  # then widening is torch's best
    for pair in (a, b), (a, b.T), (a.T, b):
        yield partial(torch.mm, *pair, out=out)
    if not setting.on_gpu:
        a, b, out = wide
        for pair in (a, b), (a, b.T), (a.T, b):
            yield partial(product, *pair, setting.dtype, out=out)


def _reads(memory: torch.Tensor) -> Iterator[Callable[[], object]]:
    """A core fetches several streams at once faster than the one stream of a sum."""
    yield memory.sum
    yield partial(torch.dot, *memory.chunk(2))
    for width in 2**12, 2**14:
        yield partial(torch.mv, memory.view(-1, width), memory.new_ones(width))


@cache
def _kept_ones(count: int) -> torch.Tensor:
    """Faulting them in again would take longer than most benchmarks."""
    return torch.ones(count)


class PeakMemory:
    """The most in use since this was made, above what was in use then. Unknown on a CPU outside Linux."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu, self._start = on_gpu, None
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self._start = torch.cuda.memory_allocated()
            return
        with contextlib.suppress(OSError, AttributeError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
            self._start = _status_bytes("VmRSS")

    def bytes(self) -> int | None:
        if self._start is None:
            return None
        return (torch.cuda.max_memory_allocated() if self._on_gpu else _status_bytes("VmHWM")) - self._start


def peak_resident_size(command: list[str]) -> int:
    """In bytes, of a program that must succeed. It is started by a small one, whose size it inherits."""
    watcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", watcher, *command])) * (
        1 if sys.platform == "darwin" else 1024
    )


def _status_bytes(name: str) -> int:
    (kilobytes,) = re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
