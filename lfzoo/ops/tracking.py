"""Track a regular grid of patches from the centre view into the other views.

This is pyramidal Lucas-Kanade, initialised by a search along the epipolar lines. No control flow
depends on pixel values. Vectors are `(x, y)`, as in `grid_sample`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.image import blur_3x3, resize

_PATCHES_PER_AXIS = 16
_PATCH_RADIUS = 4
_ITERATIONS_PER_LEVEL = 3
_MAX_COARSEST_SIZE = 48
_NOISE_VARIANCE = (0.5 / 255) ** 2


class Tracks(NamedTuple):
    """The motion of K patches into N views."""

    positions: Tensor
    """`[K, 2]`: patch centres, in pixels from the image centre."""
    flows: Tensor
    """`[B, N, K, 2]`, in pixels."""
    correlations: Tensor
    """`[B, N, K]`: the normalised cross-correlation of each patch with its match."""
    information: Tensor
    """`[B, 1, K, 2, 2]`: the directions that a patch constrains. Its trace is 0 without texture,
    and approaches 1 with it."""
    thumbnail_correlations: Tensor
    """`[B, N]`: the correlation of each view's coarsest level with the centre view's."""


def track_patches(centre: Tensor, views: Tensor, flow_directions: Tensor) -> Tracks:
    """Track patches of `centre` into `views`.

    Args:
        centre: Greyscale `[B, 1, H, W]` in 0..1.
        views: Greyscale `[B, N, H, W]` in 0..1.
        flow_directions: `[N, 2]`: each view's flow per unit of disparity.

    Returns:
        The tracks.
    """
    pyramid = [blur_3x3(torch.cat([centre, views], dim=1), 0.25)]
    while max(pyramid[-1].shape[-2:]) > _MAX_COARSEST_SIZE:
        height, width = pyramid[-1].shape[-2:]
        pyramid.append(blur_3x3(resize(pyramid[-1], ((height + 1) // 2, (width + 1) // 2)), 0.25))

    # Positions and flows are in `grid_sample`'s coordinates, which all levels share.
    patch_positions = _create_point_grid(0.9, _PATCHES_PER_AXIS, centre)
    flows = _search_epipolar_lines(pyramid[-1], patch_positions, flow_directions)
    for level in reversed(pyramid):
        flows, correlations, information = _refine_flows(level, patch_positions, flows)

    thumbnails = _standardise(pyramid[-1].flatten(2))
    pixel_size = _get_pixel_size(centre)
    return Tracks(
        patch_positions / pixel_size,
        flows / pixel_size,
        correlations,
        information,
        (thumbnails[:, :1] * thumbnails[:, 1:]).mean(-1),
    )


def _create_point_grid(radius: float, point_count: int, reference_tensor: Tensor) -> Tensor:
    """Return `[point_count ** 2, 2]` points that cover a square, row by row."""
    steps = torch.linspace(
        -radius, radius, point_count, dtype=reference_tensor.dtype, device=reference_tensor.device
    )
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).flatten(0, 1)


def _get_pixel_size(images: Tensor) -> Tensor:
    """Return a pixel's width and height in `grid_sample`'s coordinates."""
    height, width = images.shape[-2:]
    return torch.stack([images.new_full((), 2 / width), images.new_full((), 2 / height)])


def _sample_patches(images: Tensor, patch_positions: Tensor, radius: int) -> Tensor:
    """Sample `[B, N, H, W]` around `[B or 1, N or 1, K, 2]`, and return `[B, N, K, pixels]`."""
    window = _create_point_grid(radius, 2 * radius + 1, images) * _get_pixel_size(images)
    points = patch_positions.expand(*images.shape[:2], -1, -1)[..., None, :] + window
    patches = F.grid_sample(
        images.flatten(0, 1)[:, None],
        points.flatten(0, 1),
        padding_mode="border",
        align_corners=False,
    )
    return patches.reshape(points.shape[:-1])


def _standardise(patches: Tensor) -> Tensor:
    return F.layer_norm(patches, patches.shape[-1:], eps=_NOISE_VARIANCE)


def _search_epipolar_lines(
    level: Tensor, patch_positions: Tensor, flow_directions: Tensor
) -> Tensor:
    """Return the flows `[B, N, K, 2]` of the disparity at which each patch correlates best."""
    flow_steps = flow_directions / flow_directions.abs().amax() * _get_pixel_size(level)
    search_radius = max(level.shape[-2:]) // 2
    candidates = torch.arange(-search_radius, search_radius + 1, device=level.device)
    points = patch_positions[:, None] + candidates[:, None] * flow_steps[:, None, None]
    templates = _standardise(_sample_patches(level[:, :1], patch_positions[None, None], 2))
    patches = _standardise(_sample_patches(level[:, 1:], points.flatten(1, 2)[None], 2))
    patches = patches.unflatten(2, points.shape[1:3])
    scores = (templates[..., None, :] * patches).mean((1, -1))
    best = (scores - 0.01 * candidates.abs()).argmax(-1)  # ties resolve towards zero disparity
    return (best - search_radius)[:, None, :, None] * flow_steps[:, None]


def _refine_flows(
    level: Tensor, patch_positions: Tensor, flows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run Lucas-Kanade on one level. Return the flows, correlations and information."""
    padded = _sample_patches(level[:, :1], patch_positions[None, None], _PATCH_RADIUS + 1)
    padded = padded.unflatten(-1, (2 * _PATCH_RADIUS + 3, -1))
    templates = padded[..., 1:-1, 1:-1].flatten(-2)
    gradient_x = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]).flatten(-2) / 2
    gradient_y = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]).flatten(-2) / 2
    gradients = torch.stack([gradient_x, gradient_y], dim=-2)
    gradients = gradients - gradients.mean(-1, keepdim=True)
    pixel_count = templates.shape[-1]
    structure = gradients @ gradients.mT / pixel_count

    # Damping leaves the flow along an edge, and on a textureless patch, at its coarser value.
    trace = (structure[..., :1, :1] + structure[..., 1:, 1:]) + _NOISE_VARIANCE
    identity = torch.eye(2, dtype=level.dtype, device=level.device)
    damped = structure / trace + 0.01 * identity
    determinant = damped[..., :1, :1] * damped[..., 1:, 1:] - damped[..., :1, 1:].square()
    inverse = ((damped[..., :1, :1] + damped[..., 1:, 1:]) * identity - damped) / determinant
    contrast = (templates.var(-1, correction=0) + _NOISE_VARIANCE).sqrt()[..., None, None]
    update_matrix = inverse @ gradients * (contrast / trace / pixel_count)

    templates = _standardise(templates)
    pixel_size = _get_pixel_size(level)
    for _ in range(_ITERATIONS_PER_LEVEL):
        patches = _standardise(
            _sample_patches(level[:, 1:], patch_positions + flows, _PATCH_RADIUS)
        )
        update = (update_matrix * (templates - patches)[..., None, :]).sum(-1)
        flows = flows + update.clamp(-1.5, 1.5) * pixel_size
    return flows, (templates * patches).mean(-1), structure / trace
