"""`read_pickled` returns what `torch.load` does, and calls nothing that a file names."""

import argparse
import os
import random

import numpy as np
import pytest
import torch
from torch import nn

from lfzoo.errors import WeightsError
from lfzoo.weights.pickled import read_pickled

FORMATS = pytest.mark.parametrize("is_zip_format", [True, False])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pth"


def save_checkpoint(file_content, path, is_zip_format, **options):
    torch.save(file_content, path, _use_new_zipfile_serialization=is_zip_format, **options)


@FORMATS
@pytest.mark.parametrize("pickle_protocol", [2, 4, 5])
def test_tensors_round_trip(is_zip_format, pickle_protocol, path):
    base = torch.randn(4, 5, 6)
    annotated = torch.ones(2)
    annotated.note = "an attribute"
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    tensors = {
        "views": [base, base.permute(2, 0, 1), base[1:, ::2, 3], base[0, 0, 0].expand(3, 3)],
        "dtypes": [base.abs().to(dtype) for dtype in dtypes],
        "edge cases": [torch.tensor(3), torch.empty(0, 4), nn.Parameter(base + 1), annotated],
    }
    if is_zip_format:
        tensors["untyped storage"] = [base.abs().to(torch.uint16)]
    save_checkpoint(tensors, path, is_zip_format, pickle_protocol=pickle_protocol)
    torch.testing.assert_close(read_pickled(path), tensors, atol=0, rtol=0)


@FORMATS
def test_state_dict_metadata_is_preserved(is_zip_format, path):
    state = nn.BatchNorm2d(2).state_dict()
    save_checkpoint(state, path, is_zip_format)
    assert read_pickled(path)._metadata == state._metadata


@FORMATS
def test_common_training_values_are_accepted(is_zip_format, path):
    scalars = [np.float16(0.5), np.bool_(True), np.int32(7), np.str_("road"), b"\xff", (1, None)]
    skipped_values = [np.zeros(14), np.array([{}]), torch.device("cpu"), {1, 2}, b"", 1j]
    save_checkpoint({"scalars": scalars, "skipped": skipped_values}, path, is_zip_format)
    if not is_zip_format:  # as NumPy 1 wrote it
        path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert read_pickled(path)["scalars"] == scalars


@FORMATS
def test_other_objects_are_rejected_by_type_and_never_called(is_zip_format, path, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    for value, message in (
        (DirectoryCreator(), r"\.mkdir"),
        (np.array([DirectoryCreator()]), r"\.mkdir"),
        (argparse.Namespace(rate=1), r"argparse\.Namespace"),
        (nn.Linear(1, 1), r"linear\.Linear"),
    ):
        save_checkpoint({"weight": torch.ones(1), "value": value}, path, is_zip_format)
        with pytest.raises(WeightsError, match=f"{message}.*never loaded"):
            read_pickled(path)
    assert not (tmp_path / "created").exists()


@FORMATS
def test_truncated_file_is_rejected(is_zip_format, path):
    save_checkpoint({"first": torch.ones(300), "second": torch.ones(300)}, path, is_zip_format)
    content = path.read_bytes()
    for length in [0, len(content) - 1, *random.Random(0).sample(range(len(content)), 40)]:
        path.write_bytes(content[:length])
        with pytest.raises(WeightsError, match="truncated or not a checkpoint"):
            read_pickled(path)


def test_tensor_larger_than_its_storage_is_rejected(path):
    save_checkpoint(torch.ones(77)[:66], path, is_zip_format=False)
    path.write_bytes(path.read_bytes().replace(b"K\x42\x85", b"K\x63\x85"))  # size 66 becomes 99
    with pytest.raises(WeightsError, match="out of bounds"):
        read_pickled(path)


def test_checksums_are_verified_if_present(path):
    tensor = torch.ones(5000)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensor, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_pickled(path).equal(tensor)
    torch.save(tensor, path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(WeightsError, match="CRC-32"):
        read_pickled(path)


def test_tensor_saved_from_xla_device_loads_on_cpu(path):
    class DeviceTensor:
        def __reduce__(self):
            rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
            return rebuild, (torch.ones(2), torch.float32, "xla:0", False)

    torch.save(DeviceTensor(), path)
    assert read_pickled(path).equal(torch.ones(2))
