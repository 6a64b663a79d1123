"""Convolution inputs and initial filters for a line of views."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lfzoo.ops.views import CENTRE, Offset, Views, get_view_distance, to_float

_CENTRE_GAIN = 4
_DIFFERENCE_GAIN = 8


def normalise_pixels(pixels: Tensor) -> Tensor:
    """Return uint8 or 0..1 `pixels` with a mean near 0 and a standard deviation near 1."""
    return (to_float(pixels) - 0.45) * _CENTRE_GAIN


def build_epi_input(views: Views, offsets: Sequence[Offset]) -> Tensor:
    """Concatenate a line of views along the channels, subtracting the centre view from the others.

    A convolution could learn the subtraction, but learns parallax much faster without having to.

    Args:
        views: The light fields.
        offsets: The N views of the line.

    Returns:
        `[B, 3 * N, H, W]`.
    """
    centre = to_float(views.centre)
    channels = []
    for offset, view in zip(offsets, views.take(offsets).unbind(1), strict=True):
        if offset == CENTRE:
            channels.append(normalise_pixels(centre))
        else:
            channels.append((to_float(view) - centre) * _DIFFERENCE_GAIN)
    return torch.cat(channels, dim=1)


@torch.no_grad()
def init_as_plane_sweep(conv: nn.Conv2d, offsets: Sequence[Offset]) -> nn.Conv2d:
    """Initialise each filter as the matching error of the nearest views at one disparity.

    From random filters, a network needs hundreds of steps to learn the sign of a disparity.

    Args:
        conv: A convolution over the output of `build_epi_input`. It is modified in place.
        offsets: The views of that input.

    Returns:
        `conv`.
    """
    radius = conv.kernel_size[0] // 2
    centre_index = list(offsets).index(CENTRE)
    taps = torch.arange(-radius, radius + 1)
    # Once transformers has loaded a model, linspace ignores the default device.
    disparities = torch.linspace(-radius / 2, radius / 2, conv.out_channels, device=taps.device)
    weight = conv.weight.mul_(0.1).unflatten(1, (len(offsets), 3))
    for index, offset in enumerate(offsets):
        if not 0 < get_view_distance(offset) <= 2:
            continue
        row_taps, column_taps = (
            (1 - (taps + disparities[:, None] * step).abs()).clamp(min=0) for step in offset
        )
        colours = 8 * torch.randn(conv.out_channels, 3)
        shifted = colours[..., None, None] * row_taps[:, None, :, None] * column_taps[:, None, None]
        weight[:, index] += shifted / _DIFFERENCE_GAIN
        weight[:, centre_index] += shifted / _CENTRE_GAIN
        weight[:, centre_index, :, radius, radius] -= colours / _CENTRE_GAIN
    return conv
