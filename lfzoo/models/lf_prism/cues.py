"""Per-pixel geometry cues for the `.street` weights, in units that do not depend on the camera."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.exposure import normalise_exposure
from lfzoo.ops.image import (
    compute_weighted_quantiles,
    concatenate_chunks,
    disable_autocast,
    list_shifted_maps,
    resize,
    split_into_chunks,
)
from lfzoo.ops.views import RAYS, Offset, Views, get_constant, get_view_distance
from lfzoo.ops.warp import resample_along_directions

CUE_CHANNELS = 13


def compress_disparity_step(disparity_step: Tensor) -> Tensor:
    """Return the log magnitude of a step in normalised disparity, so that small ones count too."""
    return (disparity_step.abs() * 25 + 1).log()


def compute_geometry_cues(views: Views, disparity: Tensor) -> Tensor:
    """Compute the cues of each pixel.

    Args:
        views: Float views at any offsets, the centre first.
        disparity: `[B, H, W]`.

    Returns:
        `[B, CUE_CHANNELS, H, W]`. Channel 0 is the signed, normalised disparity, to be used in
        differences only. The others are invariant to the sign and zero plane of the disparity,
        and nearly so to its scale. All zeros denotes an image without other views.
    """
    with disable_autocast(disparity):
        radius = max(map(get_view_distance, views.offsets))
        normalised = _normalise_disparity(disparity.float(), radius)
        window = torch.cat(list_shifted_maps(normalised), dim=1)
        steps = [normalised, window.amax(1, keepdim=True) - window.amin(1, keepdim=True)]
        for box_size in (2, 6, 18):
            pooled = F.avg_pool2d(normalised, min(box_size, *views.size), ceil_mode=True)
            local_mean = torch.stack(list_shifted_maps(pooled)).mean(0)
            steps.append(normalised - resize(local_mean, views.size))
        step_cues = compress_disparity_step(torch.cat(steps, dim=1)) / 2
        error_cues = _compute_warp_errors(views, disparity.float())
        return torch.cat([normalised, torch.ones_like(normalised), step_cues, error_cues], dim=1)


def _normalise_disparity(disparity: Tensor, radius: int) -> Tensor:
    """Subtract the median and divide by the range, giving `[B, 1, H, W]`."""
    sample = disparity[:, ::4, ::4].flatten(1)
    low, median, high = compute_weighted_quantiles(
        sample, torch.ones_like(sample), (0.05, 0.5, 0.95), dim=1
    )
    # Differences under 0.2 pixels in the outermost view are mostly noise.
    normalised = (disparity.flatten(1) - median) / (high - low + 0.2 / radius)
    return normalised.clamp(-2, 2).view_as(disparity)[:, None]


def _find_nearest_ray(offset: Offset) -> int:
    return round(math.atan2(-offset[0], offset[1]) * 4 / math.pi) % len(RAYS)


def _compute_warp_errors(views: Views, disparity: Tensor) -> Tensor:
    """Return `[B, 6, H, W]`: the inner and outer circles' error, and its asymmetry on 4 lines."""
    views, is_usable = normalise_exposure(views)
    centre, other_views = views.pixels[:, :1], views.pixels[:, 1:]
    offsets = views.offsets[1:]
    directions = get_constant(offsets, disparity)
    chunks = []
    for chunk in split_into_chunks(len(offsets), centre.numel(), centre):
        warped = resample_along_directions(other_views[:, chunk], disparity, directions[chunk])
        chunks.append((warped - centre).abs().mean(2))

    radii = [get_view_distance(offset) for offset in offsets]
    middle_radius = (max(radii) + 1) // 2
    group_masks = [
        [radius <= max(middle_radius, min(radii)) for radius in radii],
        [radius > middle_radius or radius == max(radii) for radius in radii],
        *([_find_nearest_ray(offset) == ray for offset in offsets] for ray in range(len(RAYS))),
    ]
    weights = get_constant(group_masks, disparity) * is_usable[:, None, 1:]
    view_counts = weights.sum(2, keepdim=True)
    errors = (weights / view_counts.clamp(min=1)) @ concatenate_chunks(chunks, dim=1).flatten(2)
    # An edge occludes a point along one ray but not the opposite one, for either sign of disparity.
    has_both_rays = view_counts[:, 2:6] * view_counts[:, 6:] > 0
    asymmetry = (errors[:, 2:6] - errors[:, 6:]).abs() * has_both_rays
    noise = errors[:, :2].mean((1, 2), keepdim=True) + 1e-3
    return (torch.cat([errors[:, :2], asymmetry], 1) / noise + 1).log().unflatten(2, views.size)
