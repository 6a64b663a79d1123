"""Propagate the centre view's labels to the other views by forward warping.

Labels change only where an edge between them passes, so the warp moves runs of equal labels instead
of pixels: first along the columns, to each row of the grid, then along the rows.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.ops.image import split_into_chunks
from lfzoo.ops.views import Offset

# A packed pixel is an int32 with its disparity above its label, so the maximum is the nearest.
_LEVELS_PER_PIXEL = 1024
_ZERO_LEVEL = 2**21
_FILL_PENALTY = -(2**30)  # ranks a disocclusion's fill below every visible pixel
_EMPTY = -(2**31)
_EDGE_WEIGHT = 0.1


def _smooth_within_labels(labels: Tensor, disparity: Tensor) -> Tensor:
    """Average disparity over nearby pixels of the same label, with a low weight at its edges.

    Predicted boundaries and estimated depth edges never coincide exactly. Without this, the pixels
    between them would move with the wrong surface.
    """
    weights = torch.ones_like(disparity)
    for axis in (-1, -2):
        is_edge = torch.ne(*_get_shifted_pair(labels, axis, 1))
        for shifted_weights in _get_shifted_pair(weights, axis, 1):
            shifted_weights.masked_fill_(is_edge, _EDGE_WEIGHT)
    sums = torch.stack([disparity * weights, weights])
    scale = max(1, round(math.sqrt(labels[0].numel() / (480 * 640))))
    for shift, axis in itertools.product((2 * scale, 4 * scale), (-1, -2)):
        is_same_label = torch.eq(*_get_shifted_pair(labels, axis, shift)).float()
        neighbours = _get_shifted_pair(sums, axis, shift)[::-1]
        sums = sums.clone()
        for target, neighbour in zip(_get_shifted_pair(sums, axis, shift), neighbours, strict=True):
            target.addcmul_(neighbour, is_same_label)
    return sums[0] / sums[1]


def _get_shifted_pair(tensor: Tensor, axis: int, shift: int) -> tuple[Tensor, Tensor]:
    """Return two slices of `tensor` that are offset by `shift` along `axis`."""
    length = max(0, tensor.shape[axis] - shift)
    return tensor.narrow(axis, 0, length), tensor.narrow(axis, tensor.shape[axis] - length, length)


def _pack_pixels(labels: Tensor, disparity: Tensor) -> Tensor:
    levels = (disparity * _LEVELS_PER_PIXEL).round_().clamp_(-_ZERO_LEVEL, _ZERO_LEVEL - 1).int()
    return (levels + _ZERO_LEVEL) * 256 + labels.int()


def _compute_shifts(pixels: Tensor, steps: Tensor) -> Tensor:
    """Return the integer displacement of packed `pixels` over `steps` views."""
    disparity = ((pixels >> 8) - _ZERO_LEVEL) / _LEVELS_PER_PIXEL
    return (disparity * steps).round_().long()


def _fill_ranges(
    flat_canvas: Tensor, start: Tensor, stop: Tensor, values: Tensor | None = None
) -> None:
    """Set each range to the maximum of its content and its value, or without values, clear it."""
    lengths = (stop - start).clamp_(min=0).flatten()
    range_indices = torch.repeat_interleave(lengths)
    range_offsets = start.expand_as(stop).flatten() - (lengths.cumsum(0) - lengths)
    indices = range_offsets[range_indices] + torch.arange(len(range_indices), device=stop.device)
    if values is None:
        flat_canvas.index_fill_(0, indices, _EMPTY)
    else:
        values = values.expand_as(stop).flatten()[range_indices]
        flat_canvas.scatter_reduce_(0, indices, values, "amax")


def _warp_rows(pixels: Tensor, steps: Sequence[int]) -> Tensor:
    """Warp packed pixels `[R, W]` to the views `steps` to the right, giving `[N, R, W]`."""
    width = pixels.shape[1]
    flat = pixels.flatten()
    labels = pixels.byte()
    starts = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True).flatten().nonzero()[:, 0]
    stops = F.pad(starts[1:], (0, 1), value=len(flat))
    left, right = flat[starts], flat[stops - 1]

    step = torch.tensor(steps, device=flat.device)[:, None]
    canvas_start = torch.arange(len(steps), device=flat.device)[:, None] * len(flat)
    row_start = canvas_start + starts // width * width
    row_stop = row_start + width
    starts, stops = canvas_start + starts, canvas_start + stops
    new_starts = (starts - _compute_shifts(left, step)).clamp_(row_start, row_stop)
    new_stops = (stops - _compute_shifts(right, step)).clamp_(row_start, row_stop)

    canvas = flat.repeat(len(steps))
    _fill_ranges(canvas, starts, new_starts.minimum(stops))
    _fill_ranges(canvas, new_stops.maximum(starts), stops)
    _fill_ranges(canvas, new_starts, new_stops.minimum(starts), left)
    _fill_ranges(canvas, new_starts.maximum(stops), new_stops, right)
    # The farther run fills a gap between two runs, and the outermost run a gap at the border.
    background = torch.where(starts == row_start, left, left.minimum(right.roll(1)))
    gap_starts = new_stops.roll(1, 1).where(starts > row_start, row_start)
    _fill_ranges(canvas, gap_starts, new_starts, background + _FILL_PENALTY)
    border_stops = row_stop.where(stops == row_stop, new_stops)
    _fill_ranges(canvas, new_stops, border_stops, right + _FILL_PENALTY)
    return canvas.view(len(steps), *pixels.shape)


@torch.no_grad()
def carry_labels(labels: Tensor, disparity: Tensor, offsets: Sequence[Offset]) -> Tensor:
    """Propagate the centre view's labels to other views.

    Nearer surfaces occlude farther ones. A disoccluded pixel gets the background's label, and a
    pixel outside the centre view gets the label at its border.

    Args:
        labels: The centre view's labels, `[B, H, W]`, in 0..255.
        disparity: The centre view's disparity, `[B, H, W]`, in pixels per view step.
        offsets: N offsets `(du, dv)` in the grid.

    Returns:
        uint8 `[B, N, H, W]`. At the offset `(0, 0)` it equals `labels`.
    """
    if labels.ndim != 3 or labels.shape != disparity.shape or labels.is_floating_point():
        raise LFZooValueError(
            "labels must be integers [B, H, W] of the same shape as disparity, got labels "
            f"{list(labels.shape)} of {labels.dtype} and disparity {list(disparity.shape)}"
        )
    batch_size, height, width = labels.shape
    labels = labels.byte()
    disparity = _smooth_within_labels(labels, disparity.float())
    columns = _pack_pixels(labels, disparity).mT.reshape(-1, height)
    output = labels.new_empty(batch_size, len(offsets), height, width)
    grid_rows = sorted({du for du, _ in offsets})
    for row_chunk in split_into_chunks(len(grid_rows), labels.numel(), labels, 2**22):
        warped = _warp_rows(columns, grid_rows[row_chunk])
        warped.bitwise_and_(-_FILL_PENALTY - 1)  # filled pixels are visible in the second pass
        for du, pixels in zip(grid_rows[row_chunk], warped, strict=True):
            rows = pixels.view(batch_size, width, height).mT.reshape(-1, width)
            indices = [index for index, offset in enumerate(offsets) if offset[0] == du]
            for chunk in split_into_chunks(len(indices), labels.numel(), labels, 2**22):
                views = _warp_rows(rows, [offsets[index][1] for index in indices[chunk]])
                for index, view in zip(indices[chunk], views, strict=True):
                    output[:, index] = view.view(batch_size, height, width)  # the low byte
    return output
