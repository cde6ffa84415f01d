"""The process's settings during a run. A caller's do not reach the run, and are put back after it."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
import torch
import transformers

from mage_fast.memory.planner import MemoryPlan

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_AT_START = {
    _TRIM_THRESHOLD: ("MALLOC_TRIM_THRESHOLD_", 128 * 1024),
    _MMAP_THRESHOLD: ("MALLOC_MMAP_THRESHOLD_", 128 * 1024),
    _MMAP_MAX: ("MALLOC_MMAP_MAX_", 65536),
}
_LEAST_MAPPED_BYTES = 2**20
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def own_settings() -> Iterator[None]:
    with ExitStack() as undo:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            undo.callback(transformers.logging.enable_progress_bar)
        undo.enter_context(np.errstate(divide="warn", over="warn", under="ignore", invalid="warn"))
        _plain_torch(undo)
        yield


def _plain_torch(undo: ExitStack) -> None:
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    if torch.get_default_device().type != "cpu":  # not otherwise, as it slows every call
        undo.enter_context(torch.device("cpu"))
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        undo.callback(torch.set_autocast_enabled, kind, True)
        torch.set_autocast_enabled(kind, False)
    undo.enter_context(torch.inference_mode(False))
    undo.enter_context(torch.enable_grad())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.are_deterministic_algorithms_enabled():  # it would write to every page of the cache
        undo.callback(
            torch.use_deterministic_algorithms,
            True,
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(False)
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_device, torch.cuda.current_device())
    undo.enter_context(sums_in_fp32())


@contextmanager
def sums_in_fp32() -> Iterator[None]:
    """Some containers turn TF32 on, and cuBLAS may add a split product's parts in 16 bits."""
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    wanted = [
        (cuda, "fp32_precision", "ieee"),
        (cpu, "fp32_precision", "ieee"),
        (cuda, "allow_bf16_reduced_precision_reduction", False),
        (cuda, "allow_fp16_reduced_precision_reduction", False),
    ]
    with ExitStack() as undo:
        before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
        for setting in before:
            undo.callback(setattr, *setting)
        try:
            older_switch = torch.get_float32_matmul_precision()
        except RuntimeError:  # the caller has used only the newer switches
            pass
        else:  # torch refuses to run if the two disagree
            undo.callback(torch.set_float32_matmul_precision, older_switch)
            torch.set_float32_matmul_precision("highest")
        for setting in wanted:
            setattr(*setting)
        yield


def allocating_for(
    memory: MemoryPlan, device: torch.device, is_limited: bool
) -> AbstractContextManager[None]:
    if device.type == "cuda":
        return (
            _gpu_limited(device, memory.machine.budget - memory.machine.fixed)
            if is_limited
            else nullcontext()
        )
    if memory.keeps_freed_memory:
        return freed_memory_kept(device)
    return _malloc_tuned({_MMAP_THRESHOLD: _LEAST_MAPPED_BYTES})  # what is freed is then gone at once


@contextmanager
def _gpu_limited(device: torch.device, size: float) -> Iterator[None]:
    usual = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(min(size / torch.cuda.mem_get_info(device)[1], 1.0), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(usual, device)


def freed_memory_kept(device: torch.device) -> AbstractContextManager[None]:
    """glibc unmaps each large tensor that is freed, and faulting the next one in is slow."""
    return _malloc_tuned({_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}) if device.type == "cpu" else nullcontext()


@contextmanager
def _malloc_tuned(options: dict[int, int]) -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in options.items():
        libc.mallopt(*option)
    try:
        yield
    finally:  # glibc cannot say what they were, so they go back to what a process starts with
        for name in options:
            variable, default = _AT_START[name]
            libc.mallopt(name, int(os.environ.get(variable, default)))
        libc.malloc_trim(0)


@contextmanager
def old_objects_unscanned() -> Iterator[None]:
    """Trials make Python collect garbage often, and each full pass would visit all of torch's objects."""
    if gc.get_freeze_count():  # thawing ours would thaw the caller's too
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """For the rollout, which makes many objects. In the update, a cycle may hold large tensors."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
