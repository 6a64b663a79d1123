"""A plane sweep at full size, around a smooth surface through the scene."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.exposure import BLACK_THRESHOLD, compute_relative_brightness
from lfzoo.ops.image import (
    blur_3x3,
    compute_scale_factor,
    compute_weighted_quantiles,
    concatenate_chunks,
    disable_autocast,
    resize,
    resize_nearest,
    resize_pixels,
    split_into_chunks,
)
from lfzoo.ops.views import CENTRE, RAYS, Offset, Views, get_constant, get_view_distance, to_float
from lfzoo.ops.warp import resample_along_directions

SEARCH_RADIUS = 5
PLANES = (-5, -4, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5)
"""Each plane's distance from the surface, in pixels of displacement in the circle's views."""
COST_CHANNELS = 2 * len(PLANES) + 3

COARSE_STRIDE = 4
"""The stride of the coarse disparity."""

UNIT_CIRCLE = (CENTRE, *RAYS)
_NOISE_FLOOR = 0.02
_SURFACE_BOX_SIZE = 10
_MISSING_VIEW_PENALTY = 4
_CPU_STRIP_HEIGHT = 16  # the errors of all planes then fit the L2 cache
# Each ray compares green and either red or blue: two thirds of the work, and every colour is used.
_RAY_CHANNELS = (slice(0, 2), slice(1, 3), slice(1, 3), slice(0, 2)) * 2


@dataclass(frozen=True)
class Circle:
    """The centre view and eight views at one distance, with their coarse disparity."""

    pixels: Tensor
    """`[B, 9, 3, H, W]`, in the order of `UNIT_CIRCLE`."""
    gain: Tensor
    """`[B, 9, 3, 1, 1]`: the factors that match each view's exposure to the centre's."""
    usable: Tensor
    """`[B, 8]`: 0 for a ray whose view is missing or black, else 1."""
    coarse_disparity: Tensor
    """`[B, 1, H, W]`, in pixels of displacement in these views."""
    surface: Tensor
    """`coarse_disparity`, smoothed until it has no edges."""
    radius: Tensor
    """`[B, 1, 1, 1]`: the views' distance from the centre."""


def build_circle(views: Views, disparity: Tensor | None, size: Sequence[int]) -> Circle | None:
    """Select the circle of views to sweep.

    Args:
        views: At any offsets.
        disparity: `[B, H, W]`, which replaces the coarse estimate.
        size: The size of the sweep.

    Returns:
        None if no view lies on a ray from the centre.
    """
    radii = find_complete_radii(views.offsets)
    if not radii:
        return None
    if disparity is None:
        radius = radii[-1]
        outer_views = views.among(list_circle_offsets(radius))
        unit_offsets = [(du // radius, dv // radius) for du, dv in outer_views.offsets]
        coarse = estimate_coarse_disparity(Views(outer_views.pixels, unit_offsets), size) / radius
    else:
        coarse = resize_nearest(disparity, [length // COARSE_STRIDE for length in size])[:, None]
        coarse = coarse * compute_scale_factor(size, views.size)
    circle_views, ray_mask, circle_radius = select_circle(views, coarse)
    if tuple(size) != views.size:
        circle_views = circle_views.map(lambda pixels: resize_pixels(pixels, size))
    return create_circle(circle_views, ray_mask, circle_radius, coarse)


def find_complete_radii(offsets: tuple[Offset, ...]) -> list[int]:
    """Return the radii at which the most rays have a view; none if no view lies on a ray."""
    radii = sorted({get_view_distance(offset) for offset in offsets} - {0})
    counts = [sum((du * r, dv * r) in offsets for du, dv in RAYS) for r in radii]
    return [r for r, count in zip(radii, counts, strict=True) if 0 < count == max(counts)]


def list_circle_offsets(radius: int) -> list[Offset]:
    """Return the centre, then the offset at `radius` on each of the eight rays."""
    return [(du * radius, dv * radius) for du, dv in UNIT_CIRCLE]


def estimate_coarse_disparity(views: Views, size: Sequence[int]) -> Tensor:
    """Return `[B, 1, *size / COARSE_STRIDE]`, in pixels of `size`, from views of a unit circle."""
    coarse_size = [length // COARSE_STRIDE for length in size]
    downsampled = views.map(lambda pixels: resize_pixels(pixels, coarse_size))
    return estimate_disparity(downsampled, coarse=True, align=False)[:, None] * COARSE_STRIDE


def smooth_surface(disparity: Tensor) -> Tensor:
    """Pool and blur `[B, 1, h, w]`, so that after upsampling it has slopes but no edges."""
    box_size = min(_SURFACE_BOX_SIZE, *disparity.shape[2:])
    return blur_3x3(F.avg_pool2d(disparity, box_size, ceil_mode=True), 0.3)


def select_circle(views: Views, coarse_disparity: Tensor) -> tuple[Views, Tensor, Tensor]:
    """Select the widest circle in whose views 98% of the points are within the search radius.

    Args:
        views: At least one of them on a ray.
        coarse_disparity: `[B, 1, h, w]`, in pixels of the sweep per view step.

    Returns:
        Its views in the order of `UNIT_CIRCLE`, with the centre replacing missing ones; which
        rays have a view, `[B, 8]`; and its radius, `[B, 1, 1, 1]`.
    """
    radii = find_complete_radii(views.offsets)
    surface = resize(smooth_surface(coarse_disparity), coarse_disparity.shape[2:])
    residuals = (coarse_disparity - surface)[..., ::3, ::3].abs().flatten(1)
    (max_residual,) = compute_weighted_quantiles(residuals, torch.ones_like(residuals), (0.98,), 1)
    radius_values = get_constant(radii, residuals)
    circle_index = ((max_residual * radius_values <= SEARCH_RADIUS).sum(1) - 1).clamp(min=0)

    view_indices = {offset: index for index, offset in enumerate(views.offsets)}
    centre_index = view_indices[CENTRE]
    index_table = [
        [view_indices.get(offset, centre_index) for offset in list_circle_offsets(radius)]
        for radius in radii
    ]
    indices = get_constant(index_table, residuals, torch.long).index_select(0, circle_index)
    batch_size, view_count = views.pixels.shape[:2]
    batch_starts = torch.arange(batch_size, device=indices.device)[:, None] * view_count
    pixels = views.pixels.flatten(0, 1).index_select(0, (batch_starts + indices).flatten())
    circle_views = Views(pixels.unflatten(0, (batch_size, len(UNIT_CIRCLE))), UNIT_CIRCLE)
    radius = radius_values.index_select(0, circle_index).view(-1, 1, 1, 1)
    return circle_views, (indices[:, 1:] != centre_index).float(), radius


def create_circle(
    views: Views, ray_mask: Tensor, radius: Tensor, coarse_disparity: Tensor
) -> Circle:
    """Measure the exposure of the results of `select_circle`, and upsample the disparity."""
    channel_brightness = compute_relative_brightness(views)
    brightness = channel_brightness.mean(2, keepdim=True)
    is_lit = brightness > BLACK_THRESHOLD
    # Parallax alone changes a view's mean slightly.
    gain = torch.where(is_lit & ((brightness - 1).abs() > 0.03), 1 / channel_brightness, 1.0)
    usable = ray_mask * is_lit.flatten(1)[:, 1:]
    displacement = coarse_disparity * radius
    surface = resize(smooth_surface(displacement), views.size)
    return Circle(views.pixels, gain, usable, resize(displacement, views.size), surface, radius)


def compute_matching_costs(circle: Circle, dtype: torch.dtype = torch.float32) -> Tensor:
    """Compute how well each plane explains the views.

    A plane has two costs: the mean over all views, and the mean over the better view of each
    opposite pair, since an edge occludes a point from one side only.

    Returns:
        `[B, COST_CHANNELS, H, W]`. All zeros denotes an image without other views.
    """
    with disable_autocast(circle.pixels):
        # Sampling between pixels blurs the other views, so the centre is blurred to match.
        centre = (blur_3x3(to_float(circle.pixels[:, 0]), 0.08) - 0.5).to(dtype)
        warped_views = _warp_to_surface(circle, dtype)
        view_weights = circle.usable.to(dtype)[..., None, None, None]
        residual = ((circle.coarse_disparity - circle.surface) / 3).tanh().to(dtype)
        height = centre.shape[2]
        is_eager_cpu = centre.is_cpu and not torch.compiler.is_compiling()
        strip_height = _CPU_STRIP_HEIGHT if is_eager_cpu else height
        strips = []
        for top in range(0, height, strip_height):
            rows = slice(top, top + strip_height)
            padded_rows = slice(top, top + strip_height + 2 * SEARCH_RADIUS)
            strip_views = [view[..., padded_rows, :] for view in warped_views]
            strips.append(
                _compute_strip_costs(
                    strip_views, centre[:, :, rows], view_weights, residual[:, :, rows]
                )
            )
        return concatenate_chunks(strips, dim=2)


def compute_swept_disparity(circle: Circle, scores: Tensor) -> Tensor:
    """Return `[B, 1, H, W]` in pixels per view step, from logits for each plane and "no plane"."""
    probabilities = scores.softmax(1).float()
    planes = get_constant(PLANES, probabilities)[:, None, None]
    plane_offset = (probabilities[:, :-1] * planes).sum(1, keepdim=True)
    base = circle.surface.lerp(circle.coarse_disparity, probabilities[:, -1:])
    return (base + plane_offset) / circle.radius


def _warp_to_surface(circle: Circle, dtype: torch.dtype) -> list[Tensor]:
    """Return two channels of each ray's view, warped and padded: `[B, 1, 2, H + 10, W + 10]`."""
    pixels, gain = (
        torch.stack([x[:, 1 + ray, channels] for ray, channels in enumerate(_RAY_CHANNELS)], dim=1)
        for x in (circle.pixels, circle.gain)
    )
    directions = get_constant(RAYS, pixels)
    warped_views: list[Tensor] = []
    for chunk in split_into_chunks(len(RAYS), pixels[:, 0].numel(), pixels, cpu_budget=2**20):
        chunk_views = to_float(pixels[:, chunk])
        warped = resample_along_directions(chunk_views, circle.surface[:, 0], directions[chunk])
        warped = warped.mul_(gain[:, chunk]).sub_(0.5).to(dtype)
        padded = F.pad(warped.flatten(1, 2), [SEARCH_RADIUS] * 4, mode="replicate")
        warped_views += padded[:, None].split(2, dim=2)
    return warped_views


def _compute_strip_costs(
    warped_views: list[Tensor], centre: Tensor, view_weights: Tensor, residual_disparity: Tensor
) -> Tensor:
    """Return `compute_matching_costs` for some rows, channels last."""
    pair_weights = torch.maximum(view_weights[:, :4], view_weights[:, 4:])
    penalties = _MISSING_VIEW_PENALTY * (1 - view_weights)
    view_sum = pair_sum = centre.new_zeros(())
    for line in range(4):
        penalised_errors = []
        for ray in (line, line + 4):
            errors = _compute_plane_errors(warped_views[ray], centre, ray)
            view_sum = view_sum.addcmul(errors, view_weights[:, ray])
            penalised_errors.append(errors.add_(penalties[:, ray]))
        pair_sum = pair_sum.addcmul(torch.minimum(*penalised_errors), pair_weights[:, line])
    view_count = view_weights.sum(1)
    channels = [
        *_normalise_costs(view_sum, view_count),
        *_normalise_costs(pair_sum, pair_weights.sum(1)),
        residual_disparity * view_count.clamp(max=1),
    ]
    return torch.cat(channels, dim=1).contiguous(memory_format=torch.channels_last)


def _compute_plane_errors(warped_view: Tensor, centre: Tensor, ray_index: int) -> Tensor:
    """Return `[B, planes, H, W]`: the L1 distance from the centre to a view shifted on its ray."""
    height, width = centre.shape[2:]

    def shift_view(plane_offset: float) -> Tensor:
        if plane_offset != int(plane_offset):
            return shift_view(0).lerp(shift_view(2 * plane_offset), 0.5)
        top, left = (SEARCH_RADIUS - int(plane_offset) * step for step in RAYS[ray_index])
        return warped_view[..., top : top + height, left : left + width]

    shifted = torch.cat([shift_view(offset) for offset in PLANES], dim=1)
    errors = shifted.sub_(centre[:, None, _RAY_CHANNELS[ray_index]]).abs_()
    return errors[:, :, 0] + errors[:, :, 1]


def _normalise_costs(error_sums: Tensor, view_count: Tensor) -> tuple[Tensor, Tensor]:
    """Return each plane's log cost relative to their mean, and that mean."""
    costs = error_sums.div_(view_count.clamp(min=1)).add_(_NOISE_FLOOR).log_()
    mean_cost = costs.mean(1, keepdim=True)
    return costs.sub_(mean_cost).mul_(2), (mean_cost + 4) * view_count.clamp(max=1)
