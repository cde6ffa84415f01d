"""Tensors in torch.distributed.checkpoint's format, read without running any code that the files hold."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, EnumType
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta

from mage_fast import ranks
from mage_fast.errors import first_line

_INDEX = ".metadata"
# torch pickles the index, and any value that is not a tensor. These are all that an index of tensors needs.
_INDEX_NAMES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class TensorFileError(Exception):
    """The files cannot be written, or are not what was written."""


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    with _failing_plainly():
        dcp.save(dict(tensors), storage_writer=_Writer(folder), no_dist=ranks.count() == 1)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if ranks.from_leader(lambda: stored_shapes(folder)) != shapes:
        raise TensorFileError("it did not read back as it was written")


def stored_shapes(folder: Path) -> dict[str, torch.Size]:
    """Also checks that each tensor lies within a file of this folder."""
    with _failing_plainly():
        index: Any = _Reader(folder).read_metadata()
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        for place in index.storage_data.values():
            if place.offset + place.length > sizes.get(place.relative_path, -1):
                raise TensorFileError(f"{place.relative_path} is missing or cut short")
            if place.transform_descriptors:
                raise TensorFileError("it is compressed or encoded, which ours never are")
        return {name: entry.size for name, entry in index.state_dict_metadata.items()}


def read_tensors(folder: Path, into: Mapping[str, Tensor]) -> None:
    with _failing_plainly():
        dcp.load(dict(into), storage_reader=_Reader(folder), no_dist=ranks.count() == 1)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would record the folder's path."""


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with open(Path(self.path, _INDEX), "rb") as file:
            index = _IndexUnpickler(file).load()
        index.storage_meta = StorageMeta()
        return index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # early Python 3.11 pickles an enum's members so
            return _enum_member
        if name not in _INDEX_NAMES.get(module, ()):
            raise TensorFileError(f"its index names {module}.{name}, and a checkpoint holds only tensors")
        return super().find_class(module, name)


def _enum_member(owner: object, name: str) -> Enum:
    if not isinstance(owner, EnumType):
        raise TensorFileError(f"its index asks for the attribute {name}, and a checkpoint holds only tensors")
    return owner.__members__[name]


@contextmanager
def _failing_plainly() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is no mistake
            yield
    except dcp.CheckpointException as error:  # not an Exception, and it wraps even Ctrl-C
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        # torch.save reports a full disk as a wrong position in its archive.
        reason = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise TensorFileError(first_line(reason)) from error
    except Exception as error:
        raise TensorFileError(first_line(error)) from error
