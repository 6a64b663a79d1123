"""Disparity of the centre view, from any set of views. docs/disparity.md describes the method."""

from collections.abc import Iterable
from typing import Literal, overload

import torch
from torch import Tensor

from lfzoo.arguments import validate_number
from lfzoo.errors import LFZooValueError
from lfzoo.ops.alignment import apply_alignment, estimate_alignment, is_camera_array
from lfzoo.ops.disparity.learned import estimate_learned_disparity
from lfzoo.ops.disparity.oavc import estimate_oavc_disparity
from lfzoo.ops.image import disable_autocast
from lfzoo.ops.views import CENTRE, Offset, Views, get_view_distance

__all__ = ["ESTIMATOR_VERSION", "MAX_RADIUS", "estimate_disparity", "select_disparity_offsets"]

ESTIMATOR_VERSION = 4
"""Part of the key of cached maps: increment it when the results change."""

MAX_RADIUS = 4
"""Views beyond this multiple of the nearest view's distance are not read."""

Method = Literal["learned", "oavc"]

_MAX_VIEW_COUNT = 32
_MAX_DISPARITY = 1e4


def select_disparity_offsets(available: Iterable[Offset]) -> list[Offset]:
    """Select the views that the learned estimator may read.

    They lie at most four times as far out as the nearest one, since a plenoptic camera's outer
    views are dark and distorted. Of more than 32, those on the eight rays have priority.

    Args:
        available: The offsets of a light field's views.

    Returns:
        The centre, then up to 32 others, nearest first.
    """
    others = sorted(
        (offset for offset in dict.fromkeys(available) if offset != CENTRE),
        key=lambda offset: (get_view_distance(offset), abs(offset[0] * offset[1]), *offset),
    )
    near = [o for o in others if get_view_distance(o) <= MAX_RADIUS * get_view_distance(others[0])]
    on_rays = [(du, dv) for du, dv in near if du * dv == 0 or abs(du) == abs(dv)]
    if len(near) > _MAX_VIEW_COUNT and len(on_rays) >= _MAX_VIEW_COUNT // 2:
        near = on_rays
    selected = [*on_rays, *(offset for offset in near if offset not in on_rays)][:_MAX_VIEW_COUNT]
    return [CENTRE, *(offset for offset in near if offset in selected)]


@overload
def estimate_disparity(
    lf: Tensor | Views,
    disparity_range: tuple[float, float] | None = None,
    *,
    method: Method = "learned",
    coarse: bool = False,
    align: bool | None = None,
    return_confidence: Literal[False] = False,
) -> Tensor: ...


@overload
def estimate_disparity(
    lf: Tensor | Views,
    disparity_range: tuple[float, float] | None = None,
    *,
    method: Method = "learned",
    coarse: bool = False,
    align: bool | None = None,
    return_confidence: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@torch.no_grad()
def estimate_disparity(
    lf: Tensor | Views,
    disparity_range: tuple[float, float] | None = None,
    *,
    method: Method = "learned",
    coarse: bool = False,
    align: bool | None = None,
    return_confidence: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Estimate the disparity of the centre view, without synchronising with the device.

    Args:
        lf: Light fields `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views` at any offsets.
        disparity_range: The lowest and highest disparity. By default the network searches a
            quarter of the image's longer side in each direction, and OAVC -0.5 to 1.5.
        method: "learned" for lfzoo's network, or "oavc" for the occlusion-aware vote cost that
            LF-IENet's checkpoints were trained with.
        coarse: Stop the network at its first level of at most 384x384 pixels in area.
        align: Correct the views as `align_views` does. By default the learned method does so for
            rigs of up to 25 views.
        return_confidence: Also return how well the views support each pixel's value.

    Returns:
        Float32 disparity `[B, H, W]` in pixels per view step, larger being nearer. With
        `return_confidence`, a pair of that and the confidence, `[B, H, W]` in 0..1.

    Raises:
        ValueError: If an option is invalid, or `lf` lacks the centre view or any other.
    """
    views = Views.from_grid(lf)
    _validate_views(views)
    if method not in ("learned", "oavc"):
        raise LFZooValueError(f"method must be 'learned' or 'oavc', got method={method!r}")
    if coarse and method == "oavc":
        raise LFZooValueError("coarse=True requires method='learned', got method='oavc'")
    if disparity_range is not None:
        disparity_range = _validate_range(disparity_range)
    if align is None:
        align = method == "learned" and is_camera_array(views.offsets)

    with disable_autocast(views.pixels):
        if align:
            views = apply_alignment(views, estimate_alignment(views))
        if method == "oavc":
            disparity, confidence = estimate_oavc_disparity(views, disparity_range)
        else:
            offsets = select_disparity_offsets(views.offsets)
            disparity, confidence = estimate_learned_disparity(
                views, offsets, disparity_range, coarse=coarse
            )
    if disparity_range is not None:
        disparity = disparity.clamp(*disparity_range)
    return (disparity, confidence) if return_confidence else disparity


def _validate_views(views: Views) -> None:
    if CENTRE not in views.offsets or len(set(views.offsets)) < 2:
        raise LFZooValueError(
            "disparity requires the centre view and at least one other, but lf has "
            + ("one view" if len(views.offsets) == 1 else "no view at the offset (0, 0)")
        )
    if views.pixels.shape[2] != 3:
        raise LFZooValueError(f"lf must have 3 colour channels, got {views.pixels.shape[2]}")


def _validate_range(disparity_range: tuple[float, float]) -> tuple[float, float]:
    limits = [
        validate_number("disparity_range", limit, -_MAX_DISPARITY, _MAX_DISPARITY)
        for limit in disparity_range
    ]
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise LFZooValueError(f"disparity_range must be (lowest, highest), got {disparity_range}")
    return limits[0], limits[1]
