"""Determine the sign of disparity from occlusion, which parallax alone does not show.

Disparity is estimated in two views, and each pixel of one is projected into the other. A pixel that
lands on a different surface is occluded by it, so that surface is the nearer one. If the occluding
surfaces mostly have the smaller disparity, both axes of the grid are reversed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.image import dilate_maps
from lfzoo.ops.rigs import select_spacings
from lfzoo.ops.views import Offset, get_view_distance

STRONG_SCORE = 4.0
"""A magnitude of `DepthOrder.verified_score` that scenes without occlusion do not reach."""
WEAK_SCORE = 2.5
"""A magnitude that they rarely reach."""

_MAX_SHIFT_COUNT = 14
_BLOCK_SIZE = 10
_CELL_SIZE = 4
_MIN_OCCLUSION_WIDTH = 0.8
_MAX_LINE_SEGMENT_COUNT = 5
_MAX_MISALIGNMENT = 0.2
_COARSE_PIXEL_COUNT = 40_000
_FINE_PIXEL_COUNT = 300_000


class DepthOrder(NamedTuple):
    """The evidence that larger disparity is nearer, in standard deviations. Negative if farther."""

    score: float
    verified_score: float
    """The score without the negative measurements that misaligned views can explain."""


class _ViewPair(NamedTuple):
    """Two views whose disparity maps are compared, in units of one spacing."""

    first: Offset
    second: Offset
    support_steps: tuple[Offset, ...]
    """Steps to the views that each is matched with. They are equal, so that errors are too."""

    def transpose_axes(self) -> _ViewPair:
        first, second, *steps = ((v, u) for u, v in (self.first, self.second, *self.support_steps))
        return _ViewPair(first, second, tuple(steps))

    def list_offsets(self) -> list[Offset]:
        steps = ((0, 0), *self.support_steps)
        return [(u + du, v + dv) for u, v in (self.first, self.second) for du, dv in steps]


# In order of preference: for a full grid or a star, four corners, two rows, and a line or a cross.
_PAIR_TEMPLATES = (
    _ViewPair((0, -1), (0, 1), ((1, 0), (-1, 0))),
    _ViewPair((-1, -1), (-1, 1), ((2, 0),)),
    _ViewPair((0, -1), (0, 0), ((-1, 0),)),
    _ViewPair((0, -1), (0, 0), ((0, 1),)),
)


def _is_line(offsets: Collection[Offset]) -> bool:
    return any(len(set(axis)) == 1 for axis in zip(*offsets, strict=True))


def _iterate_view_pairs(
    offsets: Collection[Offset],
) -> Iterator[tuple[list[_ViewPair], dict[Offset, Offset]]]:
    """Yield pairs, and the rig's offset for each of their views, at each spacing and anchor."""
    anchors = [(0, 0)]
    if _is_line(offsets):
        # The segments of a long line show different parts of the scene.
        interval = max(8, len(offsets) // _MAX_LINE_SEGMENT_COUNT)
        anchors = [offset for offset in offsets if get_view_distance(offset) % interval == 0]
    anchors.sort(key=get_view_distance)
    for (row, column), spacing in itertools.product(anchors, select_spacings(offsets)):
        for template in _PAIR_TEMPLATES:
            pairs = []
            rig_offsets: dict[Offset, Offset] = {}
            for pair in (template, template.transpose_axes()):
                required = {
                    (u, v): (row + u * spacing, column + v * spacing)
                    for u, v in pair.list_offsets()
                }
                if all(offset in offsets for offset in required.values()):
                    pairs.append(pair)
                    rig_offsets |= required
            if pairs:
                yield pairs, rig_offsets
                break


def downsample_and_normalise(views: Tensor, box_size: int) -> Tensor:
    """Average views over boxes, and normalise the mean and variance of each.

    Args:
        views: `[N, 1, H, W]`, in 0..255.
        box_size: The downsampling factor.

    Returns:
        float32 `[N, 1, H // box_size, W // box_size]`.
    """
    height, width = (length // box_size for length in views.shape[-2:])
    boxes = views[..., : height * box_size, : width * box_size].unflatten(-2, (height, box_size))
    # Summing integer rows first is several times faster than pooling floats.
    rows = boxes.sum(-2, dtype=torch.int32) if views.dtype == torch.uint8 else boxes.sum(-2)
    grey = functools.reduce(torch.add, (rows[..., i::box_size] for i in range(box_size)))
    grey = grey.float().div(box_size**2)
    grey -= grey.mean((-2, -1), keepdim=True)
    return grey.div_(grey.square().mean((-2, -1), keepdim=True).sqrt_() + 1e-3)


def _sum_windows(maps: Tensor) -> Tensor:
    """Return the sum over each 5x5 window."""
    maps = F.pad(maps, [2] * 4, mode="replicate")
    for axis in (-2, -1):
        length = maps.shape[axis] - 4
        twos = maps.narrow(axis, 0, length + 2) + maps.narrow(axis, 1, length + 2)
        fours = twos.narrow(axis, 0, length) + twos.narrow(axis, 2, length)
        maps = fours.add_(maps.narrow(axis, 4, length))
    return maps


def compute_matching_costs(
    view: Tensor, other_views: dict[Offset, Tensor], shifts: Sequence[int]
) -> Tensor:
    """Compute a cost volume of absolute differences over 5x5 windows.

    Args:
        view: The grey reference view, `[1, H, W]`.
        other_views: `[1, H, W]` each, by their offset from `view`.
        shifts: The integer disparities to test.

    Returns:
        `[len(shifts), H, W]`.
    """
    _, height, width = view.shape
    costs = view.new_zeros(len(shifts), height, width)
    for (du, dv), other_view in other_views.items():
        padding = max(map(abs, shifts)) * get_view_distance((du, dv))
        padded = F.pad(other_view, [padding] * 4, mode="replicate")
        corners = [(padding - shift * du, padding - shift * dv) for shift in shifts]
        shifted = [padded[:, top : top + height, left : left + width] for top, left in corners]
        costs += torch.cat(shifted).sub_(view).abs_()
    return _sum_windows(costs)


def _interpolate_minimum(below: Tensor, middle: Tensor, above: Tensor) -> Tensor:
    """Return the position of the minimum of a V through the costs at -1, 0 and 1."""
    return (below - above) / (2 * (torch.maximum(below, above) - middle).clamp_(min=1e-6))


def _estimate_disparity(
    grey_views: dict[Offset, Tensor], offset: Offset, view_pair: _ViewPair, shift_range: range
) -> Tensor:
    """Return the disparity `[H, W]` of the view at `offset`, NaN where no match is distinct."""
    u, v = offset
    supports = {(du, dv): grey_views[u + du, v + dv] for du, dv in view_pair.support_steps}
    costs = compute_matching_costs(grey_views[offset], supports, shift_range)
    min_cost, index = costs.min(0, keepdim=True)
    below, above = (costs.gather(0, (index + step).clamp(0, len(costs) - 1)) for step in (-1, 1))
    fraction = _interpolate_minimum(below, min_cost, above)
    is_distinct = (index > 0) & (index < len(costs) - 1) & (min_cost < 0.6 * costs.mean(0))
    return (index + fraction + shift_range[0]).where(is_distinct, torch.nan)[0]


def _compute_local_max(values: Tensor, radius: int) -> Tensor:
    cells = F.max_pool2d(values[None], _CELL_SIZE, ceil_mode=True)
    cells = dilate_maps(cells, radius // _CELL_SIZE + 1)
    upsampled = F.interpolate(cells[None], scale_factor=_CELL_SIZE)[0, 0]
    return upsampled[: len(values), : values.shape[1]]


def _compute_votes(source: Tensor, target: Tensor, step: Offset, disparity_span: int) -> Tensor:
    """Return 1 where a pixel lands on a larger disparity in the view at `step`, -1 on a smaller."""
    height, width = source.shape
    finite_source = source.nan_to_num()
    y = (torch.arange(height)[:, None] - finite_source * step[0]).round_().long()
    x = (torch.arange(width) - finite_source * step[1]).round_().long()
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    projected = target.take((y * width + x) * is_inside).where(is_inside, torch.nan)
    # A calibration error adds a constant to one map, which is no occlusion.
    projected -= (projected - source).flatten()[::7].nanmedian()
    difference = projected - source
    threshold = _MIN_OCCLUSION_WIDTH / get_view_distance(step)
    # A mismatch lands on a different disparity too. It is an occlusion only if both disparities
    # lie in the range of nearby surfaces on which the two maps agree.
    is_consistent = difference.abs() < threshold
    is_consistent &= _sum_windows(is_consistent[None].float())[0] >= 20
    radius = disparity_span * get_view_distance(step)
    local_max = _compute_local_max(source.where(is_consistent, -torch.inf), radius)
    local_min = -_compute_local_max(source.neg().where(is_consistent, -torch.inf), radius)
    is_occluded = difference.abs() > threshold
    is_occluded &= source.minimum(projected) > local_min - threshold / 2
    is_occluded &= source.maximum(projected) < local_max + threshold / 2
    # Matching windows at the image border contain padding.
    return difference.sign().where(is_occluded, 0)[3:-3, 3:-3]


def _score_votes(
    grey_views: dict[Offset, Tensor], view_pairs: Sequence[_ViewPair], shift_range: range
) -> float:
    """Return the sum of the occlusion votes, in standard deviations."""
    vote_maps = []
    disparity_span = len(shift_range) - 3
    for pair in view_pairs:
        first = _estimate_disparity(grey_views, pair.first, pair, shift_range)
        second = _estimate_disparity(grey_views, pair.second, pair, shift_range)
        du, dv = (pair.second[axis] - pair.first[axis] for axis in (0, 1))
        vote_maps.append(_compute_votes(first, second, (du, dv), disparity_span))
        vote_maps.append(_compute_votes(second, first, (-du, -dv), disparity_span))
    votes = torch.stack(vote_maps)
    # The errors of neighbouring pixels correlate, so a block has at most one vote.
    total = votes.sum(0, keepdim=True)
    blocks = F.avg_pool2d(total, _BLOCK_SIZE, ceil_mode=True, divisor_override=_BLOCK_SIZE)
    blocks = blocks.clamp(-1, 1)
    # Noise casts many votes with a slight bias, which must not add up to a high score.
    margin = float(total.sum().abs() / (votes.abs().sum() + 1))
    return float(blocks.sum() / (blocks.square().sum() + 1).sqrt()) * min(1, margin / 0.2)


def _measure_misalignment(
    grey_views: dict[Offset, Tensor], view_pairs: Sequence[_ViewPair], shift_range: range
) -> float:
    """Return the mean displacement across the epipolar lines, in pixels, over image quadrants."""
    displacements = []
    for pair in view_pairs:
        for u, v in (pair.first, pair.second):
            for du, dv in pair.support_steps:
                support = grey_views[u + du, v + dv]
                quadrant_costs = []
                for displacement in (-1, 0, 1):
                    displaced = {(du, dv): support.roll(displacement, -1 if du else -2)}
                    costs = compute_matching_costs(grey_views[u, v], displaced, shift_range)
                    quadrant_costs.append(F.adaptive_avg_pool2d(costs.amin(0)[None, 3:-3, 3:-3], 2))
                displacements.append(_interpolate_minimum(*quadrant_costs))
    return float(torch.stack(displacements).abs().clamp(max=1).mean())


class _Measurement:
    """The occlusion between the view pairs of one spacing, at a choice of resolutions."""

    def __init__(self, views: Tensor, offsets: Sequence[Offset], view_pairs: Sequence[_ViewPair]):
        self._views = views
        self._offsets = offsets
        self._view_pairs = view_pairs
        self._max_box_size = max(1, min(views.shape[-2:]) // _BLOCK_SIZE)
        self._disparity_range = self._estimate_disparity_range()

    def _get_box_size(self, pixel_count: int) -> int:
        box_size = round(math.sqrt(self._views[0].numel() / pixel_count))
        return min(max(1, box_size), self._max_box_size)

    def _downsample_views(self, box_size: int) -> dict[Offset, Tensor]:
        grey_views = downsample_and_normalise(self._views, box_size)
        return dict(zip(self._offsets, grey_views, strict=True))

    def _estimate_disparity_range(self) -> list[float]:
        """Return the 2nd and 98th percentiles, or nothing if the views do not match."""
        if self._max_box_size < 2:
            return []
        box_size = self._get_box_size(5_000)
        pair = self._view_pairs[0]
        grey_views = self._downsample_views(box_size)
        disparity = _estimate_disparity(grey_views, pair.first, pair, range(-10, 11)) * box_size
        if disparity.isfinite().float().mean() < 0.02:
            return []
        return disparity.nanquantile(disparity.new_tensor([0.02, 0.98])).tolist()

    def get_disparity_span(self) -> float:
        low, high = self._disparity_range
        return high - low

    def select_box_size(self, pixel_count: int) -> int | None:
        """Return the downsampling factor that leaves about `pixel_count` pixels and few shifts."""
        if not self._disparity_range:
            return None
        min_box_size = int(self.get_disparity_span() / _MAX_SHIFT_COUNT) + 1
        return max(min(min_box_size, self._max_box_size), self._get_box_size(pixel_count))

    def compute_score(self, box_size: int) -> DepthOrder:
        low, high = self._disparity_range
        shift_range = range(math.floor(low / box_size) - 2, math.ceil(high / box_size) + 3)
        arguments = self._downsample_views(box_size), self._view_pairs, shift_range
        score = _score_votes(*arguments)
        # Misalignment makes the estimated disparity depend on the texture, which casts false votes.
        if score < -1 and _measure_misalignment(*arguments) > _MAX_MISALIGNMENT:
            return DepthOrder(score, 0.0)
        return DepthOrder(score, score)


def _pool_scores(scores: Sequence[float]) -> float:
    """Return the norm of the positive scores minus that of the negative ones.

    Unlike a mean, this is not diluted by the spacings at which no occlusion is visible.
    """
    supporting = math.hypot(*(score for score in scores if score > 0))
    return supporting - math.hypot(*(score for score in scores if score < 0))


def measure_depth_order(
    load_views: Callable[[list[Offset]], Tensor], offsets: Collection[Offset]
) -> DepthOrder:
    """Measure whether occluding surfaces have the larger disparity.

    The evidence is pooled over both axes, several spacings and, for a long line, several segments.
    Measuring ends as soon as it supports the order, so that few views are decoded.

    Args:
        load_views: Returns the green channel of the views at some offsets, uint8 `[N, 1, H, W]`.
        offsets: The offsets of all views.

    Returns:
        Positive scores for lfzoo's orientation, negative scores if both axes are reversed, and
        about 0 without occlusion or with fewer than three views.
    """
    results: list[DepthOrder] = []
    pooled = DepthOrder(0.0, 0.0)

    def add_result(result: DepthOrder) -> DepthOrder:
        results.append(result)
        return DepthOrder(*map(_pool_scores, zip(*results, strict=True)))

    first_measurement = None
    for view_pairs, rig_offsets in _iterate_view_pairs(set(offsets)):
        measurement = _Measurement(load_views([*rig_offsets.values()]), [*rig_offsets], view_pairs)
        if box_size := measurement.select_box_size(_COARSE_PIXEL_COUNT):
            first_measurement = first_measurement or measurement
            pooled = add_result(measurement.compute_score(box_size))
            if pooled.score > WEAK_SCORE:
                return pooled
            # A narrower spacing cannot show occlusion where a wider one finds little depth.
            is_shallow = measurement.get_disparity_span() < 8 * box_size
            if is_shallow and abs(pooled.score) < 1 and not _is_line(offsets):
                break
    # A short baseline shows occlusion only at a higher resolution.
    if first_measurement and -STRONG_SCORE < pooled.verified_score < 0.5:
        box_size = first_measurement.select_box_size(_FINE_PIXEL_COUNT)
        if box_size and box_size != first_measurement.select_box_size(_COARSE_PIXEL_COUNT):
            pooled = add_result(first_measurement.compute_score(box_size))
    return pooled
