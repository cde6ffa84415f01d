"""A checkpoint's tensors, in each format. run/test_ranks.py has them on several ranks."""

import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from mage_fast.store import checkpoint_format_1, tensor_files
from mage_fast.store.tensor_files import (
    TensorFileError,
    read_index,
    read_tensors,
    whole_shapes,
    write_tensors,
)
from places import ROOT

TWO_RANKS = ROOT / "tests/releases/96aea9f/two-ranks/checkpoints/000002"


def loaded(index):
    tensors = {name: torch.full(shape, torch.nan) for name, shape in whole_shapes(index).items()}
    read_tensors(index, tensors)
    return tensors


def test_large_tensors_are_spread_over_files_that_others_may_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "STAGED_BYTES", 100)
    tensors = {"large": torch.randn(5, 7).T, "step": torch.tensor(3.0), "small": torch.randn(2)}
    write_tensors(folder := tmp_path / "saved", tensors)
    torch.testing.assert_close(loaded(read_index(folder, os.listdir(folder))), tensors, rtol=0, atol=0)
    (tmp_path / "plain").touch()
    assert [path.stat().st_mode for path in folder.iterdir()] == [(tmp_path / "plain").stat().st_mode] * 2


def test_uneven_and_empty_shards_are_joined_in_the_order_of_their_ranks(tmp_path):
    whole = torch.randn(5, 2)
    for rank, shard in enumerate([*whole.split(2), whole[:0]]):
        save_file({"weight": shard.clone()}, tmp_path / f"{rank:05}-00000.safetensors")
    assert torch.equal(loaded(read_index(tmp_path, sorted(os.listdir(tmp_path))[::-1]))["weight"], whole)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_format_1_is_read_as_torch_reads_it_but_without_its_classes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("torch.distributed.checkpoint.filesystem._StorageInfo")
        ours = loaded(checkpoint_format_1.read_index(TWO_RANKS, os.listdir(TWO_RANKS)))
    theirs = {name: torch.empty_like(tensor) for name, tensor in ours.items()}
    dcp.load(theirs, checkpoint_id=TWO_RANKS, no_dist=True)
    assert len(ours) == len(dcp.FileSystemReader(TWO_RANKS).read_metadata().state_dict_metadata)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_format_1_may_name_an_enums_member_as_early_python_3_11_does(tmp_path, monkeypatch):
    folder = shutil.copytree(TWO_RANKS, tmp_path / "copy")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    encoding = dcp.metadata._MEM_FORMAT_ENCODING
    monkeypatch.setattr(encoding, "__reduce_ex__", lambda member, _: (getattr, (type(member), member.name)))
    (folder / ".metadata").write_bytes(content := pickle.dumps(metadata))
    assert b"getattr" in content
    assert (
        checkpoint_format_1.read_index(folder, os.listdir(folder)).keys()
        == metadata.state_dict_metadata.keys()
    )


def test_format_1_that_is_cut_short_is_refused(tmp_path):
    folder = shutil.copytree(TWO_RANKS, tmp_path / "copy")
    os.truncate(folder / "__1_0.distcp", 99)
    with pytest.raises(TensorFileError, match=r"__1_0\.distcp is missing or cut short"):
        checkpoint_format_1.read_index(folder, os.listdir(folder))
