"""Tree attention as plain variable-length attention, which other libraries' kernels can run.

The tree is cut into unbranched segments. Each gathers its ancestors' keys and its own, and is masked
causally from the bottom right. Autograd sends the gradients back through the gather.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from mage_kernels.attention import Scoring, for_each_head
from mage_kernels.logits import widened
from mage_kernels.transfer import upload
from mage_kernels.tree_layout import TreeLayout


@dataclass(frozen=True)
class VarlenPlan:
    keys: Tensor  # each segment's keys, as tokens of the tree, one segment after another
    query_counts: list[int]  # the queries need no gather: segments are runs of the tree's own order
    key_counts: list[int]
    query_start: Tensor  # [segments + 1] int32
    key_start: Tensor

    @classmethod
    def of(cls, layout: TreeLayout, window: int) -> "VarlenPlan":
        if (cls, window) in layout.plans:
            return layout.plans[cls, window]
        depth, device = layout.depth.cpu().numpy(), layout.depth.device
        bounds = [0, *(np.flatnonzero(np.diff(depth) != 1) + 1).tolist(), len(depth)]
        path, keys = np.empty(0, dtype=np.int64), []
        for first, end in pairwise(bounds):
            path = np.concatenate([path[: depth[first]], np.arange(first, end)])
            keys.append(path[max(0, int(depth[first]) + 1 - window) if window else 0 :])
        counts = np.diff(bounds).tolist(), [len(part) for part in keys]
        starts = [upload(np.cumsum([0, *sizes], dtype=np.int32), device) for sizes in counts]
        layout.plans[cls, window] = cls(upload(np.concatenate(keys), device), *counts, *starts)
        return layout.plans[cls, window]

    def flash_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        # Upper bounds suffice, and a longest query of 1 would select a path that is meant for decoding.
        return self.query_start, self.key_start, max(2, *self.query_counts), max(2, *self.key_counts)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, scoring: Scoring, library: str
) -> Tensor:
    if scoring.softcap and library != "flash-attn":
        raise NotImplementedError(f"{library} has no soft cap, which this model's attention uses")
    plan = VarlenPlan.of(layout, scoring.window)
    # By way of fp32, in which the gradients of a key's many copies are then summed.
    key, value = (widened(tensor)[plan.keys].to(query.dtype) for tensor in (key, value))
    return LIBRARIES[library](query.contiguous(), key, value, plan, scoring)


def _torch(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scoring: Scoring) -> Tensor:
    from torch.nn.attention import varlen

    options: dict = {"scale": scoring.scale, "window_size": (scoring.window - 1, 0)}  # -1 is no limit
    if _torch_shares_heads():
        options["enable_gqa"] = True
    else:
        key, value = for_each_head(key, query), for_each_head(value, query)
    out = varlen.varlen_attn(query, key, value, *plan.flash_arguments(), **options)
    assert isinstance(out, Tensor)
    return out


@functools.cache
def _torch_shares_heads() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scoring: Scoring) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        key,
        value,
        *plan.flash_arguments(),
        softmax_scale=scoring.scale,
        causal=True,
        window_size=(scoring.window - 1, 0),
        softcap=scoring.softcap,
    )


def _xformers(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scoring: Scoring) -> Tensor:
    from xformers.ops import fmha

    blocks = fmha.attn_bias.BlockDiagonalMask.from_seqlens(
        plan.query_counts, plan.key_counts, device=query.device
    )
    mask = (
        blocks.make_local_attention_from_bottomright(scoring.window)
        if scoring.window
        else blocks.make_causal_from_bottomright()
    )
    key, value = for_each_head(key, query), for_each_head(value, query)  # shared heads have no backward pass
    return fmha.memory_efficient_attention(query[None], key[None], value[None], mask, scale=scoring.scale)[0]


LIBRARIES: dict[str, Callable[[Tensor, Tensor, Tensor, VarlenPlan, Scoring], Tensor]] = {
    "varlen": _torch,
    "flash-attn": _flash_attn,
    "xformers": _xformers,
}
