"""A checkpoint's tensors, in safetensors files. Each rank writes its own, and any number can read them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from mage_fast.base import ranks
from mage_fast.base.errors import one_line
from mage_fast.model.offload import STAGED_BYTES, paging_out, to_host
from mage_fast.store.writing import flush_to_disk, share_as_its_folder


class TensorFileError(Exception):
    """The files cannot be written, or are not what was written."""


class Shard(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


Index: TypeAlias = dict[str, list[Shard]]  # each tensor's shards, in order along its first dimension


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """One that several ranks hold is written by the first of them."""
    earlier = set().union(*ranks.gather(set(tensors))[: ranks.rank()])
    own, shapes = {name: each for name, each in tensors.items() if name not in earlier}, all_shapes(tensors)

    def write() -> None:
        with failing_plainly():
            folder.mkdir(parents=True, exist_ok=True)
            for number, part in enumerate(paging_out(_split_by_size(own))):
                path = folder / f"{ranks.rank():05}-{number:05}.safetensors"
                save_file({name: to_host(tensor).contiguous() for name, tensor in part.items()}, path)
                share_as_its_folder(path)
                flush_to_disk(path)

    def read_back() -> dict[str, tuple[int, ...]]:
        with failing_plainly():
            return whole_shapes(read_index(folder, os.listdir(folder)))

    ranks.on_each(write)
    if ranks.from_leader(read_back) != shapes:
        raise TensorFileError("it did not read back as it was written")


def read_index(folder: Path, files: Iterable[str]) -> Index:
    index: Index = {}
    with failing_plainly():
        for name in sorted(name for name in files if name.endswith(".safetensors")):  # and so by rank
            file = safe_open(folder / name, "pt")
            for key in file.keys():  # noqa: SIM118  (it is not a dict)
                shard = Shard(tuple(file.get_slice(key).get_shape()), partial(_read, folder / name, key))
                index.setdefault(key, []).append(shard)
    return index


def all_shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Of every rank's tensors."""
    by_rank = ranks.gather({name: tuple(tensor.shape) for name, tensor in tensors.items()})
    return {name: shape for shapes in by_rank for name, shape in shapes.items()}


def whole_shapes(index: Index) -> dict[str, tuple[int, ...]]:
    return {
        name: (sum(shard.shape[0] for shard in shards), *shards[0].shape[1:]) if shards[0].shape else ()
        for name, shards in index.items()
    }


@torch.no_grad()
def read_tensors(index: Index, into: Mapping[str, Tensor]) -> None:
    def read() -> None:
        with failing_plainly():
            for name, tensor in paging_out(into.items()):
                shards = index[name]
                parts = torch.atleast_1d(tensor).split([(*shard.shape, 1)[0] for shard in shards])
                for part, shard in zip(parts, shards, strict=True):
                    part.copy_(shard.read())

    ranks.on_each(read)


def _read(path: Path, name: str) -> Tensor:
    """An open file would keep all that was read from it in the process's memory."""
    return safe_open(path, "pt").get_tensor(name)


def _split_by_size(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if part and size + tensor.nbytes > STAGED_BYTES:
            yield part
            part, size = {}, 0
        part[name], size = tensor, size + tensor.nbytes
    yield part


@contextmanager
def failing_plainly() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, pickle and torch each have their own
        raise TensorFileError(one_line(error)) from error
