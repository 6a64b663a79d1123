"""Read label files as they are stored. `encodings.py` decides which classes the values mean."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from lfzoo.classes import IGNORE, Colour
from lfzoo.data.annotations import (
    Annotation,
    CvatImage,
    Size,
    rasterise_cvat_image,
    read_labelme_file,
)
from lfzoo.data.class_lists import IGNORE_NAME, read_lines
from lfzoo.errors import LFZooValueError
from lfzoo.io.files import File, translate_read_errors
from lfzoo.io.images import decode_image, open_image
from lfzoo.io.limits import check_size

# Colours are integers 0xRRGGBB.
BLACK = 0x000000
WHITE = 0xFFFFFF
TRANSPARENT = -1
_GREY_STEP = 0x010101

# The names of undrawn pixels, in a file with regions and in one with only lines and points.
OUTSIDE_REGIONS = "<outside regions>"
OUTSIDE_STROKES = "<outside strokes>"

INTERPOLATION_HINT = (
    "export the labels again as PNG without anti-aliasing, and resize them only by nearest "
    "neighbour"
)
_MIN_PLATEAU_LENGTH = 4
_MAX_RAMP_LENGTH = 16


@dataclass(frozen=True)
class LabelMap:
    """The compressed content of a label file.

    The lists have one item for each distinct value, and are None where the file cannot be
    interpreted in that way.

    Attributes:
        source: The file, for messages.
        file_type: Its type, in the plural. All files of one type share one encoding.
        size: The height and width.
        compressed_indices: Each pixel's index in the lists.
        pixel_counts: The number of pixels of each value.
        ids: The values as integers or grey levels.
        colours: The values as colours.
        palette_indices: The values as indices in the image's palette.
        names: The values as class names.
        stroke_names: The class names that label a line or a point.
        declared_colours: The classes that the file itself declares.
        image_name: The annotated image, if the file names it.
        is_blurred: Whether most edges pass through the ids between their two sides.
        scattered_ids: The ids whose pixels are isolated, as interpolation or JPEG leaves them.
    """

    source: str
    file_type: str
    size: Size
    compressed_indices: bytes
    pixel_counts: list[int]
    ids: list[int] | None = None
    colours: list[int] | None = None
    palette_indices: list[int] | None = None
    names: list[str] | None = None
    stroke_names: frozenset[str] = frozenset()
    declared_colours: Mapping[str, Colour | None] = field(default_factory=dict)
    image_name: str = ""
    is_blurred: bool = False
    scattered_ids: tuple[int, ...] = ()

    def decode(self, class_indices: Sequence[int]) -> NDArray[np.uint8]:
        """Return labels `[H, W]`, with each distinct value replaced by its `class_indices`."""
        table = bytes(class_indices).ljust(256, b"\0")
        labels = bytearray(zlib.decompress(self.compressed_indices).translate(table))
        return np.frombuffer(labels, np.uint8).reshape(self.size)


def read_label_map(source: File | CvatImage, get_view_size: Callable[[], Size]) -> LabelMap:
    """Read the labels of one view.

    Args:
        source: An image, a `.npy` array, a LabelMe file, or an image of a CVAT file.
        get_view_size: Returns the view's height and width, for a file that omits them.
    """
    if isinstance(source, CvatImage):
        label_map = _compress_annotation(source, rasterise_cvat_image(source))
        return replace(label_map, declared_colours=source.label_colours)
    if source.name.lower().endswith(".json"):
        return _compress_annotation(source, read_labelme_file(source, get_view_size))
    if source.name.lower().endswith(".npy"):
        return replace(_compress_ids(source, "arrays", read_array(source)), colours=None)
    return _apply_labelme_names(source, _read_image(source))


def read_array(file: File) -> NDArray[Any]:
    """Read a numeric array `[H, W]` from the `.npy` `file`."""
    with translate_read_errors(file, "a numeric .npy array"), file.open("rb") as stream:
        try:
            stored_array = np.lib.format.read_array(stream, allow_pickle=False)
        except (MemoryError, TokenError) as error:  # A corrupt header.
            raise ValueError(str(error)) from error
    array = stored_array if stored_array.ndim == 2 else stored_array.squeeze()
    if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.size:
        raise LFZooValueError(
            f"{file} contains {stored_array.dtype} of shape {list(stored_array.shape)}, "
            "expected numbers of shape [H, W]"
        )
    return array


def read_colour_labels(
    file: File, colours: Sequence[Colour], default_index: int
) -> NDArray[np.uint8]:
    """Return each pixel's index in `colours`, as `[H, W]`.

    Args:
        file: A colour image.
        colours: The colour of each class.
        default_index: The label of any other colour.
    """
    with open_image(file) as image:
        pixels = _pack_pixels(image.convert("RGB"))
    labels = np.full(pixels.shape, default_index, np.uint8)
    for index, colour in enumerate(colours):
        labels[pixels == pack_colour(colour)] = index
    return labels


def pack_colour(colour: Colour) -> int:
    """Return `colour` as 0xRRGGBB."""
    return int.from_bytes(bytes(colour), "big")


def has_blurred_edges(ids: NDArray[Any]) -> bool:
    """Return whether most edges in `ids` `[H, W]` pass through the ids between their two sides.

    In valid labels that happens only where a thin object lies along an edge.
    """
    ramp_count = step_count = 0
    for image in (ids, ids.T):
        rows = image[:: max(1, len(image) // 96)].astype(np.int32)
        values, lengths = _encode_runs(np.pad(rows, [(0, 0), (0, 1)], constant_values=-1))
        plateaus = np.flatnonzero((lengths >= _MIN_PLATEAU_LENGTH) | (values < 0))
        left, right = plateaus[:-1], plateaus[1:]
        low, high = np.sort([values[left], values[right]], 0)
        ends = lengths.cumsum()
        is_edge = (low >= 0) & (high - low > 1) & (ends[right - 1] - ends[left] <= _MAX_RAMP_LENGTH)
        middle = values[(left + right + 1) // 2]
        ramp_count += int((is_edge & (low < middle) & (middle < high)).sum())
        step_count += int((is_edge & (right == left + 1)).sum())
    return ramp_count >= 16 and ramp_count > step_count


def _find_scattered_ids(label_map: LabelMap, ids: list[int]) -> tuple[int, ...]:
    """Return the ids whose pixels have fewer equal neighbours than those of a 1-pixel line."""
    counts = np.array(label_map.pixel_counts)
    if ids[counts.argmax()] in (IGNORE, TRANSPARENT):  # Strokes may be thin and diagonal.
        return ()
    indices = label_map.decode(range(len(ids)))
    run_counts = sum(
        np.bincount(_encode_runs(image)[0], minlength=len(ids)) for image in (indices, indices.T)
    )
    # There are about 2 runs per isolated pixel, 1 per pixel of a line, and 0 in a region.
    is_scattered = (counts >= 16) & (run_counts > 1.3 * counts)
    return tuple(ids[index] for index in np.flatnonzero(is_scattered) if ids[index] != IGNORE)


def _encode_runs(image: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the value and the length of each run of equal pixels, in row-major order."""
    pixels = image.ravel()
    starts = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1])
    return pixels[starts], np.diff(starts, append=pixels.size)


def _compress_pixels(
    source: object, file_type: str, pixels: NDArray[Any]
) -> tuple[LabelMap, list[int]]:
    """Return a `LabelMap` without any interpretation, and the distinct values."""
    run_values, run_lengths = _encode_runs(pixels)
    values, indices = np.unique(run_values, return_inverse=True)
    if len(values) > 256:
        raise LFZooValueError(
            f"{source} contains {len(values)} distinct values, expected at most 256. Paint on a "
            f"separate layer and save only that, or {INTERPOLATION_HINT}"
        )
    compressed = zlib.compress(np.repeat(indices.astype(np.uint8), run_lengths).tobytes(), 1)
    pixel_counts = np.bincount(indices, run_lengths).astype(int).tolist()
    size = (pixels.shape[0], pixels.shape[1])
    label_map = LabelMap(str(source), file_type, size, compressed, pixel_counts)
    return label_map, [int(value) for value in values]


def _compress_annotation(source: object, annotation: Annotation) -> LabelMap:
    label_map, indices = _compress_pixels(source, "annotations", annotation.indices)
    names = [OUTSIDE_REGIONS if annotation.has_regions else OUTSIDE_STROKES, *annotation.names]
    return replace(
        label_map,
        names=[names[index] for index in indices],
        stroke_names=annotation.stroke_names,
        image_name=annotation.image_name,
    )


def _compress_ids(file: File, file_type: str, pixels: NDArray[Any]) -> LabelMap:
    if pixels.dtype.kind == "f" and not (np.abs(pixels) < 2**16).all():
        raise LFZooValueError(f"{file} contains NaN or huge values; store {IGNORE} for unknown")
    if pixels.dtype.kind == "f" and (pixels != pixels.round()).any():
        raise LFZooValueError(f"{file} contains fractions, expected integers; {INTERPOLATION_HINT}")
    label_map, ids = _compress_pixels(file, file_type, pixels)
    if not any(value % 257 for value in ids):  # 8-bit values, scaled to 16 bits.
        ids = [value // 257 for value in ids]
    ids = [IGNORE if value in (-1, -100, 65535) else value for value in ids]
    is_8_bit = min(ids) >= 0 and max(ids) <= 255
    return replace(
        label_map,
        ids=ids,
        colours=[value * _GREY_STEP for value in ids] if is_8_bit else None,
        is_blurred=has_blurred_edges(pixels),
        scattered_ids=_find_scattered_ids(label_map, ids),
    )


def _add_colours(label_map: LabelMap, colours: list[int]) -> LabelMap:
    """Set `colours`, and `ids` too if they are all grey."""
    is_grey = all(colour == TRANSPARENT or colour % _GREY_STEP == 0 for colour in colours)
    grey_levels = [colour // _GREY_STEP for colour in colours]  # TRANSPARENT stays -1.
    return replace(label_map, colours=colours, ids=grey_levels if is_grey else None)


def _pack_pixels(image: Image.Image) -> NDArray[np.int32]:
    """Return each pixel as 0xRRGGBB or `TRANSPARENT`."""
    buffer = image.convert("RGBA").tobytes("raw", "BGRA")
    words = np.frombuffer(buffer, "<u4").reshape(image.height, image.width)
    alpha = words >> 24
    pixels = (words & WHITE).astype(np.int32)
    # Relative to the maximum: a layer may be translucent, and some writers leave alpha at 0.
    pixels[2 * alpha < alpha.max()] = TRANSPARENT
    return pixels if pixels.any() or alpha.any() else np.full_like(pixels, TRANSPARENT)


def _validate_lossless(file: File, image: Image.Image) -> None:
    is_jpeg = image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))
    if is_jpeg or (image.format == "WEBP" and b"VP8L" not in file.read_bytes()[:4096]):
        raise LFZooValueError(
            f"{file} has lossy compression ({image.format}), which changes labels; "
            f"{INTERPOLATION_HINT}"
        )


def _read_image(file: File) -> LabelMap:
    with open_image(file) as stored_image:
        check_size((1, 1), (stored_image.height, stored_image.width), file)
        _validate_lossless(file, stored_image)
        image = ImageOps.exif_transpose(stored_image)
        if image.mode == "P":
            label_map, indices = _compress_pixels(file, "palette images", np.asarray(image))
            swatch = image.crop((0, 0, len(indices), 1))
            swatch.putdata(indices)
            label_map = _add_colours(label_map, _pack_pixels(swatch)[0].tolist())
            return replace(label_map, palette_indices=indices)
        if len(image.getbands()) == 1:
            grey_image = image.convert("L") if image.mode == "1" else image
            return _compress_ids(file, "grey images", np.asarray(grey_image))
        pixels = _pack_pixels(image)
    # Pillow discards the low bytes of 16-bit channels, so that small ids look black.
    if np.isin(pixels, (BLACK, WHITE, TRANSPARENT)).all():
        channels = decode_image(file)
        if channels.dtype != np.uint8:
            if (channels != channels[..., :1]).any():
                raise LFZooValueError(
                    f"{file} has 16-bit channels that differ; save it with 8 bits"
                )
            ids = np.where(pixels == TRANSPARENT, np.uint16(65535), channels[..., 0])
            return _compress_ids(file, "colour images", ids)
    label_map = _add_colours(*_compress_pixels(file, "colour images", pixels))
    if not label_map.ids:
        return label_map
    return replace(
        label_map,
        is_blurred=has_blurred_edges(pixels // _GREY_STEP),
        scattered_ids=_find_scattered_ids(label_map, label_map.ids),
    )


def _apply_labelme_names(file: File, label_map: LabelMap) -> LabelMap:
    """LabelMe's export numbers the classes of each image separately, in `label_names.txt`."""
    names_file: File = file.parent / "label_names.txt"  # type: ignore[operator]
    indices = label_map.palette_indices or label_map.ids
    if not indices or not names_file.is_file():
        return label_map
    names = dict(enumerate(line.text for line in read_lines(names_file)))
    if names.get(0) == "_background_":
        names[0] = OUTSIDE_REGIONS
    names.setdefault(IGNORE, IGNORE_NAME)
    if not names.keys() >= set(indices):
        raise LFZooValueError(f"{file} has more classes than {names_file}; export both again")
    return replace(label_map, file_type="annotations", names=[names[index] for index in indices])
