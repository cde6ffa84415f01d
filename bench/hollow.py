"""Fake tensors that need no CUDA build: allocated and freed as real ones are, but never computed or touched.

They stand for a card's, unless they are marked as the host's. Small whole numbers, such as token ids, are
real, so the code around the tensors runs as it is.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

aten = torch.ops.aten
Place = Literal["card", "host"]
_MOST_REAL_FLOATS, _MOST_REAL_INTEGERS = 64, 2**17
_MOST_ZEROED = 2**14  # numbers; nothing reads a larger tensor of floats but a call that is not made
_ALWAYS_REAL = {aten._local_scalar_dense, aten.nonzero, aten.repeat_interleave.Tensor, aten.set_}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _New:
    def __init__(self, like: Tensor) -> None:
        self.layout = _layout(like)


class _Argument:
    def __init__(self, number: int) -> None:
        self.number = number


class HollowTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.held: Counter[Place] = Counter()
        self.peak: Counter[Place] = Counter()
        self._storages: dict[int, tuple[Place, int]] = {}
        self._results: dict[object, Any] = {}
        self._making_on_host = False

    def peaks_since_last(self) -> Counter[Place]:
        peak, self.peak = self.peak, self.held.copy()
        return peak

    @contextmanager
    def on_host(self) -> Iterator[None]:
        was, self._making_on_host = self._making_on_host, True
        try:
            yield
        finally:
            self._making_on_host = was

    def place_of(self, tensor: Tensor) -> Place | None:
        return self._storages.get(id(tensor.untyped_storage()), (None,))[0]

    def put(self, tensor: Tensor, place: Place) -> None:
        storage = tensor.untyped_storage()
        if id(storage) in self._storages:
            self._forget(id(storage))
        else:
            weakref.finalize(storage, self._forget, id(storage))
        self._storages[id(storage)] = place, storage.nbytes()
        self.held[place] += storage.nbytes()
        self.peak[place] = max(self.peak[place], self.held[place])

    def _forget(self, key: int) -> None:
        place, size = self._storages.pop(key)
        self.held[place] -= size

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, tensors = keywords or {}, list[Tensor]()
        key = function, _described(arguments, tensors), _described([*keywords.items()], tensors)
        is_meta = any(each.is_meta for each in tensors) or keywords.get("device") == torch.device("meta")
        if function.is_view or {function, function.overloadpacket} & _ALWAYS_REAL or is_meta:
            return function(*arguments, **keywords)
        if key not in self._results:
            self._results[key] = _hollow_results(function, arguments, keywords, tensors)
        is_hollow, described = self._results[key]
        results = _made(described, tensors) if is_hollow else function(*arguments, **keywords)

        stays = (
            tensors and "device" not in keywords and all(self.place_of(each) == "host" for each in tensors)
        )
        for result in results if isinstance(results, list | tuple) else [results]:
            if isinstance(result, Tensor) and self.place_of(result) is None:
                self.put(result, "host" if stays or self._making_on_host else "card")
        return results


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _described(value: Any, tensors: list[Tensor]) -> object:
    if isinstance(value, Tensor):
        tensors.append(value)
        return _layout(value)
    if isinstance(value, list | tuple):
        return tuple([_described(each, tensors) for each in value])
    return type(value), value


def _hollow_results(function: Any, arguments: Any, keywords: Any, tensors: list[Tensor]) -> tuple[bool, Any]:
    """Whether the call is too large to make, and what it would return."""
    if not function._schema.returns:
        return not all(map(_is_small, tensors)), None
    if function is aten.equal.default:
        return True, True
    twins = {id(t): torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors}
    arguments, keywords = tree_map(lambda each: twins.get(id(each), each), (arguments, keywords))
    results = function(*arguments, **keywords | ({"device": "meta"} if "device" in keywords else {}))
    numbers, seen = {id(twins[id(each)]): number for number, each in enumerate(tensors)}, [*tensors]

    def describe(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        seen.append(result)
        return _Argument(numbers[id(result)]) if id(result) in numbers else _New(result)

    described = tree_map(describe, results)
    return "empty" in function.__name__ or not all(map(_is_small, seen)), described


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_REAL_FLOATS if tensor.is_floating_point() else _MOST_REAL_INTEGERS)


def _made(described: Any, tensors: list[Tensor]) -> Any:
    if isinstance(described, _New):
        shape, stride, dtype = described.layout
        tensor = torch.empty_strided(shape, stride, dtype=dtype)
        return tensor.zero_() if tensor.numel() <= _MOST_ZEROED or _is_small(tensor) else tensor
    if isinstance(described, list | tuple):
        return [_made(each, tensors) for each in described]
    return tensors[described.number] if isinstance(described, _Argument) else described
