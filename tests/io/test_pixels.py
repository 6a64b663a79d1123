import io

import numpy as np
import pytest
import torch
from helpers import create_plane, to_pil_image, write_views
from light_fields import encode_png, encode_tiff, to_channels_last, to_grey
from PIL import Image, ImageOps

from lfzoo import LFZooError, read_light_field
from lfzoo.io.reader import open_views, read_views


def encode_ppm(pixels, white_level=65535):
    height, width, channels = pixels.shape
    header = f"P{6 if channels == 3 else 5}\n# a comment\n{width} {height}\n{white_level}\n"
    return header.encode() + pixels.astype(">u2" if white_level > 255 else "u1").tobytes()


def encode_grey_png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels[..., 0]).save(stream, "png")
    return stream.getvalue()


def write_encoded(directory, array, suffix, encode_view):
    for u, v in np.ndindex(*array.shape[:2]):
        (directory / f"{u}_{v}{suffix}").write_bytes(encode_view(array[u, v]))
    return directory


ENCODERS = {
    "colour.png": encode_png,
    "grey.png": encode_grey_png,
    "uncompressed.tif": encode_tiff,
    "deflated.tif": lambda pixels: encode_tiff(pixels, compression="zlib"),
    "planar.tif": lambda pixels: encode_tiff(pixels, is_planar=True),
    "lzw.tif": lambda pixels: encode_tiff(pixels, compression="lzw", predictor=True, byteorder=">"),
    "colour.ppm": encode_ppm,
    "grey.pgm": lambda pixels: encode_ppm(pixels[..., :1]),
}


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("format_name", [*ENCODERS, "array"])
def test_infers_one_bit_depth_for_all_views(format_name, bit_depth, tmp_path):
    lf = create_plane(1, (24, 32), (3, 3)) // 5  # dark, except for one pixel of a corner view
    lf[0, 0, :, 0, 0] = 255
    lf = to_grey(lf) if "grey" in format_name else lf
    source = to_channels_last(lf).astype(np.uint16) << (bit_depth - 8)
    if format_name != "array":
        source = write_encoded(tmp_path, source, format_name, ENCODERS[format_name])
    assert torch.equal(read_light_field(source), lf)
    assert torch.equal(read_views(source, [(0, 0)]).centre[0], lf[1, 1])


def test_dark_16_bit_image_stays_dark():
    lf = create_plane(1, grid=(3, 3)) // 8
    assert torch.equal(read_light_field(to_channels_last(lf).astype(np.uint16) * 257), lf)


@pytest.mark.parametrize("white_level", [100, 1023, 4095])
def test_scales_ppm_by_its_white_level(white_level, tmp_path):
    pixels = np.random.default_rng(0).integers(white_level // 2, size=(12, 20, 3))
    file = tmp_path / "photo.ppm"
    file.write_bytes(encode_ppm(pixels, white_level))
    assert (
        np.abs(to_channels_last(read_light_field(file))[0, 0] - pixels * 255 / white_level).max()
        <= 0.5
    )
    file.write_bytes(encode_ppm(pixels, white_level)[:-9])
    with pytest.raises(LFZooError, match=r"photo\.ppm is truncated"):
        read_light_field(file)


@pytest.mark.parametrize(
    "name", ["a.jpg", "a.png", "a.tif", "a.webp", "grey.png", "16_bit.png", "pages.tif"]
)
def test_reads_pil_image_like_its_file(name, tmp_path):
    file = tmp_path / name
    lf = create_plane(1, grid=(3, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels_16_bit = to_channels_last(lf)[0, 0].astype(np.uint16) * 4
    if name.startswith("a."):
        to_pil_image(lf[0, 0]).save(file, exif=exif)
    elif name == "pages.tif":
        first, *rest = map(to_pil_image, lf.flatten(0, 1))
        first.save(file, save_all=True, append_images=rest)
    else:
        file.write_bytes(
            encode_grey_png(pixels_16_bit) if name == "grey.png" else encode_png(pixels_16_bit)
        )
    expected = read_light_field(file)
    assert (
        open_views(file).get_size()
        == expected.shape[-2:]
        == ((64, 48) if "a." in name else (48, 64))
    )
    assert expected.float().mean() == pytest.approx(120, abs=20)
    with Image.open(file) as image:
        assert torch.equal(read_light_field(image), expected)
        image.load()
        assert torch.equal(read_light_field(image), expected)


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("offsets", [None, [(0, 0)]])
def test_rejects_blank_centre_and_accepts_another_centre(level, offsets, tmp_path):
    lf = create_plane(1, grid=(3, 3))
    lf[1, 1] = (level + torch.randn(3, 48, 64)).clamp(0, 255).byte()
    for source, name in ((lf, "the centre view"), (write_views(tmp_path, lf), r"2_2\.png")):
        with pytest.raises(LFZooError, match=f"{name} is blank"):
            read_views(source, offsets)
        assert torch.equal(read_views(source, offsets, centre=(0, 1)).centre[0], lf[0, 1])


def test_accepts_uniform_scene():
    assert read_light_field(np.zeros((3, 3, 48, 64, 3), np.uint8)).shape == (3, 3, 3, 48, 64)


@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
def test_reads_colour_tiff_of_each_dtype(dtype, is_planar, tmp_path):
    lf = create_plane(1, (24, 32), (2, 2))
    array = (
        to_channels_last(lf) if dtype is np.uint8 else (to_channels_last(lf) / 255).astype(dtype)
    )
    write_encoded(tmp_path, array, ".tif", lambda pixels: encode_tiff(pixels, is_planar))
    assert torch.equal(read_light_field(tmp_path), lf)


@pytest.mark.parametrize("value", range(1, 9))
def test_applies_exif_orientation_to_16_bit_tiff(value, tmp_path):
    view = create_plane(0, (24, 32))[0, 0]
    pixels = to_channels_last(view).astype(np.uint16) * 257
    (tmp_path / "a.tif").write_bytes(encode_tiff(pixels, extratags=[(0x0112, "H", 1, value)]))
    image = to_pil_image(view)
    image.getexif()[0x0112] = value
    actual = to_channels_last(read_light_field(tmp_path / "a.tif")[0, 0])
    assert np.array_equal(actual, ImageOps.exif_transpose(image))
