"""Sample photos, augmented crops and texture patches, with a bias towards rare classes."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import adjust_saturation

from lfzoo import classes as c
from lfzoo.rebuild.photos import CLASS_COUNT, SOURCES_WITHOUT_OCCLUDERS, Photo, to_class_indices


class PhotoSampler:
    """Samples photos so that rare classes, and the sources that label them well, are frequent.

    Args:
        photos: The pool.
        label_counts: `[photos, 256]`: the number of pixels with each label.
    """

    def __init__(self, photos: list[Photo], label_counts: np.ndarray) -> None:
        self.photos = photos
        self.label_counts = label_counts
        self._class_areas = label_counts[:, :CLASS_COUNT]
        self._sources = np.array([photo.source for photo in photos])

    @classmethod
    def from_photos(cls, photos: list[Photo]) -> PhotoSampler:
        """Read each photo's labels once, and return a sampler."""
        counts = [photo.load_labels().flatten().bincount(minlength=256) for photo in photos]
        return cls(photos, np.stack(counts))

    @property
    def checksum(self) -> int:
        """Identifies the pool by its label statistics."""
        return zlib.crc32(self.label_counts.tobytes())

    def select_fully_labelled(self) -> PhotoSampler | None:
        """Return the photos with reliable labels of five classes on most pixels, if any."""
        is_dense = self._class_areas.sum(1) > 0.7 * self.label_counts.sum(1)
        is_varied = (self._class_areas > 0).sum(1) >= 5
        is_reliable = ~np.isin(self._sources, SOURCES_WITHOUT_OCCLUDERS)
        indices = np.flatnonzero(is_dense & is_varied & is_reliable)
        photos = [self.photos[index] for index in indices]
        return PhotoSampler(photos, self.label_counts[indices]) if photos else None

    def sample_image(self, rng: np.random.Generator) -> Tensor:
        """Return a uniformly sampled photo, uint8 `[3, H, W]`."""
        return self.photos[rng.integers(len(self.photos))].load_image()

    def sample_patch(self, label: int, rng: np.random.Generator) -> Tensor | None:
        """Return a square uint8 `[3, h, h]` that shows only `label`, or None after eight misses."""
        for _ in range(8):
            image, labels = _load_cached(self._sample_photo(label, rng))
            size = min(*labels.shape, 176 if label == c.BUILDING else 80)
            mask = (labels[None, ::8, ::8] == label).float()
            coverage = F.avg_pool2d(mask, max(1, size // 8), 1)[0]
            corners = (coverage[:-1, :-1] > 0.98).nonzero() * 8
            if len(corners):
                y, x = corners[rng.integers(len(corners))].tolist()
                return image[:, y : y + size, x : x + size]
        return None

    def sample_crop(
        self,
        size: int,
        rng: np.random.Generator,
        index: int,
        class_weights: Sequence[float],
        zoom_multiplier: float,
    ) -> tuple[Tensor, Tensor]:
        """Return an augmented square crop near a pixel of a sampled class.

        Args:
            size: The crop's height and width.
            rng: The random generator.
            index: The photo. If it is out of range, a photo is sampled.
            class_weights: The relative probability of each class.
            zoom_multiplier: Multiplies the sampled zoom.

        Returns:
            Floats `[3, size, size]` and partial labels `[size, size]`.
        """
        has_photo = 0 <= index < len(self.photos)
        weights = np.array(class_weights)
        if has_photo:
            weights = weights * (self._class_areas[index] > 50) + 1e-9
        label = int(rng.choice(CLASS_COUNT, p=weights / weights.sum()))
        photo = self.photos[index] if has_photo else self._sample_photo(label, rng)
        return _crop_photo(photo, size, rng, label, zoom_multiplier)

    def _sample_photo(self, label: int, rng: np.random.Generator) -> Photo:
        """Return a photo that shows `label`, if any does. Small sources are oversampled."""
        weights = np.sqrt(self._class_areas[:, label].clip(max=4000)) + 1e-9
        for source in set(self._sources):
            members = self._sources == source
            weights[members] /= math.sqrt(1 + (self._class_areas[members, label] > 0).sum())
        return self.photos[rng.choice(len(weights), p=weights / weights.sum())]


@functools.lru_cache(maxsize=3000)
def _load_cached(photo: Photo) -> tuple[Tensor, Tensor]:
    return photo.load_image(), photo.load_labels()


def _crop_photo(
    photo: Photo, size: int, rng: np.random.Generator, label: int, zoom_multiplier: float
) -> tuple[Tensor, Tensor]:
    """Return a zoomed, tilted and recoloured crop near a pixel of class `label`, and its labels."""
    image = photo.load_image().float() / 255
    labels = photo.load_partial_labels()
    height, width = labels.shape
    # At zoom 1, the crop's patches are as large as those of the full photo at 1,500 patches.
    zoom = math.exp(rng.uniform(-0.55, 0.35) if rng.random() < 0.75 else rng.uniform(0.35, 1.0))
    patch_scale = max(0.5, math.sqrt(height * width / 1500) / 14)
    span = min(size / zoom / zoom_multiplier * patch_scale, height, width)
    y, x = rng.uniform(0, height), rng.uniform(0, width)
    positions = (to_class_indices(labels) == label).nonzero()
    if len(positions):
        y, x = positions[rng.integers(len(positions))].numpy() + rng.uniform(-0.3, 0.3, 2) * span
    y, x = np.clip(y, span / 2, height - span / 2), np.clip(x, span / 2, width - span / 2)

    steps = torch.linspace(-1, 1, size)
    down, across = torch.meshgrid(steps, steps * int(rng.choice([-1, 1])), indexing="ij")
    roll, tilt, pan = rng.normal(0, [0.06, 0.1, 0.1]).clip(-0.25, 0.25) * (rng.random() < 0.6)
    depth = (1 + tilt * down + pan * across) * 2 / span
    stretch = math.exp(rng.uniform(-0.15, 0))
    xs = x + (across * math.cos(roll) - down * math.sin(roll)) * stretch / depth
    ys = y + (across * math.sin(roll) + down * math.cos(roll)) / depth
    grid = torch.stack([xs / width * 2 - 1, ys / height * 2 - 1], dim=-1)[None]

    def resample_maps(maps: Tensor, mode: str) -> Tensor:
        return F.grid_sample(maps[None], grid, mode, "reflection", align_corners=False)[0]

    crop = _jitter_colours(resample_maps(image, "bilinear"), rng)
    return crop, resample_maps(labels[None].float(), "nearest")[0].to(torch.uint8)


def _jitter_colours(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Change the exposure, white balance, gamma and saturation of floats `[3, H, W]`."""
    gain = torch.tensor(np.exp(rng.normal(0, 0.15) + rng.normal(0, 0.04, (3, 1, 1)))).float()
    image = (image.clamp(min=0) ** math.exp(rng.normal(0, 0.2)) * gain).clamp(0, 1)
    return adjust_saturation(image, rng.uniform(0.5, 1.4))
