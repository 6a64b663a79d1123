"""Upsample class probabilities a few rows at a time, to bound the memory of a large image."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lfzoo.ops.image import resize, split_into_chunks


def map_upsampled_strips(
    maps: Tensor, size: Sequence[int], reduce_strip: Callable[[Tensor], Tensor]
) -> Tensor:
    """Resize `maps` bilinearly and reduce them, without allocating the resized maps in full.

    Args:
        maps: `[C, h, w]`.
        size: `(H, W)`.
        reduce_strip: Maps `[C, rows, W]` to `[..., rows, W]`, each pixel independently.

    Returns:
        `[..., H, W]`.
    """
    channel_count, input_height, input_width = maps.shape
    height, width = size
    if not maps.is_cpu and (input_height, input_width) == (height, width):
        return reduce_strip(maps)

    # Source positions are integers in units of 1 / denominator, so the host and device agree.
    denominator = 2 * height
    positions = (2 * torch.arange(height, device=maps.device) + 1) * input_height - height
    positions = positions.clamp_(0, denominator * (input_height - 1))
    upper_rows = positions // denominator
    lower_rows = (upper_rows + 1).clamp_(max=input_height - 1)
    weights = (positions % denominator).to(maps.dtype)[:, None] / denominator

    def get_upper_row(row: int) -> int:
        return max(0, (2 * row + 1) * input_height - height) // denominator

    def upsample_strip(rows: slice) -> Tensor:
        if input_height == height:
            return resize(maps[None, :, rows], (rows.stop - rows.start, width))[0]
        start = get_upper_row(rows.start)
        stop = min(get_upper_row(rows.stop - 1) + 2, input_height)
        strip = resize(maps[None, :, start:stop], (stop - start, width))[0]
        upper = strip.index_select(1, upper_rows[rows] - start)
        lower = strip.index_select(1, lower_rows[rows] - start)
        return upper.lerp_(lower, weights[rows])

    strips = split_into_chunks(height, channel_count * width, maps, 2**19)
    first_strip = reduce_strip(upsample_strip(strips[0]))
    output = first_strip.new_empty(*first_strip.shape[:-2], height, width)
    output[..., strips[0], :] = first_strip
    for rows in strips[1:]:
        output[..., rows, :] = reduce_strip(upsample_strip(rows))
    return output


def compute_labels(probabilities: Tensor, size: Sequence[int]) -> Tensor:
    """Return the most probable class of each pixel, without a host synchronisation.

    Args:
        probabilities: `[C, h, w]`.
        size: `(H, W)`.

    Returns:
        uint8 `[H, W]`, on the same device.
    """
    if not probabilities.is_cpu:
        return map_upsampled_strips(probabilities, size, lambda strip: strip.argmax(0).byte())
    probabilities = probabilities.detach().float()
    if probabilities.shape[1:] == tuple(size) or min(probabilities.shape[1:]) < 2:
        return map_upsampled_strips(probabilities, size, _compute_argmax_on_cpu)
    # With many classes, most are the maximum nowhere and need not be upsampled.
    class_indices = _find_candidate_classes(probabilities)
    labels = map_upsampled_strips(probabilities[class_indices], size, _compute_argmax_on_cpu)
    return torch.from_numpy(class_indices.byte().numpy().take(labels.numpy()))


def _compute_argmax_on_cpu(scores: Tensor) -> Tensor:
    """Return `scores.argmax(0)` as uint8, with vectorised operations only."""
    values = scores.numpy()
    ranks = np.arange(len(values), dtype=np.uint8)[::-1, None, None]
    return torch.from_numpy(len(values) - 1 - ((values == values.max(0)) * ranks).max(0))


def _find_candidate_classes(scores: Tensor) -> Tensor:
    """Return the indices of the classes that can be the maximum of a bilinear interpolation."""
    is_candidate = torch.zeros(len(scores), dtype=torch.bool, device="cpu")
    for rows in split_into_chunks(scores.shape[1] - 1, scores[:, 0].numel(), scores, 2**19):
        upper, lower = scores[:, rows], scores[:, rows.start + 1 : rows.stop + 1]
        minima, maxima = upper.minimum(lower), upper.maximum(lower)
        # Within a 2x2 cell, each class lies between its smallest and its largest corner.
        lower_bound = minima[..., :-1].minimum(minima[..., 1:]).amax(0)
        margins = maxima[..., :-1].maximum(maxima[..., 1:]).sub_(lower_bound)
        is_candidate |= ~(margins.amax((1, 2)) < 0)  # also true for NaN
    return is_candidate.nonzero()[:, 0]
