"""Photometric matching of a rig's views against its centre view, at one pyramid level.

A *shift* is a displacement in pixels of the level, in the rig's outermost view. In that unit a
stereo pair and a 9x9 grid have similar statistics, so one network serves both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.exposure import BLACK_THRESHOLD, compute_relative_brightness
from lfzoo.ops.image import disable_autocast, resize_pixels
from lfzoo.ops.views import CENTRE, RAYS, Offset, Views, get_constant, get_view_distance

COST_COUNT = 6
"""Colour and structure costs, each over all views, the best half of the rig and its best line."""
GUIDANCE_CHANNEL_COUNT = 9

_COLOUR_SCALE = 50.0
# Parallax alone changes a view's mean colour by up to this fraction.
_GAIN_TOLERANCE = 0.03
_BINOMIAL = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)
_HIGH_PASS = tuple(
    tuple(0.6 * ((y == x == 2) - _BINOMIAL[y] * _BINOMIAL[x]) for x in range(5)) for y in range(5)
)


def _apply_high_pass(feature_maps: Tensor) -> Tensor:
    """Return the saturated local contrast of `[B, C, H, W]`, which exposure barely changes."""
    channel_count = feature_maps.shape[1]
    kernel = get_constant(((_HIGH_PASS,),) * channel_count, feature_maps)
    return F.conv2d(
        F.pad(feature_maps, [2] * 4, mode="replicate"), kernel, groups=channel_count
    ).atan_()


def _list_view_groups(offsets: Sequence[Offset]) -> tuple[tuple[float, ...], ...]:
    """Return the membership of each view in the full rig, its eight halves and its four lines."""
    halves = [[du * y + dv * x > 0 for du, dv in offsets] for y, x in RAYS]
    lines = [[du * x == dv * y for du, dv in offsets] for y, x in RAYS[:4]]
    groups = [[True] * len(offsets), *halves, *lines]
    # An empty group falls back to the mean over all views.
    return tuple(tuple(is_member + 1e-4 for is_member in group) for group in groups)


@dataclass(frozen=True)
class Level:
    """The matching features of some views at one resolution: three colours and local contrast."""

    centre: Tensor
    """`[B, 4, H, W]`."""
    others: Tensor
    """`[B * V, 4, H, W]`. `crop_rows` leaves these at full height."""
    guidance: Tensor
    """`[B, 9, H, W]`: the centre view's colours and contrast, and a description of the rig."""
    grid: Tensor
    """`[2, 1, H, W]`: the sampling grid's x and y at zero shift."""
    grid_steps: Tensor
    """`[V, 2, 1, 1, 1]`: the change of each view's grid per unit of shift."""
    group_weights: Tensor
    """`[B, 13, V]`: averaging weights for the groups of `_list_view_groups`."""
    directions: tuple[tuple[float, float], ...]
    """Each view's offset, divided by the rig's radius."""
    shift_per_disparity: float

    @property
    def size(self) -> tuple[int, int]:
        """The height and width."""
        return self.grid.shape[2], self.grid.shape[3]

    def crop_rows(self, rows: slice) -> Level:
        """Return this level for a horizontal strip of the centre view."""
        return replace(
            self,
            centre=self.centre[:, :, rows],
            guidance=self.guidance[:, :, rows],
            grid=self.grid[:, :, rows],
        )

    def compute_errors(self, candidate_shifts: Tensor) -> Tensor:
        """Map shifts `[B, K, H, W]` to warped views minus the centre view, `[B, V, 4, K, H, W]`."""
        # Separate planes of x and y are several times faster to compute than interleaved pairs.
        grid = torch.addcmul(self.grid, candidate_shifts[:, None, None], self.grid_steps)
        grid = grid.flatten(0, 1).flatten(2, 3).permute(0, 2, 3, 1)
        warped = F.grid_sample(self.others, grid, padding_mode="border", align_corners=False)
        warped = warped.view(-1, len(self.directions), 4, *candidate_shifts.shape[1:])
        return warped.sub_(self.centre[:, None, :, None])

    def compute_costs(self, candidate_shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Score candidate shifts for each pixel.

        Args:
            candidate_shifts: `[B, K, H, W]`.

        Returns:
            Each cost relative to the pixel's lowest, `[B, 6, K, H, W]`, which does not depend on
            contrast; and the logarithm of the lowest, `[B, 6, H, W]`.
        """
        # Strips fit a CPU's cache. On a GPU and in a traced graph they only bound the memory.
        is_eager_cpu = candidate_shifts.device.type == "cpu" and not torch.compiler.is_compiling()
        row_element_count = (
            4 * len(self.directions) * candidate_shifts.shape[1] * candidate_shifts.shape[3]
        )
        row_count = max(1, (2**20 if is_eager_cpu else 2**26) // row_element_count)
        strips = [
            slice(top, top + row_count) for top in range(0, candidate_shifts.shape[2], row_count)
        ]
        parts = [
            self.crop_rows(rows)._compute_strip_costs(candidate_shifts[:, :, rows])
            for rows in strips
        ]
        if len(parts) == 1:
            return parts[0]
        relative_costs, lowest_costs = zip(*parts, strict=True)
        return torch.cat(relative_costs, dim=-2), torch.cat(lowest_costs, dim=-2)

    def _compute_strip_costs(self, candidate_shifts: Tensor) -> tuple[Tensor, Tensor]:
        errors = self.compute_errors(candidate_shifts).abs_()
        view_costs = torch.stack([errors[:, :, :3].sum(2), errors[:, :, 3]], dim=2).add_(1).log_()
        # An occluder hides a point from one side of the rig, and a narrow gap from all but a line.
        overall, halves, lines = (self.group_weights @ view_costs.flatten(2)).split([1, 8, 4], 1)
        costs = torch.stack([overall[:, 0], halves.amin(1), lines.amin(1)], dim=1)
        costs = costs.view(-1, COST_COUNT, *candidate_shifts.shape[1:]).add_(0.03)
        lowest = costs.amin(2, keepdim=True)
        return (costs / lowest).log_().mul_(6).add_(1).log_(), lowest[:, :, 0].log()

    def compute_gauss_newton_steps(self, shift: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Linearise the matching error around a shift.

        Args:
            shift: `[B, 1, H, W]`.

        Returns:
            The corrections of `shift` from colour and from structure, `[B, 2, H, W]`; their
            logarithmic weights, `[B, 2, H, W]`; and the views' mean error, `[B, 4, H, W]`.
        """
        errors = self.compute_errors(shift)[:, :, :, 0]
        distances = errors[:, :, :3].abs().sum(2) + 0.5
        # Occluded views are outliers relative to the harmonic mean of the distances.
        ratios = distances * distances.reciprocal().mean(1, keepdim=True)
        weights = self.group_weights[:, 0, :, None, None] / (1 + (ratios / 2).square().square())
        monomials = tuple(
            (1.0, du, dv, du * du, 2 * du * dv, dv * dv) for du, dv in self.directions
        )
        moments = get_constant(monomials, shift).T
        error_moments = moments[:3] @ errors.mul_(weights[:, :, None]).flatten(2)
        mean_error, error_u, error_v = error_moments.unflatten(2, errors.shape[2:]).unbind(1)
        weight_moments = (moments[3:] @ weights.flatten(2)).unflatten(2, (1, *self.size))
        weight_uu, weight_uv, weight_vv = weight_moments.unbind(1)

        # The mean of the warped views has less noise than the centre view.
        padded = F.pad(self.centre + mean_error, [1] * 4, mode="replicate")
        slope_y = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) / 2
        slope_x = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) / 2
        numerators = error_u * slope_y + error_v * slope_x
        denominators = (weight_uu * slope_y + weight_uv * slope_x) * slope_y
        denominators = denominators + weight_vv * slope_x.square()
        terms = [
            channels.sum(1)
            for term in (numerators, denominators.clamp(min=0))
            for channels in term.split([3, 1], dim=1)
        ]
        numerators, denominators = apply_box_filter(torch.stack(terms, dim=1)).chunk(2, dim=1)
        denominators = denominators + 0.005
        return (numerators / denominators).clamp(-1.5, 1.5), denominators.log(), mean_error


class Pyramid:
    """Some views, resized and matched to the centre view's exposure, that levels are made from.

    Args:
        views: uint8, or float in 0..1.
        offsets: The views to read, apart from the centre.
        level_index: The finest level that is required.
    """

    def __init__(self, views: Views, offsets: Sequence[Offset], level_index: int) -> None:
        self.full_size = views.size
        offsets = (CENTRE, *offsets)
        with disable_autocast(views.pixels):
            size = get_level_size(views.size, level_index)
            pixels = resize_pixels(views.take(offsets), size).float()
        brightness = compute_relative_brightness(Views(pixels, offsets))
        is_lit = brightness.mean(2, keepdim=True) > BLACK_THRESHOLD
        needs_gain = is_lit & ((brightness - 1).abs().amax(2, keepdim=True) > _GAIN_TOLERANCE)
        gain = torch.where(needs_gain, _COLOUR_SCALE / brightness, _COLOUR_SCALE)
        self.views = Views(pixels * gain, offsets)
        self.view_weights = is_lit.flatten(1).float() + 1e-8

    def create_level(self, offsets: Sequence[Offset], level_index: int, radius: int) -> Level:
        """Compute the matching features.

        Args:
            offsets: The views to match against the centre view.
            level_index: The number of times that the full size is halved.
            radius: The view distance at which shifts are measured.
        """
        size, stride = get_level_size(self.full_size, level_index), 2**level_index
        with disable_autocast(self.view_weights):
            colours = resize_pixels(self.views.take([CENTRE, *offsets]), size)
            structure = _apply_high_pass(colours.mean(2))[:, :, None].mul_(8)
            centre_contrast = _apply_high_pass(colours[:, 0])
        features = torch.cat([colours, structure], dim=2)

        directions = tuple((du / radius, dv / radius) for du, dv in offsets)
        mean_direction = [sum(axis) / len(offsets) for axis in zip(*directions, strict=True)]
        rig = get_constant((*mean_direction, len(offsets) ** -0.5), colours)
        guidance = [
            colours[:, 0] / (_COLOUR_SCALE / 2) - 1,
            centre_contrast,
            rig[:, None, None].expand_as(centre_contrast),
        ]
        axes = [
            torch.linspace(1 / n - 1, 1 - 1 / n, n, device=colours.device, dtype=torch.float32)
            for n in reversed(size)
        ]
        height, width = self.full_size
        grid_steps = [
            (-2 * stride * dv / width, -2 * stride * du / height) for du, dv in directions
        ]
        indices = [self.views.offsets.index(offset) for offset in offsets]
        weights = torch.stack([self.view_weights[:, index, None] for index in indices], dim=2)
        weights = weights * get_constant(_list_view_groups(offsets), colours)
        return Level(
            centre=features[:, 0],
            others=features[:, 1:].flatten(0, 1),
            guidance=torch.cat(guidance, dim=1),
            grid=torch.stack(torch.meshgrid(*axes, indexing="xy"))[:, None],
            grid_steps=get_constant(grid_steps, colours)[..., None, None, None],
            group_weights=weights / weights.sum(2, keepdim=True),
            directions=directions,
            shift_per_disparity=radius / stride,
        )


def apply_box_filter(feature_maps: Tensor) -> Tensor:
    """Return the 3x3 mean of `[B, C, H, W]`. Unlike a convolution, it never runs in TF32."""
    padded = F.pad(feature_maps, [1] * 4, mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def get_level_size(full_size: tuple[int, int], level_index: int) -> tuple[int, int]:
    """Return the height and width after `level_index` halvings."""
    return math.ceil(full_size[0] / 2**level_index), math.ceil(full_size[1] / 2**level_index)


def rank_offsets(offsets: Sequence[Offset]) -> list[Offset]:
    """Sort the views other than the centre so that every prefix covers the rig evenly.

    Views on and off the axes alternate from one distance to the next, outermost first. Baselines
    of different lengths resolve periodic textures.
    """
    others = [offset for offset in offsets if offset != CENTRE]
    distances = sorted({get_view_distance(offset) for offset in others}, reverse=True)

    def get_priority(offset: Offset) -> tuple[int, int, int, int, int]:
        du, dv = offset
        rank = distances.index(get_view_distance(offset))
        is_off_rays = du * dv != 0 and abs(du) != abs(dv)
        # Opposite views are adjacent in the order.
        return int(is_off_rays), (rank + (du * dv != 0)) % 2, rank, du * dv, abs(du)

    return sorted(others, key=get_priority)
