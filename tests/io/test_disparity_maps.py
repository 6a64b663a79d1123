import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

from lfzoo.io.disparity_maps import read_disparity

DISPARITY = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)


def encode_pfm(dtype, scale):
    return f"Pf\n8 6\n{scale}\n".encode() + DISPARITY[::-1].astype(dtype).tobytes()


WRITERS = {
    "little_endian.pfm": lambda path: path.write_bytes(encode_pfm("<f4", -1.0)),
    "big_endian.PFM": lambda path: path.write_bytes(encode_pfm(">f4", 1.0)),
    "middlebury.pfm": lambda path: path.write_bytes(encode_pfm("<f4", -0.003922)),
    "channel_axis.npy": lambda path: np.save(path, DISPARITY[..., None].astype(">f8")),
    "float64.tif": lambda path: tifffile.imwrite(path, DISPARITY.astype(float)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_reads_each_format_from_disk_and_from_zip(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert np.array_equal(read_disparity(str(tmp_path / name)), DISPARITY)
    with zipfile.ZipFile(tmp_path / "scene.zip", "w") as archive:
        archive.write(tmp_path / name, name)
    assert np.array_equal(read_disparity(zipfile.Path(tmp_path / "scene.zip", name)), DISPARITY)


@pytest.mark.parametrize("name", ["scaled.png", "scaled.tif"])
def test_rejects_integer_images(name, tmp_path):
    Image.fromarray(np.ones((6, 8), np.uint16)).save(tmp_path / name)
    with pytest.raises(ValueError, match="decode it to floats"):
        read_disparity(tmp_path / name)


def test_errors_name_the_file(tmp_path):
    np.save(tmp_path / "stack.npy", np.zeros((2, 6, 8)))
    with pytest.raises(ValueError, match=r"stack\.npy: expected .* got \[2, 6, 8\]"):
        read_disparity(tmp_path / "stack.npy")
    (tmp_path / "short.pfm").write_bytes(encode_pfm("<f4", -1.0)[:-9])
    with pytest.raises(ValueError, match=r"short\.pfm is truncated"):
        read_disparity(tmp_path / "short.pfm")
    with pytest.raises(FileNotFoundError, match=r"missing\.pfm"):
        read_disparity(tmp_path / "missing.pfm")
