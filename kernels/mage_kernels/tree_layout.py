"""How a tree of tokens lies in a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class TreeLayout:
    """A forest in depth-first order: query q sees key k when k <= q < subtree_end[k]."""

    depth: Tensor  # [tokens] int32: also the token's position
    subtree_end: Tensor
    parent: Tensor  # -1 for a root
    plans: dict[Any, Any] = field(default_factory=dict)  # what kernels derive from it, for all layers

    @classmethod
    def from_depths(cls, depths: Sequence[int] | Tensor, device: torch.device | str = "cpu") -> "TreeLayout":
        depths = depths.tolist() if isinstance(depths, Tensor) else depths
        subtree_end, parent = [len(depths)] * len(depths), []
        path: list[int] = []
        for token, depth in enumerate(depths):
            if not 0 <= depth <= len(path):
                raise ValueError(f"token {token} has depth {depth}, which is not depth-first order")
            while len(path) > depth:
                subtree_end[path.pop()] = token
            parent.append(path[-1] if path else -1)
            path.append(token)
        parts = torch.tensor([depths, subtree_end, parent], dtype=torch.int32, device=device)
        return cls(parts[0], parts[1], parts[2])
