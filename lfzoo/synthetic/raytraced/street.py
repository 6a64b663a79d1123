"""One 3D street, and its views with exact labels and disparity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lfzoo import classes as c
from lfzoo.errors import LFZooValueError
from lfzoo.ops.views import CENTRE, Offset, Views, to_uint8
from lfzoo.synthetic.raytraced.camera import CameraArray, Daylight, Rays, Window, sample_daylight
from lfzoo.synthetic.raytraced.geometry import Array, MeshInstance
from lfzoo.synthetic.raytraced.layout import build_empty_street
from lfzoo.synthetic.raytraced.populate import populate_street
from lfzoo.synthetic.raytraced.textures import MaterialFactory, TextureSource
from lfzoo.synthetic.raytraced.tracer import Samples, Tracer, create_disc_samples

SPLITS = ("train", "val", "test")
_PROBE_SIZE = (60, 80)
_EDGE_PATTERN = (create_disc_samples(8) * 0.62).tolist()
_ROTATED_GRID = [[-0.125, -0.375], [0.375, -0.125], [0.125, 0.375], [-0.375, 0.125]]
_THIN_MARGIN = 8
_PIXELS_PER_PASS = 1_300_000


@dataclass(frozen=True)
class RenderedViews:
    """Clean views, each with the label and disparity of the ray through a pixel's centre."""

    pixels: Tensor
    """uint8 `[N, 3, H, W]`."""
    labels: Tensor
    """uint8 `[N, H, W]`, UrbanLF's classes from 0 to 13."""
    disparity: Tensor
    """float32 `[N, H, W]`, in pixels per view step."""
    offsets: tuple[Offset, ...]

    @property
    def views(self) -> Views:
        """The pixels as a model's input."""
        return Views(self.pixels[None], self.offsets)


def _pad_window(window: Window, margin: int) -> Window:
    top, left, height, width = window
    return top - margin, left - margin, height + 2 * margin, width + 2 * margin


def _apply_tone_curve(colour: Array) -> Tensor:
    """Convert linear light to uint8, with the contrast of a camera."""
    light = torch.from_numpy(colour).clamp(min=0)
    return to_uint8((light / (light + 0.75)).mul_(1.4).pow_(0.66))


def _find_edges(samples: Samples, pixels: Tensor) -> Tensor:
    """Return a mask `[N, H, W]` of both sides of each step in material, light or depth."""
    shape = pixels.shape[1:]
    surface, inverse_depth = (
        torch.from_numpy(x).view(shape) for x in (samples.surface, samples.inverse_depth)
    )
    levels = pixels.short()
    marked = torch.zeros(shape, dtype=torch.bool)
    for axis in (-1, -2):
        length = shape[axis] - 1
        step = surface.diff(dim=axis).abs_() > 0.05
        step |= inverse_depth.diff(dim=axis).abs_() > 0.1 * inverse_depth.narrow(axis, 0, length)
        step &= levels.diff(dim=axis).abs_().amax(0) > 4
        for start in (0, 1):
            marked.narrow(axis, start, length).logical_or_(step)
    return marked


class SceneRenderer:
    """Renders mesh instances in daylight, for a camera array."""

    def __init__(
        self, instances: Sequence[MeshInstance], rig: CameraArray, light: Daylight
    ) -> None:
        self.rig = rig
        self.light = light
        self._tracer = Tracer(instances, rig)

    def _compute_disparity(self, inverse_depth: Array, width: int) -> Tensor:
        rig = self.rig
        return (
            torch.from_numpy(inverse_depth * np.float32(rig.focal * rig.baseline * width))
            + rig.far * width
        )

    def _find_thin_points(self, size: tuple[int, int], window: Window) -> tuple[Tensor, Tensor]:
        """Return positions `[P, 2]` and disparities `[P]` that one ray per pixel may miss."""
        inverse_depth = self._tracer.compute_inverse_depth(
            Rays(self.rig, size, window, pattern=_ROTATED_GRID)
        )
        samples = torch.from_numpy(inverse_depth).view(*window[2:], -1)
        nearest, sample_indices = samples.max(2)
        thin_points = nearest > 1.08 * samples.amin(2)
        positions = (
            thin_points.nonzero()
            + torch.tensor(window[:2])
            + torch.tensor(_ROTATED_GRID)[sample_indices[thin_points]]
        )
        return positions, self._compute_disparity(nearest[thin_points].numpy(), size[1])

    def _render_group(self, rays: Rays, thin_points: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Return pixels, labels and disparity. Only edges need supersampling."""
        shape = (len(rays.offsets), *rays.window[2:])
        samples = self._tracer.trace_rays(rays, self.light)
        pixels = _apply_tone_curve(samples.colour)
        edge_mask = _find_edges(samples, pixels.view(3, *shape))
        for view, offset in zip(edge_mask, rays.offsets, strict=True):
            positions = (
                (thin_points[0] - thin_points[1][:, None] * torch.tensor(offset)).round().long()
            )
            positions -= torch.tensor(rays.window[:2])
            y, x = positions[((positions >= 0) & (positions < torch.tensor(view.shape))).all(1)].T
            view[y, x] = True
        pixel_indices = edge_mask.flatten().nonzero()[:, 0]
        if len(pixel_indices):
            fine = replace(rays, pattern=_EDGE_PATTERN, pixel_indices=pixel_indices.numpy())
            pixels[:, pixel_indices] = _apply_tone_curve(
                self._tracer.trace_rays(fine, self.light).colour
            )
        labels = torch.from_numpy(samples.label.astype(np.uint8))
        disparity = self._compute_disparity(samples.inverse_depth, rays.size[1])
        return [pixels.view(3, *shape).transpose(0, 1), labels.view(shape), disparity.view(shape)]

    def render(
        self,
        offsets: Sequence[Offset] = (CENTRE,),
        size: tuple[int, int] = (480, 640),
        window: Window | None = None,
    ) -> RenderedViews:
        """Render any views. A view is the same whichever others come with it.

        Args:
            offsets: Each view's rows and columns from the centre.
            size: Height and width. The field of view across, and so the disparity as a fraction of
                the width, is the same at every size.
            window: Top, left, height and width of the only part of each view to render.

        Returns:
            The views, or their windows, in the order of `offsets`.
        """
        window = window or (0, 0, *size)
        if not len(offsets) or min(*size, *window[2:]) < 1:
            raise LFZooValueError(
                f"cannot render {len(offsets)} views of {window[2]}x{window[3]} pixels; "
                "expected at least one view, of at least one pixel"
            )
        thin_points = self._find_thin_points(size, _pad_window(window, _THIN_MARGIN))
        # One pixel more on each side shows the edges that run along the window's own.
        rays = Rays(self.rig, size, _pad_window(window, 1))
        parts = []
        step = max(1, _PIXELS_PER_PASS // (window[2] * window[3]))
        for start in range(0, len(offsets), step):
            group = replace(rays, offsets=offsets[start : start + step])
            parts.append([part[..., 1:-1, 1:-1] for part in self._render_group(group, thin_points)])
        pixels, labels, disparity = (torch.cat(part) for part in zip(*parts, strict=True))
        return RenderedViews(
            pixels.contiguous(), labels, disparity, tuple((du, dv) for du, dv in offsets)
        )


def create_street_rng(split: str, seed: int) -> np.random.Generator:
    """Return the random generator of one street."""
    if split not in SPLITS or seed < 0:
        raise LFZooValueError(
            f"there is no street {seed} of the split {split!r}; "
            f"choose one of {', '.join(SPLITS)} and a seed from 0"
        )
    return np.random.default_rng([SPLITS.index(split), seed])


class Street(SceneRenderer):
    """A random 3D street. The same arguments always give the same one.

    Args:
        split: `train`, `val` or `test`. Only `test` shows the models held out from training.
        seed: The street's index in the split.
        texture_source: Photographs for textures. By default all textures are procedural.
    """

    def __init__(self, split: str, seed: int, texture_source: TextureSource | None = None) -> None:
        rng = create_street_rng(split, seed)
        while True:
            builder, plan = build_empty_street(MaterialFactory(rng, texture_source), split)
            populate_street(builder, plan)
            super().__init__(builder.instances, builder.rig, sample_daylight(rng))
            probe = self._tracer.trace_rays(
                Rays(self.rig, _PROBE_SIZE, (0, 0, *_PROBE_SIZE)), self.light
            )
            fractions = np.bincount(probe.label.astype(int), minlength=c.SKY) / probe.label.size
            ground = fractions[[c.ROAD, c.SIDEWALK, c.BRIDGE]].sum()
            # A camera inside a crown or facing a wall shows no street.
            varied = fractions.max() < 0.55 and (fractions > 0.002).sum() >= 7
            if varied and ground > 0.08 and probe.inverse_depth.max() < 1:
                break
        self.models = frozenset(builder.models)
        """The names of the catalogue's models in it."""

        brightness = np.sqrt(probe.colour.mean(0).clip(0, 1)).mean() ** 2
        exposure = (rng.uniform(0.19, 0.33) / brightness) ** 0.75
        highlights = float(np.quantile(probe.colour.mean(0)[probe.label != c.SKY], 0.93))
        self.light = replace(self.light, exposure=float(min(exposure, 1.25 / highlights)))
        # At 640 pixels: about -0.5 to 1.5 as in UrbanLF-Syn, and at times up to -7 to 7.
        span = rng.uniform(1.3, 2.2)
        start_distance = rng.uniform(0.1, 0.35)
        if rng.random() < 0.2:
            span = math.exp(rng.uniform(math.log(3), math.log(14)))
            start_distance = rng.uniform(0.1, 0.55)
        baseline = span / 640 / self.rig.focal / float(np.quantile(probe.inverse_depth, 0.998))
        self.rig = replace(self.rig, baseline=baseline, far=-span * start_distance / 640)
