"""Detect blank views, and undo the vignetting of a plenoptic camera's outer views."""

import torch
from torch import Tensor

from lfzoo.ops.image import concatenate_chunks, split_into_chunks
from lfzoo.ops.views import CENTRE, Views, to_float, to_uint8

BLACK_THRESHOLD = 0.3
"""A view with less than this fraction of the centre's brightness contains mostly noise."""

_DARK_THRESHOLD = 0.85


def _compute_contrast(views: Tensor) -> Tensor:
    """Return the largest standard deviation of a channel, for each of `[..., C, H, W]`."""
    step = max(1, min(views.shape[-2:]) // 48)
    return to_float(views[..., ::step, ::step]).std((-2, -1), correction=0).amax(-1)


def is_blank_view(view: Tensor) -> bool:
    """Return whether `[C, H, W]` contains one colour and at most noise."""
    return bool(_compute_contrast(view) < 0.02)


def is_blank_among(view: Tensor, other_views: Tensor) -> bool:
    """Return whether `other_views`, `[N, C, H, W]`, show a scene that `view` does not."""
    return bool(_compute_contrast(other_views).max() > 4 * _compute_contrast(view) + 0.01)


def compute_relative_brightness(views: Views) -> Tensor:
    """Return each view's mean colour divided by the centre's, `[B, N, C, 1, 1]`."""
    step = max(1, min(views.size) // 64)
    means = to_float(views.pixels[..., ::step, :]).mean((-2, -1), keepdim=True) + 1e-3
    return means / means[:, views.offsets.index(CENTRE), None]


def _compute_gains(views: Views, dark_threshold: float) -> tuple[Tensor, Tensor]:
    """Return each view's gain, and whether the view is not black, both `[B, N, *, 1, 1]`."""
    channel_brightness = compute_relative_brightness(views)
    brightness = channel_brightness.mean(2, keepdim=True)
    is_usable = brightness > BLACK_THRESHOLD
    is_dark = is_usable & (brightness < dark_threshold)
    return torch.where(is_dark, 1 / channel_brightness, 1.0), is_usable


def normalise_exposure(views: Views, tolerance: float = 0.03) -> tuple[Views, Tensor]:
    """Brighten vignetted views to match the centre.

    Args:
        views: uint8 or float.
        tolerance: A view at most this much darker is unchanged, since parallax alone changes a
            view's mean slightly.

    Returns:
        Float views, and `[B, N]`, which is 0 for a black view and otherwise 1.
    """
    gain, is_usable = _compute_gains(views, 1 - tolerance)
    pixels = views.pixels
    pixels = pixels * gain if pixels.is_floating_point() else to_float(pixels).mul_(gain)
    return Views(pixels, views.offsets), is_usable.flatten(1).float()


def correct_dark_views(views: Views) -> Views:
    """Brighten dark views and replace black ones by the centre, for models trained without them."""
    if len(views.offsets) == 1:
        return views
    gain, is_usable = _compute_gains(views, _DARK_THRESHOLD)
    # Only a CPU can skip the work: elsewhere the test would synchronise, or break a graph.
    can_read_values = views.device.type == "cpu" and not torch.compiler.is_compiling()
    if can_read_values and is_usable.all() and (gain == 1).all():
        return views
    pixels = views.pixels
    centre = views.centre[:, None]
    chunks = []
    for chunk in split_into_chunks(len(views.offsets), centre.numel(), pixels, cpu_budget=2**23):
        brightened = (to_float(pixels[:, chunk]) * gain[:, chunk]).clamp_(max=1)
        brightened = brightened if pixels.is_floating_point() else to_uint8(brightened)
        chunks.append(brightened.where(is_usable[:, chunk], centre))
    return Views(concatenate_chunks(chunks, dim=1), views.offsets)
