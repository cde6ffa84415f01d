"""The card chooses each attention kernel's blocks among a few, at first use, and Triton's cache keeps that.

Triton's own autotuner would time the first real call, which is the start-up check's tiny one. Here the
input is made up from the heads' shape alone, so the check and the run get the same blocks.
"""

import functools
import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.testing import do_bench

from mage_kernels.attention import AttentionShape, Scoring


class Tiling(NamedTuple):
    QUERIES: int
    KEYS: int
    num_warps: int
    num_stages: int


class Candidates(NamedTuple):
    large: tuple[Tiling, ...]  # the first fits every card from Ampere on, and is taken where none is timed
    small: Tiling = Tiling(16, 16, 4, 1)


class Heads(NamedTuple):
    """All that a kernel is compiled for."""

    shape: AttentionShape
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> "Heads":
        typical = Scoring(query.shape[2] ** -0.5, 30.0 * bool(scoring.softcap))
        shape = AttentionShape(query.shape[1], key.shape[1], key.shape[2], value.shape[2], typical)
        return cls(shape, query.dtype, query.device)

    def random(self, queries: int, keys: int) -> list[Tensor]:
        """A query, a key and a value. A generator of their own leaves the run's draws as they were."""
        heads, key_heads, key_dim, value_dim, _ = self.shape
        sizes = (queries, heads, key_dim), (keys, key_heads, key_dim), (keys, key_heads, value_dim)
        generator = torch.Generator(self.device).manual_seed(0)
        return [torch.randn(s, generator=generator, dtype=self.dtype, device=self.device) for s in sizes]


Rehearsal = Callable[[Heads], Callable[[Tiling], object]]  # makes up an input, and returns a launch on it


@functools.cache
def choose_tiling(kernel: Any, candidates: Candidates, rehearsal: Rehearsal, heads: Heads) -> Tiling:
    # Large blocks fit only with tensor cores, which fp32 does not use, and with heads up to 128.
    if heads.dtype == torch.float32 or max(heads.shape.key_dim, heads.shape.value_dim) > 128:
        return candidates.small
    card = _card(heads.device)
    if card is None:
        return candidates.large[0]
    key = card, triton.__version__, kernel.cache_key, candidates, heads.shape, heads.dtype
    cache, name = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest()), "milliseconds.json"
    if cache.get_file(name) is None:
        launch = rehearsal(heads)
        times = [_milliseconds(launch, tiling) for tiling in candidates.large]
        if min(times) == math.inf:
            raise RuntimeError(f"no blocks of {kernel.__name__} fit the shared memory of the {card}")
        if cache.get_file(name) is None:  # or another rank was quicker, and a resumed run would follow it
            cache.put(json.dumps(times), name, binary=False)
    times = json.loads(Path(cache.get_file(name)).read_text())
    return candidates.large[times.index(min(times))]


def _card(device: torch.device) -> str | None:
    """None where there is nothing to time."""
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return None
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("attention must run once before it is captured, so that its blocks are chosen")
    return torch.cuda.get_device_name(device)


def _milliseconds(launch: Callable[[Tiling], object], tiling: Tiling) -> float:
    try:
        return do_bench(lambda: launch(tiling), return_mode="median")
    except triton.OutOfResources:
        return math.inf
