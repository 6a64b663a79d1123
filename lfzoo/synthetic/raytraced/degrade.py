"""Camera artefacts: blur, vignetting, uneven gain, noise and JPEG compression."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from lfzoo.ops.views import Offset, to_float, to_uint8


def _compress_as_jpeg(view: Tensor, jpeg_quality: int) -> Tensor:
    stream = io.BytesIO()
    TF.to_pil_image(view).save(stream, "JPEG", quality=jpeg_quality)
    return TF.pil_to_tensor(Image.open(stream))


@dataclass(frozen=True)
class Degradation:
    """The artefacts of one camera. The defaults change nothing, and none displaces a pixel."""

    blur: float = 0.0
    """The standard deviation, in pixels, of every view's blur."""
    outer_blur: float = 0.0
    """The additional blur of the outermost view."""
    vignetting: float = 0.0
    """The fraction of brightness lost in a image's corners."""
    outer_dimming: float = 0.0
    """The fraction of brightness lost in the outermost view, as behind a microlens."""
    gain_spread: float = 0.0
    """The standard deviation of each view's own gain, channel by channel."""
    noise: float = 0.0
    """The standard deviation at mid grey, as a fraction of white. It grows with brightness."""
    jpeg_quality: int | None = None

    @classmethod
    def random(cls, rng: np.random.Generator) -> Degradation:
        """Sample a camera, from a nearly clean render to a poor plenoptic capture."""

        def sample_strength(probability: float, max_value: float) -> float:
            return rng.uniform(0, max_value) * (rng.random() < probability)

        return cls(
            blur=sample_strength(0.6, 1.0),
            outer_blur=sample_strength(0.4, 0.8),
            vignetting=sample_strength(0.4, 0.3),
            outer_dimming=sample_strength(0.4, 0.35),
            gain_spread=sample_strength(0.5, 0.015),
            noise=math.exp(rng.uniform(-6.5, -3.7)) * (rng.random() < 0.8),
            jpeg_quality=int(rng.integers(50, 98)) if rng.random() < 0.35 else None,
        )

    def __call__(self, pixels: Tensor, offsets: Sequence[Offset], seed: int = 0) -> Tensor:
        """Degrade views.

        Args:
            pixels: uint8 `[N, 3, H, W]`, on the CPU.
            offsets: Each view's rows and columns from the centre.
            seed: For the noise and the gains.

        Returns:
            uint8 `[N, 3, H, W]`.
        """
        generator = torch.Generator().manual_seed(seed)
        ys, xs = (torch.linspace(-1, 1, length) for length in pixels.shape[-2:])
        falloff = 1 - self.vignetting * (ys[:, None] ** 2 + xs**2) / 2
        outermost = max(1, *(math.hypot(*offset) for offset in offsets))
        views = []
        for clean, offset in zip(pixels, offsets, strict=True):
            view = to_float(clean)
            outward = (math.hypot(*offset) / outermost) ** 2
            if sigma := self.blur + self.outer_blur * outward:
                radius = min(math.ceil(3 * sigma), min(view.shape[1:]) - 1)
                view = TF.gaussian_blur(view, [2 * radius + 1] * 2, [sigma] * 2)
            gain = 1 + self.gain_spread * torch.randn(3, 1, 1, generator=generator)
            view = view * (falloff * (1 - self.outer_dimming * outward)) * gain
            if self.noise:
                view += (
                    self.noise * (view + 0.5).sqrt() * torch.randn(view.shape, generator=generator)
                )
            view = to_uint8(view)
            views.append(_compress_as_jpeg(view, self.jpeg_quality) if self.jpeg_quality else view)
        return torch.stack(views)
