"""Cover an image with windows."""

import math
from types import EllipsisType

import torch
from torch import Tensor

Window = tuple[EllipsisType, slice, slice]
"""An index that selects rows and columns of `[..., H, W]`."""


def list_sliding_windows(size: tuple[int, int], window_size: int, stride: int) -> list[Window]:
    """Return windows every `stride` pixels. The last on each axis is shifted inside the image."""

    def list_spans(length: int) -> list[slice]:
        span_count = math.ceil(max(length - window_size, 0) / stride) + 1
        ends = (min(index * stride + window_size, length) for index in range(span_count))
        return [slice(max(end - window_size, 0), end) for end in ends]

    return [(..., rows, columns) for rows in list_spans(size[0]) for columns in list_spans(size[1])]


def list_blended_tiles(
    size: tuple[int, int], tile_size: int, stride: int | None, device: torch.device | str = "cpu"
) -> list[tuple[Window, Tensor, Tensor]]:
    """Return equal, overlapping tiles, with weights that decay towards their edges.

    Args:
        size: The image's height and width.
        tile_size: The maximum height and width of a tile.
        stride: The maximum step between tiles. By default they overlap by an eighth.
        device: The device of the weights.

    Returns:
        Each tile's window, row weights and column weights. At every pixel, the products of the
        two weights sum to one over the tiles.
    """
    overlap = max(0, tile_size - stride) if stride else tile_size // 8
    row_spans = _list_weighted_spans(size[0], tile_size, overlap, device)
    column_spans = _list_weighted_spans(size[1], tile_size, overlap, device)
    return [
        ((..., rows, columns), row_weights, column_weights)
        for rows, row_weights in row_spans
        for columns, column_weights in column_spans
    ]


def _list_weighted_spans(
    length: int, max_span_length: int, overlap: int, device: torch.device | str
) -> list[tuple[slice, Tensor]]:
    span_count = max(1, math.ceil((length - overlap) / (max_span_length - overlap)))
    span_length = math.ceil((length + (span_count - 1) * overlap) / span_count)
    last_start = length - span_length
    starts = [round(index * last_start / max(1, span_count - 1)) for index in range(span_count)]
    spans = [slice(start, start + span_length) for start in starts]
    ramp = torch.arange(1, span_length + 1, dtype=torch.float32, device=device)
    weights = torch.minimum(ramp, ramp.flip(0)).square()
    total = weights.new_zeros(length)
    for span in spans:
        total[span] += weights
    return [(span, weights / total[span]) for span in spans]
