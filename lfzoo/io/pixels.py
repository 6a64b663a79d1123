"""Convert stored pixel values to 8-bit RGB."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfzoo.errors import LFZooValueError

MIN_16_BIT_VALUE = 2**14
"""A value of at least this shows that a file uses all 16 bits."""


def check_unit_range(min_value: float, max_value: float, origin: object) -> None:
    """Reject float pixels outside 0..1, allowing for the overshoot that decoders produce.

    Args:
        min_value: The smallest pixel value.
        max_value: The largest pixel value.
        origin: The file or description that the error names.
    """
    if not (min_value >= -0.25 and max_value <= 2):
        raise LFZooValueError(
            f"{origin}: float pixels must be in 0..1, got {min_value:g} to {max_value:g}; "
            "scale them, or store them as uint8"
        )


def is_wide_integer(pixels: NDArray[Any]) -> bool:
    """Return whether the dtype is an integer of over 8 bits, which does not imply a white level.

    Args:
        pixels: An array of any shape.
    """
    return pixels.dtype.kind in "iu" and pixels.dtype.itemsize > 1


def infer_bit_depth(views: Iterable[NDArray[Any]]) -> int:
    """Return the smallest of 8, 10, 12, 14 and 16 bits that represents all values.

    Args:
        views: `[H, W, C]` each. The iteration ends at the first that needs 16 bits.
    """
    max_value = 0
    is_scaled_8_bit = True
    for view in filter(is_wide_integer, views):
        colours = view[..., :3]
        max_value = max(max_value, int(colours.max()))
        if max_value >= MIN_16_BIT_VALUE:
            return 16
        # A dark 8-bit image that was scaled to 16 bits must stay dark.
        is_scaled_8_bit = is_scaled_8_bit and not ((colours % 257).any() and (colours % 256).any())
    bit_count = max_value.bit_length()
    return 16 if is_scaled_8_bit else max(8, bit_count + bit_count % 2)


def convert_to_rgb8(pixels: NDArray[Any], origin: object, bit_depth: int = 16) -> NDArray[np.uint8]:
    """Convert grey, RGB or RGBA pixels to 8-bit RGB.

    Args:
        pixels: `[..., C]`, integers or floats in 0..1.
        origin: The file or description that an error names.
        bit_depth: The significant bits of integers that are wider than a byte.

    Returns:
        uint8 `[..., 3]`, read-only, which may share memory with `pixels`.
    """
    pixels = pixels[..., :3]
    if pixels.dtype.kind == "f":
        check_unit_range(pixels.min(), pixels.max(), origin)
        scaled = pixels.astype(np.float32)
        np.multiply(scaled.clip(0, 1, out=scaled), 255, out=scaled)
        pixels = np.rint(scaled, out=scaled)
    elif pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "iu" or pixels.min() < 0 or int(pixels.max()) >= 2**16:
            raise LFZooValueError(
                f"{origin}: cannot determine the white level of {pixels.dtype} pixels; "
                "use uint8, uint16 or float in 0..1"
            )
        if is_wide_integer(pixels):
            pixels = np.minimum(pixels >> (bit_depth - 8), 255)
    return np.broadcast_to(pixels.astype(np.uint8, copy=False), (*pixels.shape[:-1], 3))
