"""Two classic renderings of a light field: the refocused image and the epipolar-plane image."""

import math

import torch
from torch import Tensor

from lfzoo.arguments import validate_integer, validate_number
from lfzoo.errors import LFZooTypeError
from lfzoo.ops.views import Views, to_float


def refocus(lf: Tensor | Views, disparity: float) -> Tensor:
    """Average the views, each shifted so that the plane at `disparity` is in focus.

    Args:
        lf: Light fields `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views`.
        disparity: The focal plane, in pixels per view step. Larger is nearer.

    Returns:
        Float32 `[B, 3, H, W]` in 0..1.
    """
    views = Views.from_grid(lf)
    disparity = validate_number("disparity", disparity, -1e4, 1e4)
    accumulator = torch.zeros_like(views.pixels[:, 0], dtype=torch.float32)
    # The views of a grid column share their horizontal shift, so it is applied to their sum.
    for column in sorted({dv for _, dv in views.offsets}):
        column_total = torch.zeros_like(accumulator)
        for index, (du, dv) in enumerate(views.offsets):
            if dv == column:
                _add_shifted(column_total, views.pixels[:, index], disparity * du, dim=-2)
        _add_shifted(accumulator, column_total, disparity * column, dim=-1)
    white_level = 1 if views.pixels.is_floating_point() else 255
    return (accumulator / (white_level * len(views.offsets))).clamp(0, 1)


def extract_epi(lf: Tensor | Views, *, row: int | None = None, column: int | None = None) -> Tensor:
    """Return the epipolar-plane image (EPI) through one pixel row or column of the centre view.

    Each row of an EPI comes from one view, so a point traces a line whose slope is its disparity.

    Args:
        lf: Light fields `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views`.
        row: The pixel row, read from the views in the centre's grid row, left to right.
        column: The pixel column, read from the views in the centre's grid column, top to bottom.

    Returns:
        Floats in 0..1: `[B, 3, V, W]` for `row`, or `[B, 3, U, H]` for `column`.
    """
    views = Views.from_grid(lf)
    if (row is None) == (column is None):
        raise LFZooTypeError(f"pass exactly one of row and column, got {row=} and {column=}")
    height, width = views.size
    if row is not None:
        lines = views.pixels[..., validate_integer("row", row, 0, height - 1), :]
        offsets = [(du, dv) for du, dv in views.offsets if du == 0]
    else:
        lines = views.pixels[..., validate_integer("column", column, 0, width - 1)]
        offsets = [(du, dv) for du, dv in views.offsets if dv == 0]
    indices = [views.offsets.index(offset) for offset in sorted(offsets)]
    return to_float(lines[:, indices].transpose(1, 2))


def _add_shifted(accumulator: Tensor, image: Tensor, shift: float, dim: int) -> None:
    """Add `image` to `accumulator`, read at `index - shift` along `dim`, clamped to its border."""
    length = image.shape[dim]
    integer_shift = math.floor(shift)
    indices = torch.arange(-1, length, device=image.device) - integer_shift
    shifted = image.index_select(dim, indices.clamp(0, length - 1)).float()
    accumulator.add_(shifted.narrow(dim, 0, length), alpha=shift - integer_shift)
    accumulator.add_(shifted.narrow(dim, 1, length), alpha=1 - (shift - integer_shift))
