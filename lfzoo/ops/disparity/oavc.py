"""The occlusion-aware vote cost (OAVC; Han et al., TPAMI 2022), with LF-IENet's settings.

LF-IENet's checkpoints were trained on these maps. A view whose error at a candidate disparity
exceeds a per-pixel threshold casts one vote against it, so an occlusion costs no more than that.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.image import split_into_chunks
from lfzoo.ops.views import Offset, Views, to_float

DEFAULT_RANGE = (-0.5, 1.5)
_CANDIDATE_COUNT = 256
_CANDIDATES_PER_CHUNK = 64


def estimate_oavc_disparity(
    views: Views, disparity_range: tuple[float, float] | None = None
) -> tuple[Tensor, Tensor]:
    """Estimate the centre view's disparity from all `views`.

    Args:
        views: The centre view and at least one other.
        disparity_range: The lowest and highest of the 256 candidates. By default -0.5 and 1.5.

    Returns:
        The disparity and the fraction of the views that agree with it, each `[B, H, W]`.
    """
    minimum, maximum = disparity_range or DEFAULT_RANGE
    step = (maximum - minimum) / (_CANDIDATE_COUNT - 1)
    centre = to_float(views.centre).float()
    threshold = torch.zeros_like(centre[:, :1])
    for offset in views.offsets:
        for _, rows, errors in _compute_errors(centre, centre, offset, [0.1]):
            threshold[:, :, rows] += errors / len(views.offsets)
    threshold = threshold.clamp(0.002, 0.005)

    chunk_minima = []
    for start in range(0, _CANDIDATE_COUNT, _CANDIDATES_PER_CHUNK):
        candidates = [minimum + (start + index) * step for index in range(_CANDIDATES_PER_CHUNK)]
        costs = centre.new_zeros(len(centre), len(candidates), *views.size)
        for view, offset in zip(views.pixels.unbind(1), views.offsets, strict=True):
            view = to_float(view).float()
            for indices, rows, errors in _compute_errors(centre, view, offset, candidates):
                # Errors lie in 0..1, so this sets those above the threshold to 1.
                votes = (errors - threshold[:, :, rows]).sign_()
                costs[:, indices, rows] += errors.clamp_(min=votes)
        chunk_minima.append(_filter_bilaterally(costs, centre).min(1, keepdim=True))
    cost, chunk = torch.cat([result.values for result in chunk_minima], 1).min(1, keepdim=True)
    index = torch.cat([result.indices for result in chunk_minima], 1).gather(1, chunk)

    disparity = minimum + (chunk * _CANDIDATES_PER_CHUNK + index).float() * step
    for radius in (5, 3):
        disparity = _filter_weighted_median(disparity, centre, radius)
    return disparity[:, 0], (1 - cost[:, 0] / len(views.offsets)).clamp(0, 1)


def _compute_errors(
    centre: Tensor, view: Tensor, offset: Offset, candidates: Sequence[float]
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield candidate indices, rows, and the mean absolute errors `[B, indices, rows, W]`."""
    height, width = centre.shape[-2:]
    positions = [(-candidate * offset[0], -candidate * offset[1]) for candidate in candidates]
    start = 0
    # Candidates between the same four pixels differ only in their bilinear weights.
    for (top, left), group in itertools.groupby(positions, lambda yx: tuple(map(math.floor, yx))):
        fractions = [(y - top, x - left) for y, x in group]
        weights = centre.new_tensor(
            [[(1 - y) * (1 - x), (1 - y) * x, y * (1 - x), y * x] for y, x in fractions]
        )
        margin = max(abs(top), abs(left)) + 1
        shifted = F.pad(view, [margin] * 4)[..., margin + top :, margin + left :]
        corners = [shifted[..., y : y + height, x : x + width] for y in (0, 1) for x in (0, 1)]
        differences = torch.stack(corners, dim=2).sub_(centre[:, :, None]).div_(3)
        indices = slice(start, start + len(weights))
        for rows in split_into_chunks(
            height, len(weights) * centre[..., 0, :].numel(), centre, 2**19
        ):
            errors = (weights @ differences[..., rows, :].flatten(-2)).abs_()
            errors = errors[:, 0].add_(errors[:, 1]).add_(errors[:, 2])
            yield indices, rows, errors.unflatten(-1, (-1, width))
        start = indices.stop


def _filter_bilaterally(costs: Tensor, guide: Tensor) -> Tensor:
    """Apply a joint bilateral filter of diameter 7, colour sigma 0.1 and spatial sigma 3."""
    height, width = guide.shape[-2:]
    padded_costs = F.pad(costs, [3] * 4, mode="reflect")
    padded_guide = F.pad(guide, [3] * 4, mode="reflect")
    total = torch.zeros_like(costs)
    total_weight = torch.zeros_like(guide[:, :1])
    for y, x in itertools.product(range(7), repeat=2):
        squared_radius = (y - 3) ** 2 + (x - 3) ** 2
        if squared_radius <= 9:
            window = (..., slice(y, y + height), slice(x, x + width))
            colour_distance = (padded_guide[window] - guide).abs().sum(1, keepdim=True)
            weight = torch.exp(-(colour_distance / 0.1).square() / 2 - squared_radius / 18)
            total.addcmul_(padded_costs[window], weight)
            total_weight += weight
    return total.div_(total_weight)


def _filter_weighted_median(disparity: Tensor, guide: Tensor, radius: int) -> Tensor:
    """Apply a weighted median filter to `[B, 1, H, W]`, with a colour sigma of 0.1."""
    size = 2 * radius + 1
    # The padding is far from every colour, so its weight is zero.
    padded = F.pad(torch.cat([guide, disparity], dim=1), [radius] * 4, value=10.0)
    windows = padded.unfold(2, size, 1).unfold(3, size, 1)
    medians = []
    for rows in split_into_chunks(guide.shape[-2], windows[:, :, 0].numel(), guide):
        neighbours = windows[:, :, rows].flatten(-2)
        distances = (neighbours[:, :3] - guide[:, :, rows, :, None]).square().sum(1, keepdim=True)
        values, order = neighbours[:, 3:].sort(-1)
        cumulative = torch.exp(distances.clamp(max=1) / -0.02).gather(-1, order).cumsum(-1)
        median_index = (cumulative < cumulative[..., -1:] / 2).sum(-1, keepdim=True)
        medians.append(values.gather(-1, median_index)[..., 0])
    return torch.cat(medians, dim=2)
