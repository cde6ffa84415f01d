"""From `--device` to a device that exists."""

import torch

from mage_fast.errors import UsageError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == kind or index.isdecimal()):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device {name} is not there: torch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(int(index or 0))  # Triton launches on the current device, wherever its tensors are
    return torch.device(kind, int(index or 0))
