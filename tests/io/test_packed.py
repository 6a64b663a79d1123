"""Tests of files that contain many views."""

import shutil

import numpy as np
import pytest
import torch
from helpers import create_plane, open_hdf5_file, to_pil_image
from light_fields import create_two_planes, pack_lenslets, pack_mosaic, to_channels_last, to_grey
from PIL import Image

from lfzoo import LFZooError, read_light_field
from lfzoo.io.packed import detect_packing


@pytest.mark.parametrize("suffix", ["tif", "png", "gif", "webp"])
@pytest.mark.parametrize(
    ("grid", "is_grid_stated"), [((3, 3), False), ((1, 9), False), ((2, 3), True)]
)
def test_reads_pages_and_frames_as_views(suffix, grid, is_grid_stated, tmp_path):
    lf = to_grey(create_plane(1, grid=grid))
    first, *rest = (to_pil_image(view).convert("L") for view in lf.flatten(0, 1))
    thumbnail = [first.reduce(4)] if suffix == "tif" else []
    file = tmp_path / f"views.{suffix}"
    first.save(file, save_all=True, append_images=rest + thumbnail, lossless=True)
    assert torch.equal(read_light_field(file, grid=grid if is_grid_stated else None), lf)


def test_reads_mpo_with_gain_map_as_one_photo(tmp_path):
    photo = to_pil_image(create_plane(0)[0, 0])
    photo.save(tmp_path / "a.jpg", "mpo", save_all=True, append_images=[photo.convert("L")])
    assert read_light_field(tmp_path / "a.jpg").shape == (1, 1, 3, 48, 64)


def test_reads_quilt_as_row_from_bottom_left_tile(tmp_path):
    row = create_plane(1, grid=(1, 12))
    quilt = Image.new("RGB", (4 * 64 + 1, 3 * 48 + 2))
    quilt.paste(pack_mosaic(row[0].unflatten(0, (3, 4)).flip(0)), (0, 2))
    quilt.save(tmp_path / "toy_qs4x3a1.33.png")
    assert torch.equal(read_light_field(tmp_path / "toy_qs4x3a1.33.png"), row)


@pytest.mark.parametrize(("side_length", "size"), [(14, (30, 45)), (15, (28, 42)), (9, (28, 42))])
def test_detects_eslf_grid_when_size_is_ambiguous(side_length, size, tmp_path):
    lf = create_plane(1, size, (side_length, side_length))
    pack_lenslets(lf).save(tmp_path / "IMG_1.eslf.png", compress_level=1)
    assert torch.equal(read_light_field(tmp_path / "IMG_1.eslf.png"), lf)


@pytest.mark.parametrize(
    ("pack_views", "grid"),
    [
        (pack_mosaic, (1, 2)),
        (pack_mosaic, (3, 3)),
        (pack_mosaic, (4, 6)),
        (pack_lenslets, (3, 3)),
        (pack_lenslets, (8, 8)),
    ],
)
def test_error_suggests_grid_of_packed_image(pack_views, grid):
    lf = create_two_planes((64, 80), grid)
    for source in (pack_views(lf), np.asarray(pack_views(lf))):
        with pytest.raises(LFZooError, match=f"--grid {grid[0]}x{grid[1]}, or 1x1"):
            read_light_field(source)
        assert torch.equal(read_light_field(source, grid=grid), lf)
        assert read_light_field(source, grid=(1, 1)).shape[:2] == (1, 1)


def test_reads_upsampled_and_tiled_photos_as_photos(tmp_path):
    photo = to_pil_image(create_plane(0)[0, 0])
    photo.resize((1280, 960), Image.BILINEAR).save(tmp_path / "smooth.jpg")
    for source in (
        tmp_path / "smooth.jpg",
        photo.resize((320, 240), Image.NEAREST),
        np.tile(photo, (3, 3, 1)),
    ):
        assert read_light_field(source).shape[:2] == (1, 1)


def test_detects_packed_light_fields_in_real_images(shared, tmp_path):
    for form, layout_name in (("stuv", "lenslet image"), ("uvst", "mosaic")):
        with pytest.raises(LFZooError, match=f"{layout_name} of 5x5"):
            read_light_field(shared / "light_fields" / "flower" / form)
    for file in sorted((shared / "street").glob("*/images/*.jpg"))[::60]:
        with Image.open(file) as photo:
            photo.crop((0, 0, 256, 192)).save(tmp_path / "blocky.jpg", quality=20)
            assert detect_packing(np.asarray(photo.convert("RGB"))) is None, file
        assert read_light_field(tmp_path / "blocky.jpg").shape[:2] == (1, 1)


@pytest.mark.parametrize("grid", [(3, 3), (5, 5)])
def test_reads_stacks_and_grey_grids(grid, tmp_path):
    lf = to_grey(create_plane(1, grid=grid))
    stack = lf.flatten(0, 1)
    for array in (lf[:, :, 0].numpy(), to_channels_last(stack), stack.numpy(), stack[:, 0].numpy()):
        np.save(tmp_path / "lf.npy", array)
        assert torch.equal(read_light_field(tmp_path / "lf.npy"), lf)
        assert torch.equal(read_light_field(array, grid=grid), lf)


def test_rejects_array_with_image_axes_first():
    with pytest.raises(LFZooError, match="move the axes"):
        read_light_field(create_plane(1).permute(3, 4, 0, 1, 2).numpy())


@pytest.mark.parametrize("with_chroma", [False, True])
def test_reads_basiclfsr_files(with_chroma, tmp_path):
    lf = create_plane(1, grid=(5, 5))
    rgb = np.asarray(pack_mosaic(lf)) / 255
    bt601 = [[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]
    ycbcr = ((rgb @ np.transpose(bt601) + [16, 128, 128]) / 255).astype("f4")
    with open_hdf5_file(tmp_path / "scene.h5", "w") as store:
        store["Hr_SAI_y"] = ycbcr[..., 0].T if with_chroma else rgb[..., 1].T
        store["Lr_SAI_y"] = ycbcr[::2, ::2, 0].T
        if with_chroma:
            store["Sr_SAI_cbcr"] = ycbcr[..., 1:].T
    assert torch.equal(read_light_field(tmp_path / "scene.h5"), lf if with_chroma else to_grey(lf))


def test_corrects_reversed_columns_of_old_hci_files(tmp_path):
    lf = create_two_planes()
    with open_hdf5_file(tmp_path / "lf.h5", "w") as store:
        store["LF"], store["GT_DEPTH"] = to_channels_last(lf.flip(1)), np.ones((5, 5, 96, 128))
    assert torch.equal(read_light_field(tmp_path), lf)


def test_reads_array_and_mosaic_from_zip(tmp_path):
    lf = create_plane(1, grid=(3, 3))
    for name, save in {"lf.npy": lambda f: np.save(f, lf), "lf.png": pack_mosaic(lf).save}.items():
        directory = tmp_path / name[3:] / "scene"
        directory.mkdir(parents=True)
        save(directory / name)
        Image.new("L", (64, 48)).save(directory / "label.png")
        archive = shutil.make_archive(directory.parent, "zip", directory.parent)
        assert torch.equal(read_light_field(archive, grid=(3, 3)), lf)
