"""Augmentation that keeps a light field's geometry."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from lfzoo.classes import IGNORE, Colour
from lfzoo.errors import LFZooTypeError, LFZooValueError
from lfzoo.ops.image import resize_disparity, resize_nearest
from lfzoo.ops.views import Offset, Views, mirror_offsets, to_uint8

_MEAN_COLOUR = (124, 116, 104)
_MAX_CROP_ATTEMPTS = 11


@dataclass(frozen=True)
class Sample:
    """One scene.

    Args:
        views: uint8 `[1, N, 3, H, W]`, with their offsets.
        labels: int64 `[H, W]`, with 255 for unknown.
        disparity: Float `[H, W]`, or None.
    """

    views: Views
    labels: Tensor
    disparity: Tensor | None = None


Transform = Callable[[Sample], Sample]
"""A dataset's `transform`: an `Augmentation`, or any such function."""


def crop_sample(sample: Sample, top: int, left: int, height: int, width: int) -> Sample:
    """Crop the same window from every view.

    Args:
        sample: Views `[1, N, 3, H, W]` with maps `[H, W]`.
        top: The window's first row.
        left: Its first column.
        height: Its height.
        width: Its width.
    """
    window = (..., slice(top, top + height), slice(left, left + width))
    disparity = None if sample.disparity is None else sample.disparity[window]
    return Sample(sample.views.map(lambda pixels: pixels[window]), sample.labels[window], disparity)


def resize_sample(sample: Sample, size: Sequence[int]) -> Sample:
    """Resize the images to `size`, and scale the disparity with them.

    Args:
        sample: Views `[1, N, 3, H, W]` with maps `[H, W]`.
        size: The result's height and width.
    """
    disparity = None if sample.disparity is None else resize_disparity(sample.disparity, size)
    views = sample.views.map(lambda pixels: TF.resize(pixels, list(size)))
    return Sample(views, resize_nearest(sample.labels, size), disparity)


def flip_sample(sample: Sample, axis: int) -> Sample:
    """Mirror along `axis` (-2 or -1): the images, and that axis of the grid.

    Args:
        sample: Views `[1, N, 3, H, W]` with maps `[H, W]`.
        axis: -2 for vertical, -1 for horizontal.
    """
    disparity = None if sample.disparity is None else sample.disparity.flip(axis)
    return Sample(sample.views.flip(axis), sample.labels.flip(axis), disparity)


def pad_sample(
    sample: Sample, size: Sequence[int], colour: Colour = _MEAN_COLOUR, centred: bool = False
) -> Sample:
    """Pad to `size` with unknown labels: at the bottom and right, or on all sides.

    Args:
        sample: Views `[1, N, 3, H, W]` with maps `[H, W]`.
        size: The result's height and width.
        colour: The padding's red, green and blue.
        centred: Whether to pad on all sides.
    """
    rows, columns = size[0] - sample.labels.shape[0], size[1] - sample.labels.shape[1]
    if not rows and not columns:
        return sample
    top, left = (rows // 2, columns // 2) if centred else (0, 0)
    bottom, right = rows - top, columns - left
    padding = [left, right, top, bottom]
    disparity = None if sample.disparity is None else F.pad(sample.disparity, padding)
    views = sample.views.map(lambda pixels: TF.pad(pixels, [left, top, right, bottom], [*colour]))
    return Sample(views, F.pad(sample.labels, padding, value=IGNORE), disparity)


def jitter_colours(sample: Sample, rng: np.random.Generator) -> Sample:
    """Change exposure, gamma and saturation, identically in all views.

    Args:
        sample: Views `[1, N, 3, H, W]` with maps `[H, W]`.
        rng: The source of the random changes.
    """
    gain, gamma, saturation = np.exp(rng.normal(0, [0.15, 0.15, 0.2]))
    levels = torch.arange(256, dtype=torch.uint8).view(1, 1, -1)
    curve = TF.adjust_gamma(levels, gamma, gain).flatten().numpy()
    # One view at a time fits the CPU's cache.
    adjusted_views = [
        TF.adjust_saturation(torch.from_numpy(curve.take(view.numpy())), saturation)
        for view in sample.views.pixels[0]
    ]
    return replace(sample, views=Views(torch.stack(adjusted_views)[None], sample.views.offsets))


@dataclass(frozen=True)
class Augmentation:
    """Random scale, crop, flips and colour. The defaults keep the light field's geometry.

    Args:
        size: The height and width of the result.
        scales: The minimum and maximum scale factor.
        flip_axes: The axes to flip with probability 0.5: -1 is horizontal, -2 vertical.
        colour: Whether to change exposure, gamma and saturation, identically in all views. Or a
            function `(views, seed) -> views`, which receives the cropped uint8 views.
        flip_grid: Whether a flip also reverses that axis of the grid. Some published recipes do
            not, which inverts the parallax along that axis.
        short_side: The length of the image's shorter side at scale 1; by default unchanged.
        scale_step: Sample the scale at multiples of this step, not continuously.
        mixed_crop: Sample the crop again, up to ten times, while one class fills 75% of it.
        pad_colour: The padding of an image that is smaller than `size`.
        pad_centred: Pad on all sides, not at the bottom and right.
    """

    size: tuple[int, int]
    scales: tuple[float, float] = (0.75, 1.33)
    flip_axes: tuple[int, ...] = (-1,)
    colour: bool | Callable[[Views, int], Views] = True
    flip_grid: bool = True
    short_side: int | None = None
    scale_step: float | None = None
    mixed_crop: bool = True
    pad_colour: Colour = _MEAN_COLOUR
    pad_centred: bool = False

    def __post_init__(self) -> None:
        conditions = {
            "size": (np.shape(self.size) == (2,) and min(self.size) > 0, "(height, width)"),
            "scales": (
                np.shape(self.scales) == (2,) and 0 < self.scales[0] <= self.scales[1],
                "(min, max), above 0",
            ),
            "flip_axes": (
                np.ndim(self.flip_axes) == 1 and set(self.flip_axes) <= {-2, -1},
                "(), (-1,), (-2,) or (-2, -1)",
            ),
            "colour": (self.colour in (True, False) or callable(self.colour), "a bool or function"),
        }
        for name, (is_valid, expected) in conditions.items():
            if not is_valid:
                raise LFZooValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")

    def limit_flips(
        self, offsets: Sequence[Offset], rig_offsets: Collection[Offset]
    ) -> Augmentation:
        """Drop the flips that would need a view outside `rig_offsets` to produce `offsets`.

        A stereo pair, for example, has no view on the other side of its centre.

        Args:
            offsets: The `(du, dv)` of the requested views.
            rig_offsets: All views that the scene has.
        """
        if not self.flip_grid:
            return self
        required_offsets = set(offsets)
        axes = []
        for axis in self.flip_axes:
            mirrored_offsets = set(mirror_offsets(required_offsets, axis))
            if mirrored_offsets <= set(rig_offsets):
                required_offsets |= mirrored_offsets
                axes.append(axis)
        return replace(self, flip_axes=tuple(axes))

    def get_source_offsets(self, offsets: Sequence[Offset], seed: int) -> Sequence[Offset]:
        """Return the views to decode, so that the flips of `seed` move them to `offsets`.

        Args:
            offsets: The `(du, dv)` of the requested views.
            seed: The seed that will be passed with the sample.
        """
        for axis in self._sample_flips(seed) if self.flip_grid else ():
            offsets = mirror_offsets(offsets, axis)
        return offsets

    def __call__(self, sample: Sample, seed: int | None = None) -> Sample:
        """Augment `sample`. By default, `seed` comes from torch's generator."""
        seed = sample_seed() if seed is None else seed
        rng = np.random.default_rng([seed, 1])
        offsets = sample.views.offsets
        sample = self._crop_and_resize(replace(sample, views=sample.views.map(to_uint8)), rng)
        for axis in self._sample_flips(seed):
            sample = flip_sample(sample, axis)
        if not self.flip_grid:
            sample = replace(sample, views=Views(sample.views.pixels, offsets))
        if callable(self.colour):
            sample = replace(sample, views=self.colour(sample.views, seed))
        elif self.colour:
            sample = jitter_colours(sample, rng)
        return pad_sample(sample, self.size, self.pad_colour, self.pad_centred)

    def _sample_flips(self, seed: int) -> list[int]:
        values = np.random.default_rng([seed, 0]).random(len(self.flip_axes))
        return [axis for axis, value in zip(self.flip_axes, values, strict=True) if value < 0.5]

    def _sample_scale(self, shape: Sequence[int], rng: np.random.Generator) -> float:
        min_scale, max_scale = self.scales
        if step := self.scale_step:
            scale = min_scale + step * int(rng.integers(round((max_scale - min_scale) / step) + 1))
        else:
            scale = rng.uniform(min_scale, max_scale)
        return int(scale * self.short_side) / min(shape) if self.short_side else scale

    def _crop_and_resize(self, sample: Sample, rng: np.random.Generator) -> Sample:
        # Cropping comes first, so that only the remaining pixels are resized.
        shape = sample.labels.shape
        scale = self._sample_scale(shape, rng)
        crop_size = [
            max(1, min(length, round(output_length / scale)))
            for length, output_length in zip(shape, self.size, strict=True)
        ]
        for _ in range(_MAX_CROP_ATTEMPTS):
            top, left = (
                int(rng.integers(length - crop_length + 1))
                for length, crop_length in zip(shape, crop_size, strict=True)
            )
            window = crop_sample(sample, top, left, *crop_size)
            counts = window.labels[::2, ::2].flatten().bincount(minlength=256)[:IGNORE]
            if not self.mixed_crop or counts.max() < 0.75 * counts.sum():
                break
        size = [
            output_length
            if crop_length < length
            else max(1, min(output_length, round(crop_length * scale)))
            for output_length, crop_length, length in zip(self.size, crop_size, shape, strict=True)
        ]
        return resize_sample(window, size)


def sample_seed() -> int:
    """Sample from torch's generator, which a DataLoader seeds for each worker and epoch."""
    return int(torch.randint(2**31, ()))


def load_transformed(
    load_views: Callable[[Sequence[Offset]], Sample],
    offsets: Sequence[Offset],
    rig_offsets: Collection[Offset],
    transform: Transform | None,
    seed: int | None = None,
) -> Sample:
    """Load a scene and apply `transform`.

    Args:
        load_views: Loads the scene with the views at the offsets that it receives.
        offsets: The views of the result, in order.
        rig_offsets: All views that the scene has.
        transform: Any function from `Sample` to `Sample`. It may flip.
        seed: The seed of an `Augmentation`.
    """
    if transform is None:
        return load_views(offsets)
    if isinstance(transform, Augmentation):
        transform = transform.limit_flips(offsets, rig_offsets)
        seed = sample_seed() if seed is None else seed
        sample = transform(load_views(transform.get_source_offsets(offsets, seed)), seed)
    else:
        magnitudes = {(abs(du), abs(dv)) for du, dv in offsets}
        sample = transform(
            load_views([(du, dv) for du, dv in rig_offsets if (abs(du), abs(dv)) in magnitudes])
        )
    if not isinstance(sample, Sample):
        raise LFZooTypeError(
            f"transform must return a lfzoo.data.Sample, got {type(sample).__name__}"
        )
    if not sample.views.holds(offsets):
        raise LFZooValueError(
            "after the transform, views are missing: this rig has no mirror image of each view; "
            "do not flip it, or pass an Augmentation itself, which omits such flips"
        )
    return replace(sample, views=sample.views.among(offsets))
