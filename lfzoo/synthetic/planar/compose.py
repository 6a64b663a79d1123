"""Composite planar layers into the views of a light field."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.classes import IGNORE
from lfzoo.ops.views import CENTRE, Offset, get_view_distance
from lfzoo.ops.warp import resample_along_directions

Plane = tuple[float, float, float]
"""(a, b, c): the disparity at pixel (y, x) of the centre view is a + b*y + c*x."""


@dataclass(frozen=True)
class Layer:
    """A cut-out on a plane, as the centre view would see it with nothing in front."""

    rgba: Tensor
    """`[4, h, w]`, colours multiplied by alpha."""
    labels: Tensor
    """uint8 `[h, w]`."""
    corner: tuple[int, int]
    plane: Plane
    alpha_threshold: float = 0.5
    """The alpha from which a pixel takes this layer's label and disparity."""

    def rescale_disparity(self, gain: float, shift: float) -> Layer:
        """Return this layer with disparity `gain * d + shift`."""
        a, b, c = self.plane
        return replace(self, plane=(a * gain + shift, b * gain, c * gain))


def compute_plane_disparity(plane: Plane, rows: range, columns: range) -> Tensor:
    """Return the disparity of `plane` over a window of the image."""
    ys, xs = torch.arange(rows.start, rows.stop), torch.arange(columns.start, columns.stop)
    return plane[0] + plane[1] * ys[:, None] + plane[2] * xs


def crop_layer(
    rgba: Tensor,
    labels: Tensor,
    corner: tuple[int, int],
    plane: Plane,
    alpha_threshold: float = 0.5,
) -> list[Layer]:
    """Return the layer without its transparent margins, or no layer if it is empty."""
    rows, columns = (rgba[3].amax(axis).nonzero() for axis in (1, 0))
    if not len(rows):
        return []
    top, left = int(rows[0]), int(columns[0])
    window = (slice(top, int(rows[-1]) + 1), slice(left, int(columns[-1]) + 1))
    position = (corner[0] + top, corner[1] + left)
    return [Layer(rgba[:, window[0], window[1]], labels[window], position, plane, alpha_threshold)]


class Canvas:
    """Views of a scene, built up by drawing layers. The first offset is the centre."""

    def __init__(self, size: tuple[int, int], offsets: Sequence[Offset] = (CENTRE,)) -> None:
        self.size = size
        self.offsets = torch.tensor(offsets, dtype=torch.float32)
        self.radius = max(map(get_view_distance, offsets))
        self.views = torch.zeros(len(offsets), 3, *size)
        self.labels = torch.full(size, IGNORE, dtype=torch.uint8)
        self.disparity = torch.zeros(size)

    def draw(self, layers: Sequence[Layer]) -> Canvas:
        """Draw `layers` over the canvas, with a depth test among them."""
        depth_buffer = torch.full((len(self.offsets), *self.size), -math.inf)
        for layer in layers:
            self._draw_layer(layer, depth_buffer)
        return self

    def _draw_layer(self, layer: Layer, depth_buffer: Tensor) -> None:
        (top, left) = layer.corner
        (height, width) = layer.labels.shape
        layer_disparity = compute_plane_disparity(
            layer.plane, range(top, top + height), range(left, left + width)
        )
        margin = (
            math.ceil(float((layer_disparity * (layer.rgba[3] > 0)).abs().max()) * self.radius) + 1
        )
        rows = range(max(0, top - margin), min(self.size[0], top + height + margin))
        columns = range(max(0, left - margin), min(self.size[1], left + width + margin))
        margins = (left - columns.start, columns.stop - left - width)
        margins += (top - rows.start, rows.stop - top - height)  # type: ignore[assignment]
        window = (..., slice(rows.start, rows.stop), slice(columns.start, columns.stop))

        # Pixel q of the view at offset o shows the plane's point with disparity d(q) / (1 - g.o).
        disparity = compute_plane_disparity(layer.plane, rows, columns)
        foreshortening = 1 / (1 - self.offsets @ torch.tensor(layer.plane[1:]).float()).clamp(
            min=0.2
        )
        rgba = F.pad(layer.rgba, margins)[None]
        if self.radius:
            copies = rgba.expand(len(self.offsets), -1, -1, -1)[None]
            rgba = resample_along_directions(
                copies, -disparity[None], self.offsets * foreshortening[:, None]
            )[0]
        view_disparity = disparity * foreshortening[:, None, None]
        rgba = rgba * (view_disparity >= depth_buffer[window] - 1e-5)[:, None]
        self.views[window].mul_(1 - rgba[:, 3:]).add_(rgba[:, :3])
        solid = rgba[:, 3] > layer.alpha_threshold
        depth_buffer[window] = view_disparity.where(solid, depth_buffer[window])
        self.labels[window] = F.pad(layer.labels, margins).where(solid[0], self.labels[window])
        self.disparity[window] = disparity.where(solid[0], self.disparity[window])
