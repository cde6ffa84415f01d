"""Chooses a back end: the fastest one that is present and agrees with the reference on this machine."""

import functools
from typing import NamedTuple

import torch

from mage_kernels import native
from mage_kernels.backend import Backend
from mage_kernels.self_check import check_kernels


class BackendUnavailableError(RuntimeError):
    """A back end that was asked for by name cannot run."""


class BackendChoice(NamedTuple):
    backend: Backend
    description: str
    fallback_reason: str | None = None  # why `auto` had to settle for the reference


def choose_backend(requested: str, device: torch.device) -> BackendChoice:
    if requested == "reference":
        return BackendChoice("reference", describe("reference", device))
    wants_native = requested == "native" or (requested == "auto" and device.type == "cpu")
    backend: Backend = "native" if wants_native else "triton"
    obstacle = why_absent(backend, device) or _why_wrong(backend, device)
    if obstacle is None:
        return BackendChoice(backend, describe(backend, device))
    if requested != "auto":
        raise BackendUnavailableError(obstacle)
    return BackendChoice("reference", describe("reference", device), obstacle)


def describe(backend: Backend, device: torch.device) -> str:
    if backend == "native":
        threads = torch.get_num_threads() if native.module().THREADED else 1
        return f"native (C++, {native.instruction_set()}, threads: {threads})"
    if backend == "triton":
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreted"
        return f"triton ({place}; sampling and advantages in plain torch)"
    return "reference (plain torch)"


def why_absent(backend: Backend, device: torch.device) -> str | None:
    if backend == "native":
        if device.type != "cpu":
            return f"the native kernels run on the CPU, not on {device}"
        try:
            native.module()
        except ImportError as error:
            return f"the C++ kernels did not load ({error}); install GCC or Clang and reinstall mage_fast"
    if backend == "triton":
        try:
            import triton
        except ImportError as error:
            return f"Triton did not load ({error}); it is available on Linux"
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            return "Triton needs a CUDA device, or TRITON_INTERPRET=1 for its slow interpreter"
    return None


@functools.cache
def _why_wrong(backend: Backend, device: torch.device) -> str | None:
    with torch.enable_grad():
        failure = next((result for result in check_kernels(backend, device) if not result.passed), None)
    return (
        None
        if failure is None
        else f"the {backend} {failure.kernel} kernel failed its check ({failure.detail})"
    )
