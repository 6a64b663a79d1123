import shutil
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from helpers import create_plane, open_hdf5_file, run_python, to_pil_image, write_views
from light_fields import encode_png, encode_png_header, to_channels_last
from PIL import Image

from lfzoo import LFZooError, read_light_field
from lfzoo.io.reader import open_views


def create_directory_writer(pattern, start=0):
    def write_scene(directory, lf):
        def format_name(u, v):
            return pattern.format(u=u + start, v=v + start, n=u * lf.shape[1] + v + start)

        return write_views(directory / "szene 場面", lf, format_name)

    return write_scene


def write_with_sidecars(directory, lf):
    write_views(directory, lf)
    for suffix in ("_label", "_disparity"):
        write_views(directory, 255 - lf, lambda u, v, suffix=suffix: f"{u + 1}_{v + 1}{suffix}.png")
    for name in ("label.png", "thumbnail.jpg", "preview1.png"):
        Image.new("RGB", (5, 5)).save(directory / name)
    (directory / "._1_1.png").write_bytes(b"\0\5\x16\7")
    np.save(directory / "label.npy", np.ones((3, 3)))
    return directory


def write_mixed_case_with_alpha(directory, lf):
    for u, v in np.ndindex(*lf.shape[:2]):
        view = to_pil_image(lf[u, v])
        view.putalpha(100)
        view.save(directory / (f"View_{u}_{v}.PNG" if v % 2 else f"view_{u:02}_{v}.png"))
    return directory


def write_16_bit(directory, lf):
    for u, v in np.ndindex(*lf.shape[:2]):
        pixels = to_channels_last(lf[u, v]).astype(np.uint16) * 257
        (directory / f"{u}_{v}.png").write_bytes(encode_png(pixels))
    return directory


def create_packed_writer(axis_order, mode="RGB"):
    def write_scene(directory, lf):
        to_pil_image(lf.permute(axis_order).flatten(3).flatten(1, 2)).convert(mode).save(
            directory / "all.png"
        )
        return directory / "all.png"

    return write_scene


def write_matlab_73(file, array):
    with open_hdf5_file(file, "w", userblock_size=512) as store:
        store["LF"] = array.T
    with file.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_hdf5(file, array):
    with open_hdf5_file(file, "w") as store:
        store["LF"], store["other"] = array, np.zeros(3)


def create_array_writer(name, save_array, convert_array=lambda array: array):
    def write_scene(directory, lf):
        save_array(directory / name, convert_array(lf.permute(0, 1, 3, 4, 2).numpy()))
        return directory / name

    return write_scene


def write_zip(directory, lf):
    write_with_sidecars(directory / "pack" / "scene", lf)
    write_views(directory / "pack" / "__MACOSX", lf[:1, :2])
    return shutil.make_archive(directory / "scene", "zip", directory / "pack")


LAYOUTS = {
    "urbanlf": write_with_sidecars,
    "from 0, bmp": create_directory_writer("img_{u:02}_{v:02}.bmp"),
    "from 3, tiff": create_directory_writer("scene7_display-{u}-{v}.tif", 3),
    "with camera positions": create_directory_writer(
        "out_{u:02}_{v:02}_-859.73{u}525_10{v}2.898743_.png"
    ),
    "hci": create_directory_writer("input_Cam{n:03}.png"),
    "unpadded number": create_directory_writer("frame{n}.png", 1),
    "mixed case, alpha": write_mixed_case_with_alpha,
    "16-bit": write_16_bit,
    "lenslet": create_packed_writer((2, 3, 0, 4, 1), "RGBA"),
    "mosaic": create_packed_writer((2, 0, 3, 1, 4)),
    "npy": create_array_writer("lf.npy", np.save),
    "npy, big-endian": create_array_writer(
        "lf.npy", np.save, lambda a: (a.astype(np.uint16) * 257).astype(">u2")
    ),
    "npz, float": create_array_writer(
        "lf.npz", lambda f, a: np.savez_compressed(f, LF=a, d=[0]), lambda a: a / 255
    ),
    "h5": create_array_writer("lf.h5", write_hdf5),
    "mat": create_array_writer(
        "lf.mat", lambda f, a: scipy.io.savemat(f, {"LF": a, "x": 1}), lambda a: a / np.float32(255)
    ),
    "mat 7.3": create_array_writer("lf.mat", write_matlab_73, lambda a: a.astype(np.uint16) * 257),
    "zip": write_zip,
    "array": lambda _, lf: lf.permute(0, 1, 3, 4, 2).numpy() / 255,
    "tensor": lambda _, lf: (lf / 255).requires_grad_(),
}
NEEDS_GRID = ("hci", "unpadded number", "lenslet", "mosaic")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_reads_every_layout_and_orientation_as_same_tensor(layout_name, seed, tmp_path):
    rng = np.random.default_rng([seed, len(layout_name)])
    grid, size = (tuple(rng.integers(*limits, 2).tolist()) for limits in ((2, 8), (30, 60)))
    lf = create_plane(int(rng.choice([-2, -1, 1, 2])), size, grid, seed)
    stored = lf.flip(1) if seed % 2 else lf
    stored = stored.transpose(0, 1) if seed // 2 else stored
    stated_grid = tuple(stored.shape[:2]) if layout_name in NEEDS_GRID else None
    assert torch.equal(
        read_light_field(LAYOUTS[layout_name](tmp_path, stored), grid=stated_grid), lf
    )


@pytest.mark.parametrize("mode", ["L", "P", "I;16", "LA"])
def test_preserves_brightness_of_grey_and_palette_images(mode, tmp_path):
    grey = create_plane(0)[0, 0, 0].numpy()
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(grey).convert(mode)
    )
    image.save(tmp_path / "photo.png")
    assert np.array_equal(read_light_field(tmp_path / "photo.png")[0, 0], np.stack([grey] * 3))


def test_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    to_pil_image(create_plane(0)[0, 0]).save(tmp_path / "photo.jpg", exif=exif)
    assert read_light_field(tmp_path / "photo.jpg").shape == (1, 1, 3, 64, 48)


def test_reads_eslf_image_without_grid(tmp_path):
    lf = create_plane(1, (24, 30), (14, 14))
    file = LAYOUTS["lenslet"](tmp_path, lf).rename(tmp_path / "IMG_1_eslf.png")
    assert torch.equal(read_light_field(file), lf)


def test_reads_named_row_of_nine_as_row(tmp_path):
    assert read_light_field(write_views(tmp_path, create_plane(1, grid=(1, 9)))).shape[:2] == (1, 9)


def truncate_file(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (lambda f: (f / "3_2.png").unlink(), "24 of 25 views.*3_2.png is missing"),
        (lambda f: [p.unlink() for p in f.glob("1_*")], "1_1.png, 1_2.png.* are missing"),
        (
            lambda f: shutil.copy(f / "2_2.png", f / "02_02.png"),
            "02_02.png and 2_2.png are the same",
        ),
        (lambda f: truncate_file(f / "1_4.png"), "1_4.png is truncated"),
        (lambda f: (f / "1_4.png").write_text("<html>"), "1_4.png is truncated or not an image"),
        (lambda f: Image.new("RGB", (9, 7)).save(f / "1_1.png"), "1_1.png is 9x7.*64x48"),
        (
            lambda f: write_views(f, create_plane(1, grid=(5, 5)), "b{}_{}.png".format),
            "several series",
        ),
        (lambda f: [p.unlink() for p in f.iterdir()], "contains nothing"),
        (lambda f: shutil.copy(f / "1_1.png", f / "99999999_1.png"), "99999999_.*limit is"),
    ],
)
def test_error_names_cause_of_invalid_directory(corrupt_directory, message, tmp_path):
    corrupt_directory(write_views(tmp_path, create_plane(1, grid=(5, 5))))
    with pytest.raises(LFZooError, match=message):
        read_light_field(tmp_path)


def test_error_names_missing_numbered_view(tmp_path):
    directory = LAYOUTS["hci"](tmp_path, create_plane(1, grid=(5, 5)))
    (directory / "input_Cam024.png").unlink()
    with pytest.raises(LFZooError, match=r"input_Cam024\.png is missing"):
        read_light_field(directory)


@pytest.mark.parametrize(
    "layout_name", ["npy", "npz, float", "h5", "mat", "mat 7.3", "zip", "mosaic"]
)
@pytest.mark.parametrize("size_fraction", [0, 0.001, 0.5])
def test_error_names_truncated_file(layout_name, size_fraction, tmp_path):
    file = tmp_path / LAYOUTS[layout_name](tmp_path, create_plane(1, grid=(3, 3)))
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * size_fraction)])
    with pytest.raises(LFZooError, match=f"{file.name} is truncated"):
        read_light_field(file)


def test_rejects_raw_captures_pickles_and_wrong_grids(tmp_path):
    (tmp_path / "IMG.LFR").touch()
    with pytest.raises(LFZooError, match="PlenoptiCam"):
        read_light_field(tmp_path / "IMG.LFR")
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    with pytest.raises(LFZooError, match="not a numeric"):
        read_light_field(tmp_path / "objects.npy")
    with pytest.raises(LFZooError, match="does not divide"):
        read_light_field(LAYOUTS["mosaic"](tmp_path, create_plane(1, grid=(3, 3))), grid=(5, 5))


def test_rejects_oversized_input_under_memory_limit(tmp_path):
    pytest.importorskip("resource")
    (tmp_path / "views").mkdir()
    for u, v in np.ndindex(9, 9):
        (tmp_path / "views" / f"{u}_{v}.png").write_bytes(encode_png_header(6000, 6000))
    (tmp_path / "photo.png").write_bytes(encode_png_header(60000, 60000))
    with open_hdf5_file(tmp_path / "lf.h5", "w") as store:
        store.create_dataset("LF", (9, 9, 9000, 9000, 3), "u1", chunks=True)
    script = """
import resource, sys, h5py, psutil, lfzoo.io.reader
cap = psutil.Process().memory_info().vms + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        lfzoo.read_light_field(path)
    except lfzoo.LFZooError as error:
        print(error)
"""
    process = run_python(
        "-c", script, *(tmp_path / name for name in ("views", "photo.png", "lf.h5"))
    )
    assert ["limit" in line for line in process.stdout.splitlines()] == [True] * 3, process.stderr


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("epfl_bikes", (14, 14, 3, 375, 540)),
        ("hci_cotton", (9, 9, 3, 512, 512)),
        ("inria_hublais", (5, 5, 3, 108, 156)),
    ],
)
def test_preserves_order_of_real_captures(shared, name, shape):
    lf = read_light_field(shared / "light_fields" / name)
    assert lf.shape == shape
    assert torch.equal(lf, read_light_field(shared / "light_fields" / name, orientation="keep"))


def test_reads_real_directory_mosaic_and_lenslet_image_identically(shared):
    flower = shared / "light_fields" / "flower"
    lf = read_light_field(flower / "views_5x5")
    assert np.array_equal(
        to_pil_image(lf[0, 1]), Image.open(flower / "views_5x5" / "IMG_0001_010_02_01.png")
    )
    for form in ("stuv", "uvst"):
        assert torch.equal(read_light_field(next((flower / form).iterdir()), grid=(5, 5)), lf)


def test_reads_four_corners_as_2x2_grid(shared):
    lf = read_light_field(shared / "light_fields" / "kalantari_1555_corners")
    assert lf.shape == (2, 2, 3, 376, 541)


def write_variables(path, named_arrays):
    if path.suffix == ".mat":
        scipy.io.savemat(path, named_arrays)
    elif path.suffix == ".npz":
        np.savez(path, **named_arrays)
    else:
        with open_hdf5_file(path, "w") as store:
            store.update(named_arrays)
    return path


@pytest.mark.parametrize("suffix", [".mat", ".npz", ".h5"])
def test_selects_only_variable_with_shape_of_light_field(suffix, tmp_path):
    lf = create_plane(1, grid=(3, 3))
    variables = {"focal_length": 35.0, "poses": np.zeros((3, 3, 4, 4)), "depth": np.ones((48, 64))}
    variables["capture"] = to_channels_last(lf)
    assert torch.equal(read_light_field(write_variables(tmp_path / f"a{suffix}", variables)), lf)
    variables["evening"] = variables["capture"]
    with pytest.raises(ValueError, match="expected one light field, got capture, evening"):
        read_light_field(write_variables(tmp_path / f"b{suffix}", variables))


@pytest.mark.parametrize(
    "value",
    [{"pixels": np.ones((48, 64))}, np.array([[1, "a"]], object), scipy.sparse.eye(64), "a"],
)
def test_rejects_matlab_variable_that_is_not_numeric(value, tmp_path):
    with pytest.raises(ValueError, match=r"a\.mat: capture is not a dense numeric array"):
        read_light_field(write_variables(tmp_path / "a.mat", {"capture": value}))


@pytest.mark.parametrize("name", ["ZIP_DEFLATED", "ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"])
def test_error_names_corrupt_zip_member(name, tmp_path):
    if not hasattr(zipfile, name):
        pytest.skip(f"zipfile has no {name} in this Python version")
    files = sorted(write_views(tmp_path / "views", create_plane(1, grid=(1, 2))).iterdir())
    with zipfile.ZipFile(tmp_path / "a.zip", "w", getattr(zipfile, name)) as archive:
        for file in files:
            archive.write(file, file.name)
    content = np.fromfile(tmp_path / "a.zip", np.uint8)
    content[42:50] ^= 255  # in the first member's compressed stream
    content.tofile(tmp_path / "a.zip")
    with pytest.raises(LFZooError, match=r"1_1\.png is truncated"):
        read_light_field(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("layout_name", "expected_name", "bit_depth"),
    [
        ("urbanlf", "directory of views", 8),
        ("16-bit", "directory of views", 16),
        ("zip", "zip archive of views", 8),
        ("lenslet", "lenslet image", 8),
        ("mosaic", "mosaic", 8),
        ("mat", "array", 32),
    ],
)
def test_reports_layout_and_bit_depth(layout_name, expected_name, bit_depth, tmp_path):
    source = LAYOUTS[layout_name](tmp_path, create_plane(1, grid=(3, 3)))
    stored_views = open_views(source, (3, 3))
    assert (stored_views.layout_name, stored_views.get_bit_depth()) == (expected_name, bit_depth)
