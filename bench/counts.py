"""The kernels that a GPU would launch, and the bytes that they would move, counted on hollow tensors."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FREE = {"_unsafe_view", "_local_scalar_dense", "set_", "resize_"}  # beside views and empty tensors
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}
_OVERWRITING = {"copy_", "fill_", "zero_", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like"}
_GATHERING = {"embedding", "index", "index_select", "gather"}
_SWEEPS = {"head._head_rows": 2}  # it reads the logits twice; their gradient is then counted twice too
_NUMBERS_IN_A_LIST_LAUNCH = 320 * 65536  # of CUDA's kernels over lists of tensors


class Counts(TorchDispatchMode):
    """By operation. A kernel moves each of its tensors once. The bytes leave out products and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        results, name = function(*arguments, **keywords or {}), function.overloadpacket.__name__
        if function.is_view or name in _FREE or "empty" in name or function.namespace != "aten":
            return results
        read, written, launches = _tensors((arguments, keywords)), _tensors(results), 1
        if name.startswith(("_foreach", "_fused")):
            launches = math.ceil(sum(map(Tensor.numel, arguments[0])) / _NUMBERS_IN_A_LIST_LAUNCH)
            changed = [arguments[0], *arguments[2:4]] if name == "_fused_adamw_" else arguments[0]
            written = written or _tensors(changed)
        elif name in _OVERWRITING:
            read = read[1:]
        elif name in _GATHERING:
            read = written
        elif name == "index_copy_":
            read = written = read[-1:]
        self.add(name, read + written, launches)
        return results

    def add(self, name: str, tensors: list[Tensor], launches: int = 1) -> None:
        self.launches[name] += launches
        if name not in _PRODUCTS and "attention." not in name:
            self.bytes[name] += _SWEEPS.get(name, 1) * sum(map(_size, tensors))

    def breakdown(self) -> str:
        """The operations that matter to either total."""
        launches, moved = self.launches.total(), self.bytes.total()
        rows = [
            (name, count, self.bytes[name])
            for name, count in self.launches.most_common()
            if count > launches / 100 or self.bytes[name] > moved / 100
        ]
        rows.append(("others", launches - sum(row[1] for row in rows), moved - sum(row[2] for row in rows)))
        return "\n".join(f"  {name:36}{count:6,}{size / 1e9:8.1f} GB" for name, count, size in rows)


@contextmanager
def counting() -> Iterator[Counts]:
    """Triton's kernels are counted, and not run."""
    from triton.runtime.jit import KernelInterface

    def launch(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        counts.add(name, _tensors((arguments, keywords)))

    with (
        Counts() as counts,
        patch.object(KernelInterface, "__getitem__", lambda kernel, _: partial(launch, kernel)),
    ):
        yield counts


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _size(tensor: Tensor) -> int:
    """What is broadcast is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.itemsize * math.prod(sizes)
