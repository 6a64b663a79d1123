"""Warp other views to the centre view."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.ops.views import Offset, get_constant


def resample_along_directions(
    feature_maps: Tensor, disparity: Tensor, directions: Tensor, *, stretch: bool = False
) -> Tensor:
    """Sample each map at `(y, x) - disparity * direction`, bilinearly, clamped to its border.

    Args:
        feature_maps: `[B, N, C, H, W]`.
        disparity: Broadcasts to `[B, H, W]`.
        directions: (y, x) pairs that broadcast to `[B, N, 2]`.
        stretch: Sample the first and last pixel half a pixel further out, as LF-IENet's
            checkpoints expect.

    Returns:
        Floats `[B, N, C, H, W]`.
    """
    batch_size, map_count, _, height, width = feature_maps.shape
    # 16-bit floats cannot address each pixel of a wide image.
    dtype = torch.promote_types(feature_maps.dtype, torch.float32)
    directions = directions.to(dtype)[..., None, None]
    disparity = disparity.to(dtype)[:, None]

    def compute_coordinates(length: int, axis: int) -> Tensor:
        limit = 1.0 if stretch else 1 - 1 / length
        identity = torch.linspace(-limit, limit, length, dtype=dtype, device=feature_maps.device)
        identity = identity[:, None] if axis == 0 else identity
        shifted = torch.addcmul(identity, disparity, directions[..., axis, :, :], value=-2 / length)
        return shifted.expand(batch_size, map_count, height, width)

    # Planes of x and y, viewed as pairs, are much faster to build than interleaved pairs.
    grid = torch.stack([compute_coordinates(width, 1), compute_coordinates(height, 0)], dim=2)
    sampled = F.grid_sample(
        feature_maps.flatten(0, 1).to(dtype),
        grid.flatten(0, 1).permute(0, 2, 3, 1),
        padding_mode="border",
        align_corners=False,
    )
    output_dtype = feature_maps.dtype if feature_maps.is_floating_point() else dtype
    return sampled.unflatten(0, (batch_size, map_count)).to(output_dtype)


def warp(views: Tensor, disparity: Tensor, offsets: Offset | Sequence[Offset] | Tensor) -> Tensor:
    """Resample views so that each shows a point where the centre view shows it.

    Args:
        views: One view, `[B, C, H, W]`, or several, `[B, N, C, H, W]`.
        disparity: The centre view's, `[B, H, W]`, in pixels per view step.
        offsets: That view's `(du, dv)`, or N of them.

    Returns:
        Floats of the shape and value range of `views`, differentiable in them and in `disparity`.
    """
    directions = offsets if isinstance(offsets, Tensor) else get_constant(offsets, views)
    directions = directions[None] if directions.ndim == 1 else directions
    stack = views[:, None] if views.ndim == 4 else views
    if (
        stack.ndim != 5
        or disparity.shape != (stack.shape[0], *stack.shape[-2:])
        or directions.shape[-2:] != (stack.shape[1], 2)
    ):
        raise LFZooValueError(
            "warp expects views [B, C, H, W] with one offset or [B, N, C, H, W] with N offsets, "
            f"and disparity [B, H, W], but got views {list(views.shape)}, offsets "
            f"{list(directions.shape)} and disparity {list(disparity.shape)}"
        )
    warped = resample_along_directions(stack, disparity, directions)
    return warped[:, 0] if views.ndim == 4 else warped
