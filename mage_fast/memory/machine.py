"""The memory that there is, and what the process holds beside a run's tensors."""

import math
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from mage_fast.base import ranks

GIB = 2**30
# CUDA's context, cuBLAS's workspaces and the graphs; NCCL's buffers; the gaps between torch's blocks.
_CUDA, _NCCL, _GAPS_ON_A_GPU = 0.75 * GIB, 1.0 * GIB, 0.03
# Libraries that load later, their buffers, and the trials.
_LATER_ON_A_CPU, _GAPS_ON_A_CPU = 0.35 * GIB, 0.03
_RESIDENT_STEP = 2**26  # so that a command gets the same plan each time, although its size varies a little


@dataclass(frozen=True)
class Machine:
    """In bytes, for one rank."""

    budget: float
    fixed: float  # held beside the run's tensors
    gaps: float  # the share of the tensors' size that the allocator loses between them
    host: float = math.inf  # beside a GPU

    @property
    def room(self) -> float:
        """For tensors."""
        return (self.budget - self.fixed) / (1 + self.gaps)

    def holding(self, tensors: float) -> float:
        return self.fixed + tensors * (1 + self.gaps)


def machine_for(device: torch.device, max_memory_gb: float, is_here: bool = True) -> Machine:
    """A GPU that is not here has `max_memory_gb`."""
    resident = math.ceil(psutil.Process().memory_info().rss / _RESIDENT_STEP) * _RESIDENT_STEP
    on_host = min(psutil.virtual_memory().available / ranks.count_here() + resident, _limit_of_cgroup())
    if device.type == "cpu":
        return Machine(max_memory_gb * GIB or on_host, resident + _LATER_ON_A_CPU, _GAPS_ON_A_CPU)
    fixed = _CUDA + _NCCL * (ranks.count() > 1)
    if not is_here:
        return Machine(max_memory_gb * GIB, fixed, _GAPS_ON_A_GPU)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    return Machine(min(max_memory_gb * GIB or free, free), fixed, _GAPS_ON_A_GPU, on_host - resident)


def peak_resident_size() -> int:
    """Over the process's whole life."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _limit_of_cgroup(own: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """This rank's share of it. A container or a cluster's job sees all of the machine's memory as free."""
    limits = [math.inf]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (Path(path), *Path(path).parents):
            file = Path(f"{root / controllers}{group}", name)
            if file.is_file() and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits) / ranks.count_here()
