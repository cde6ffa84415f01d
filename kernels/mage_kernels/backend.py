"""Which implementation of the kernels runs."""

from typing import Literal, NamedTuple

import torch

from mage_kernels import native

Backend = Literal["native", "reference"]


class BackendUnavailableError(RuntimeError):
    """A back end that was asked for by name cannot run."""


class BackendChoice(NamedTuple):
    backend: Backend
    description: str
    fallback_reason: str | None = None  # why `auto` had to settle for the reference


def choose_backend(requested: str, device: torch.device) -> BackendChoice:
    reference = BackendChoice("reference", "reference (plain torch)")
    if requested == "reference":
        return reference
    if requested not in ("auto", "native"):
        raise BackendUnavailableError(f"this version has no {requested} kernels")
    obstacle = _obstacle_to_native(device)
    if obstacle is None:
        threads = torch.get_num_threads() if native.module().THREADED else 1
        return BackendChoice("native", f"native (C++, {native.instruction_set()}, threads: {threads})")
    if requested == "native":
        raise BackendUnavailableError(obstacle)
    return reference._replace(fallback_reason=obstacle)


def _obstacle_to_native(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"the native kernels run on the CPU, not on {device}"
    try:
        native.module()
    except ImportError as error:
        return f"the C++ kernels did not load ({error}); install GCC or Clang and reinstall mage_fast"
    return None
