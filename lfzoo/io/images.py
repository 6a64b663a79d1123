"""Decode image files: upright, without alpha, and at their stored bit depth.

Pillow reduces colour images to 8 bits, so deeper TIFF files go to tifffile, and PNG to imagecodecs.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence

from lfzoo.errors import LFZooError, LFZooValueError
from lfzoo.io.files import File, translate_read_errors
from lfzoo.io.limits import check_size
from lfzoo.io.pixels import MIN_16_BIT_VALUE, is_wide_integer

IMAGE_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".mpo", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".ppm", ".pgm", ".pnm"),
)
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_MAX_IMAGE_PIXELS = 178_956_970  # Pillow's default limit


@dataclass(frozen=True)
class InMemoryFile:
    """The bytes of an image file."""

    name: str
    data: bytes = field(repr=False)

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BytesIO(self.data)

    def __str__(self) -> str:
        return self.name


ImageSource = File | InMemoryFile


class ImageHeader(NamedTuple):
    """What is known of an image file without decoding it."""

    size: tuple[int, int]
    """The height and width of the upright image."""
    frame_indices: list[int]
    """The frames or pages that are views. A thumbnail or a gain map is not one."""
    has_alpha: bool
    is_animation: bool
    """Whether each frame depends on the previous one."""


def get_encoded_file(image: Image.Image) -> InMemoryFile | None:
    """Return the file from which an image was opened, if Pillow has not decoded any of it.

    Args:
        image: Any PIL image.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in _PILLOW_FORMATS:
        return None
    if not image.tile or image.tell() or image.decoderconfig or image.fp is None:
        return None
    name = str(image.filename or "the image")
    with translate_read_errors(name, "an open image"):
        position = image.fp.tell()
        image.fp.seek(0)
        data = image.fp.read()
        image.fp.seek(position)
    return InMemoryFile(name, data)


def _create_limit_error(file: ImageSource) -> LFZooValueError:
    return LFZooValueError(
        f"{file} exceeds the limit of {_MAX_IMAGE_PIXELS:,} pixels for one image; "
        "store each view in a separate file"
    )


@contextmanager
def _open_stream(file: ImageSource) -> Iterator[tuple[IO[bytes], bytes]]:
    """Yield the file's stream and its first bytes. A failure in the block names the file."""
    with translate_read_errors(file, "an image"), file.open("rb") as stream:
        prefix = stream.read(_PNG_BIT_DEPTH_OFFSET + 1)
        stream.seek(0)
        try:
            yield stream, prefix
        except Image.DecompressionBombError as error:
            raise _create_limit_error(file) from error


@contextmanager
def open_image(file: ImageSource) -> Iterator[ImageFile.ImageFile]:
    """Open an image with Pillow. A failure in the block raises an error that names the file.

    Args:
        file: A file on disk, in a zip archive or in memory.
    """
    with _open_stream(file) as (stream, _), Image.open(stream, formats=_PILLOW_FORMATS) as image:
        yield image


def _open_tiff(stream: IO[bytes], file: ImageSource) -> Any:
    import tifffile

    return tifffile.TiffFile(stream, name=file.name)


def _get_exif_orientation(image: Image.Image) -> int:
    # PngImageFile.getexif would decode the image to search for a trailing chunk.
    if {"exif", "xmp"}.isdisjoint(image.info):
        return 1
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _get_upright_size(height: int, width: int, exif_orientation: int) -> tuple[int, int]:
    return (width, height) if exif_orientation in (5, 6, 7, 8) else (height, width)


def _rotate_upright(pixels: NDArray[Any], exif_orientation: int) -> NDArray[Any]:
    """Apply an EXIF orientation to `[H, W, C]`."""
    if exif_orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if exif_orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if exif_orientation in (2, 3, 6, 7) else pixels


def _select_largest_pages(page_sizes: Sequence[tuple[int, int]]) -> list[int]:
    max_size = max(page_sizes)
    return [index for index, size in enumerate(page_sizes) if size == max_size]


def list_view_frames(image: Image.Image) -> list[int]:
    """Return the indices of the frames or pages that are views.

    Args:
        image: A PIL image at its first frame.
    """
    frame_count = getattr(image, "n_frames", 1)
    if image.format == "MPO":
        entries = image.mpinfo[0xB002]  # type: ignore[attr-defined]
        is_multi_view = "Multi-Frame" in str(entries[-1]["Attribute"]["MPType"])
        return list(range(frame_count)) if is_multi_view else [0]
    if image.format == "TIFF":
        page_sizes = [page.size for page in ImageSequence.Iterator(image)]
        image.seek(0)
        return _select_largest_pages(page_sizes)
    has_poster_frame = frame_count > 1 and image.info.get("default_image")  # animated PNG
    return list(range(1 if has_poster_frame else 0, frame_count))


def read_image_header(file: ImageSource) -> ImageHeader:
    """Read an image file's header.

    Args:
        file: A file on disk, in a zip archive or in memory.
    """
    with _open_stream(file) as (stream, prefix):
        if prefix.startswith(_TIFF_SIGNATURES):
            with _open_tiff(stream, file) as tiff:
                pages = list(tiff.pages)
                indices = _select_largest_pages([(p.imagewidth, p.imagelength) for p in pages])
                page = pages[indices[0]]
                exif_orientation = page.tags.valueof("Orientation", 1)
                size = _get_upright_size(page.imagelength, page.imagewidth, exif_orientation)
                if math.prod(size) > _MAX_IMAGE_PIXELS:
                    raise _create_limit_error(file)
                return ImageHeader(size, indices, page.samplesperpixel == 4, is_animation=False)
        with Image.open(stream, formats=_PILLOW_FORMATS) as image:
            size = _get_upright_size(image.height, image.width, _get_exif_orientation(image))
            indices = list_view_frames(image)
            is_animation = len(indices) > 1 and image.format != "MPO"
            return ImageHeader(size, indices, image.mode == "RGBA", is_animation)


def convert_to_array(image: Image.Image) -> NDArray[Any]:
    """Return a PIL image as `[H, W, 1 or 3]`: upright, without alpha, in the dtype of its mode.

    Args:
        image: Any PIL image.
    """
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("L", "F") or image.mode.startswith("I"):  # converting would clip these
        return np.asarray(image)[..., None]
    if image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGBA")
    return np.asarray(image)[..., :3]


def _drop_alpha(pixels: NDArray[Any]) -> NDArray[Any]:
    pixels = np.atleast_3d(pixels)
    return pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1]


def _decode_tiff_page(page: Any, file: ImageSource) -> NDArray[Any]:
    """Decode an RGB or grey page with tifffile."""
    if page.imagedepth > 1 or page.samplesperpixel > 4 or page.photometric not in (1, 2):
        raise LFZooValueError(
            f"{file}: expected a grey or RGB page at {page.bitspersample} bits, got "
            f"{page.tags['PhotometricInterpretation'].value!r} of shape {list(page.shape)}"
        )
    pixels = page.asarray()
    if page.axes.startswith("S"):  # planar
        pixels = np.moveaxis(pixels, 0, -1)
    return _rotate_upright(_drop_alpha(pixels), page.tags.valueof("Orientation", 1))


def _decode_ppm(image: ImageFile.ImageFile) -> NDArray[Any]:
    """Decode a binary PPM whose white level is not 255. Pillow does so one value at a time."""
    tile = image.tile[0]
    assert image.fp is not None
    assert isinstance(tile.args, tuple)
    white_level = tile.args[-1]
    shape = (image.height, image.width, len(image.getbands()))
    image.fp.seek(tile.offset)
    dtype = ">u2" if white_level > 255 else "u1"
    pixels = np.frombuffer(image.fp.read(), dtype, math.prod(shape)).reshape(shape)
    if white_level == 2**16 - 1:
        return pixels
    lookup_table = np.rint(np.arange(white_level + 1) * (255 / white_level)).astype(np.uint8)
    return lookup_table.take(pixels, mode="clip")


def decode_image(file: ImageSource, frame_index: int = 0) -> NDArray[Any]:
    """Decode one frame or page of an image file.

    Args:
        file: A file on disk, in a zip archive or in memory.
        frame_index: The frame or page.

    Returns:
        `[H, W, 1 or 3]`, upright and without alpha: uint8, or wider integers or floats as stored.
    """
    with _open_stream(file) as (stream, prefix):
        if prefix.startswith(_TIFF_SIGNATURES):
            with _open_tiff(stream, file) as tiff:
                page = tiff.pages[frame_index]
                if page.imagelength * page.imagewidth > _MAX_IMAGE_PIXELS:
                    raise _create_limit_error(file)
                if page.dtype is not None and page.dtype.itemsize > 1:
                    return _decode_tiff_page(page, file)
        with Image.open(stream, formats=_PILLOW_FORMATS) as image:
            image.seek(frame_index)
            if image.tile and image.tile[0].codec_name == "ppm":
                return _decode_ppm(image)
            if image.format == "PNG" and prefix[_PNG_BIT_DEPTH_OFFSET] == 16 and not frame_index:
                import imagecodecs

                stream.seek(0)
                pixels = _drop_alpha(imagecodecs.png_decode(stream.read()))
                return _rotate_upright(pixels, _get_exif_orientation(image))
            return convert_to_array(image)


def restore_low_bytes(pixels: NDArray[Any], path: Path) -> NDArray[Any]:
    """Decode a 16-bit colour file again if Pillow's 8 bits of it are too dark to be complete.

    Args:
        pixels: `[H, W, C]`, from a PIL image.
        path: The file from which that image was opened.

    Returns:
        The file's pixels if `pixels` are exactly their high bytes, otherwise `pixels`.
    """
    if pixels.dtype == np.uint8 and pixels.max() < MIN_16_BIT_VALUE >> 8 and path.is_file():
        with suppress(LFZooError):
            stored = decode_image(path)
            if is_wide_integer(stored) and np.array_equal(stored >> 8, pixels):
                return stored
    return pixels


def decode_frames(
    image: Image.Image, frame_indices: Sequence[int], origin: object
) -> list[NDArray[Any]]:
    """Decode frames in one pass, since each frame of an animation depends on the previous one.

    Args:
        image: An open PIL image, which is left at its first frame.
        frame_indices: Ascending indices.
        origin: The file or description that an error names.

    Returns:
        `[H, W, 1 or 3]` for each frame.
    """
    check_size((1, len(frame_indices)), (image.height, image.width), origin)
    frames = []
    with translate_read_errors(origin, "an image"):
        for index in frame_indices:
            image.seek(index)
            frames.append(convert_to_array(image))
        image.seek(0)
    return frames
