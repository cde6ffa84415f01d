"""Clocks and memory gauges, and the machine's own limits."""

import contextlib
import ctypes
import gc
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from bench.setting import Setting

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
    side, floats = _PROBES["gpu" if setting.on_gpu and setting.size != "smoke" else setting.size]
    a, b, out = setting.normal(3, side, side)
    memory = torch.ones(floats, device=setting.device) if setting.on_gpu else _kept_ones(floats)

    def typical(work: Callable[[], object]) -> float:
        work()
        return median(seconds_of(work) for _ in range(3))

    # The best of the three layouts that training uses, since a slow one would flatter us.
    fastest = min(typical(partial(torch.mm, *pair, out=out)) for pair in ((a, b), (a, b.T), (a.T, b)))
    return Rates(2 * side**3 / fastest, memory.nbytes / typical(memory.sum))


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
