"""Resizing with OpenCV's rounding. Other rounding changes LF-IENet's probabilities by 0.02."""

from collections.abc import Sequence

import torch
from torch import Tensor

_FIXED_POINT_ONE = 2048


def resize_linear(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize uint8 `[..., H, W]` to `size` (height, width), as `cv2.INTER_LINEAR` does."""
    left, right, weight = _select_neighbours(pixels, -1, size[1])
    rows = (left * (_FIXED_POINT_ONE - weight) + right * weight) >> 4
    top, bottom, weight = _select_neighbours(rows, -2, size[0])
    weight = weight[:, None]
    total = (top * (_FIXED_POINT_ONE - weight) >> 16) + (bottom * weight >> 16)
    return ((total + 2) >> 2).byte()


def _select_neighbours(pixels: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each output pixel's two neighbours, and the fixed-point weight of the second."""
    in_length = pixels.shape[axis]
    centres = torch.arange(length, dtype=torch.float64) + 0.5
    positions = (centres * (in_length / length) - 0.5).float().to(pixels.device)
    indices = positions.floor().long()
    weight = ((positions - indices) * _FIXED_POINT_ONE).round().int()
    first = pixels.index_select(axis, indices.clamp(0, in_length - 1))
    second = pixels.index_select(axis, (indices + 1).clamp(0, in_length - 1))
    return first, second, weight


def resize_nearest(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `[..., H, W]` to `size` (height, width), as `cv2.INTER_NEAREST` does."""
    for axis, length in zip((-2, -1), size, strict=True):
        positions = torch.arange(length, dtype=torch.float64) * (1 / (length / x.shape[axis]))
        x = x.index_select(axis, positions.long().to(x.device))
    return x
