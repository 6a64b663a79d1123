"""Semi-global matching (Hirschmüller, 2008), which initialises rigs of fewer than five views."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.disparity.matching import Level, apply_box_filter
from lfzoo.ops.views import get_constant

MAX_VIEW_COUNT = 4
"""With so few views, the learned plane sweep and coarse passes are less accurate than this."""

_PLANE_COUNT = 64
_PLANES_PER_CHUNK = 8
_SEGMENT_LENGTH, _RUN_UP_LENGTH = 32, 12
_SLANT_PENALTY, _JUMP_PENALTY = 0.25, 1.5
_RANGE_TAIL = 0.004
# Two cameras rarely agree on brightness, so local contrast counts more than each colour.
_CHANNEL_WEIGHTS = (0.03, 0.03, 0.03, 0.1)


def match_semiglobally(
    range_level: Level, range_planes: Sequence[float], level: Level
) -> tuple[Tensor, Tensor]:
    """Find each scene's range of shifts on a small level, then sweep it on a larger one.

    Args:
        range_level: The small level.
        range_planes: Evenly spaced shifts to try on it.
        level: The level of the result.

    Returns:
        The shift and its confidence in 0..1, each `[B, 1, H, W]`.
    """
    plane_shifts = get_constant(range_planes, level.centre).expand(level.centre.shape[0], -1)
    costs = _compute_aggregated_costs(range_level, plane_shifts)
    shift, lowest_cost, margin = _select_planes(costs, plane_shifts)
    weights = margin * ~_find_occlusions(range_level, shift, lowest_cost) + 1e-6
    # Chance matches are isolated, so the range omits a small fraction of the pixels at each end.
    fractions = (weights * (shift < plane_shifts[..., None, None])).sum((2, 3)) / weights.sum(
        (2, 3)
    )
    spacing = range_planes[1] - range_planes[0]
    low = range_planes[0] + spacing * ((fractions < _RANGE_TAIL).sum(1, keepdim=True) - 2)
    high = range_planes[0] + spacing * ((fractions < 1 - _RANGE_TAIL).sum(1, keepdim=True) + 1)
    steps = torch.linspace(-0.05, 1.05, _PLANE_COUNT, device=low.device, dtype=torch.float32)
    plane_shifts = (low + (high - low) * steps) * (
        level.shift_per_disparity / range_level.shift_per_disparity
    )

    shift, lowest_cost, margin = _select_planes(
        _compute_aggregated_costs(level, plane_shifts), plane_shifts
    )
    is_occluded = _find_occlusions(level, shift, lowest_cost)
    return _fill_occlusions(level, shift, is_occluded), margin.tanh() * ~is_occluded


def _compute_aggregated_costs(level: Level, plane_shifts: Tensor) -> Tensor:
    """Map shifts `[B, K]` to costs `[B, K, H, W]` that include a smoothness penalty."""
    chunks = []
    channel_weights = get_constant(_CHANNEL_WEIGHTS, plane_shifts)[:, None, None, None]
    for shifts in plane_shifts[..., None, None].split(_PLANES_PER_CHUNK, dim=1):
        errors = level.compute_errors(shifts.expand(-1, -1, *level.size)).abs_()
        errors = errors.mul_(channel_weights).sum(2)
        errors = errors / (errors + 1)
        chunks.append(apply_box_filter((errors.mean(1) + errors.amin(1)) / 2))
    # The tie-break puts a blank scene at zero.
    costs = torch.cat(chunks, dim=1) + 1e-5 * plane_shifts.abs()[..., None, None]
    colours = level.centre[:, :3]
    return (_scan_columns(costs, colours) + _scan_columns(costs.mT.contiguous(), colours.mT).mT) / 4


def _scan_columns(costs: Tensor, colours: Tensor) -> Tensor:
    """Sum the cheapest paths that reach each pixel of `[B, K, H, W]` from above and from below.

    Columns are cut into segments that are scanned in parallel, each after a run-up, so that the
    number of operators does not grow with the image.
    """
    height, width = costs.shape[2:]
    steps = torch.arange(-_RUN_UP_LENGTH - 1, _SEGMENT_LENGTH, device=costs.device)[:, None]
    starts = torch.arange(0, height, _SEGMENT_LENGTH, device=costs.device)
    rows = torch.cat([starts + steps, starts + (_SEGMENT_LENGTH - 1 - steps)], dim=1)
    rows = rows.clamp(0, height - 1)
    costs, colours = (
        maps.index_select(2, rows.flatten()).unflatten(2, rows.shape).flatten(3)
        for maps in (costs, colours)
    )
    edges = (colours[:, :, 1:] - colours[:, :, :-1]).abs().mean(1, keepdim=True)
    jump_penalties = _SLANT_PENALTY + _JUMP_PENALTY / (1 + 0.08 * edges)

    paths = [costs[:, :, 0]]
    for match_cost, jump_penalty in zip(costs.unbind(2)[1:], jump_penalties.unbind(2), strict=True):
        path = paths[-1] - paths[-1].amin(1, keepdim=True)
        slanted = F.pad(path + _SLANT_PENALTY, (0, 0, 1, 1), value=1e3)
        paths.append(
            match_cost + path.minimum(jump_penalty).minimum(slanted[:, 2:]).minimum(slanted[:, :-2])
        )
    segments = torch.stack(paths[-_SEGMENT_LENGTH:], dim=2).unflatten(3, (2, -1, width))
    total = segments[:, :, :, 0] + segments[:, :, :, 1].flip(2)
    return total.transpose(2, 3).flatten(2, 3)[:, :, :height]


def _select_planes(costs: Tensor, plane_shifts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sub-pixel shift of the lowest cost, that cost, and its margin below the mean."""
    lowest, index = costs.min(1, keepdim=True)
    before, after = (
        costs.gather(1, (index + step).clamp(0, costs.shape[1] - 1)) for step in (-1, 1)
    )
    position = index + (before - after) / (2 * (before + after - 2 * lowest) + 1e-9)
    first, second = plane_shifts[:, :2, None, None].split(1, dim=1)
    return first + (second - first) * position, lowest, costs.mean(1, keepdim=True) - lowest


def _find_occlusions(level: Level, shift: Tensor, match_cost: Tensor) -> Tensor:
    """Return the pixels that fall outside every view, or where another pixel matches better."""
    height, width = level.size
    rows, columns = (torch.arange(length, device=shift.device) for length in level.size)
    shifts, costs = shift.flatten(1), match_cost.flatten(1)
    is_occluded = torch.ones_like(shift, dtype=torch.bool)
    for du, dv in level.directions:
        y, x = (rows[:, None] - shift * du).round().long(), (columns - shift * dv).round().long()
        indices = (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)).flatten(1)
        best_costs = torch.full_like(costs, 1e9).scatter_reduce(1, indices, costs, "amin")
        winners = shifts.where(costs <= best_costs.gather(1, indices), -1e9)
        best_shifts = torch.full_like(costs, -1e9).scatter_reduce(1, indices, winners, "amax")
        is_hidden = (best_shifts.gather(1, indices) - shifts).abs().view_as(shift) > 1.5
        is_occluded = is_occluded & (is_hidden | (y < 0) | (y >= height) | (x < 0) | (x >= width))
    return is_occluded


def _fill_occlusions(level: Level, shift: Tensor, is_occluded: Tensor) -> Tensor:
    """Give occluded pixels the farthest shift near them along the baselines."""
    # A visible pixel among many occluded ones is a chance match.
    is_occluded = is_occluded | (F.avg_pool2d(is_occluded.float(), 5, 1, 2) > 0.4)
    negated = (-shift).masked_fill(is_occluded, -math.inf)
    is_vertical, is_horizontal = (any(axis) for axis in zip(*level.directions, strict=True))
    for radius in (2, 8, 64):
        padding = (radius * is_vertical, radius * is_horizontal)
        farthest = F.max_pool2d(negated, (2 * padding[0] + 1, 1), 1, (padding[0], 0))
        farthest = F.max_pool2d(farthest, (1, 2 * padding[1] + 1), 1, (0, padding[1]))
        negated = negated.where(negated > -1e9, farthest)
    return (-negated).where(negated > -1e9, shift)
