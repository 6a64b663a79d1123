"""Degrade batches of clean views as cameras do."""

import math
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.image import blur_3x3
from lfzoo.ops.views import get_constant, to_float, to_uint8

_RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.169, -0.331, 0.5), (0.5, -0.419, -0.081))
_YCBCR_TO_RGB = ((1.0, 0.0, 1.402), (1.0, -0.344, -0.714), (1.0, 1.772, 0.0))
_DCT = tuple(
    tuple(math.cos((n + 0.5) * k * math.pi / 8) * (0.5 if k else 8**-0.5) for n in range(8))
    for k in range(8)
)


def _sample_strengths(views: Tensor, probability: float, low: float, high: float) -> Tensor:
    """Return `[B, 1, 1, 1, 1]`: log-uniform values with `probability`, else 0."""
    strengths = views.new_empty(len(views), 1, 1, 1, 1).uniform_(math.log(low), math.log(high))
    return strengths.exp_() * (torch.rand_like(strengths) < probability)


def _blur_views(views: Tensor, fractions: Tensor) -> Tensor:
    fractions = fractions.expand(*views.shape[:2], 1, 1, 1).flatten(0, 1)
    return blur_3x3(views.flatten(0, 1), fractions).view_as(views)


def _compress_views(views: Tensor) -> Tensor:
    """Quantise 8x8 DCT blocks as JPEG does, at qualities from about 97 to 60."""
    height, width = views.shape[-2:]
    dct = get_constant(_DCT, views)
    planes = (get_constant(_RGB_TO_YCBCR, views) @ views.flatten(3)).view_as(views)
    blocks = planes.unflatten(4, (-1, 8)).unflatten(3, (-1, 8)).transpose(4, 5)
    frequency = torch.arange(8, device=views.device)
    steps = (10 + 8 * (frequency + frequency[:, None])) / 255
    steps = steps * get_constant((1.0, 2.0, 2.0), views).view(3, 1, 1, 1, 1)
    steps = (steps * _sample_strengths(views, 1, 0.06, 0.7)[..., None, None]).flatten(-2)
    basis = torch.kron(dct, dct)
    blocks = ((blocks.flatten(-2) @ basis.T / steps).round_() * steps) @ basis
    planes = blocks.unflatten(-1, (8, 8)).transpose(4, 5).reshape(*views.shape[:3], height * width)
    return (get_constant(_YCBCR_TO_RGB, views) @ planes).view_as(views)


def degrade_views(pixels: Tensor, rng: Random, severity: float) -> Tensor:
    """Apply random colour balance, blur, vignetting, exposure errors, noise and JPEG compression.

    Args:
        pixels: uint8 `[B, N, 3, H, W]`, with H and W multiples of 8.
        rng: Selects the degradations of the batch. Torch's generator sets their strengths.
        severity: The probability of each difference between views, from 0 to 1.

    Returns:
        uint8 views of the same shape.
    """
    views = to_float(pixels)
    batch_size, view_count, _, height, width = views.shape

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(batch_size, *shape, device=views.device)

    if rng.random() < 0.5:
        blur = _sample_strengths(views, 0.5, 0.05, 0.3)
        variation = _sample_strengths(views, severity, 0.02, 0.12) * sample_normal(
            view_count, 1, 1, 1
        )
        views = _blur_views(views, (blur + variation).clamp(-0.15, 0.33))

    log_gain = 0.2 * sample_normal(1, 1, 1, 1) + 0.06 * sample_normal(1, 3, 1, 1)
    exposure = sample_normal(view_count, 1, 1, 1) + 0.3 * sample_normal(view_count, 3, 1, 1)
    log_gain = log_gain + _sample_strengths(views, severity, 0.003, 0.12) * exposure
    vignetting = _sample_strengths(views, severity, 0.003, 0.05) * sample_normal(
        view_count, 1, 3, 4
    )
    vignetting = F.interpolate(vignetting[:, :, 0], (height, width), mode="bicubic")[:, :, None]
    views = views * log_gain.exp() * vignetting.exp_()

    noise = torch.randn_like(views)
    if rng.random() < 0.4:  # a renderer's noise is mostly grey
        noise = 0.4 * noise + torch.randn_like(views[:, :, :1])
    if rng.random() < 0.2:  # a renderer with one seed, or a sensor's fixed pattern
        noise = noise.lerp(noise[:, :1], rng.uniform(0.2, 0.7))
    if rng.random() < 0.25:  # demosaicing correlates neighbouring pixels
        noise = 1.8 * _blur_views(noise, views.new_full((1,), 0.2))
    deviation = _sample_strengths(views, 0.7, 0.0005, 0.008 + 0.012 * severity)
    # Many views average out noise that would make a pair useless.
    heavy_noise = _sample_strengths(views, 0.12, 0.01, 0.2 if view_count > 8 else 0.04)
    unevenness = F.interpolate(sample_normal(1, 2, 2), (height, width), mode="bilinear")
    views.addcmul_(noise, deviation + heavy_noise * unevenness.sigmoid()[:, None] * 1.5).clamp_(
        0, 1
    )

    if compressed_count := round(batch_size * severity * rng.random()):
        views[:compressed_count] = _compress_views(views[:compressed_count])
    return to_uint8(views)
