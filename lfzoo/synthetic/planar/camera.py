"""Textured rectangles in space, and the camera that projects them to layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lfzoo.ops.image import average_boxes, resize_pixels
from lfzoo.synthetic.planar.compose import Layer, crop_layer

Vector = NDArray[np.float64]
"""Metres: x to the right, y up, z along the street."""

UP = np.array([0.0, 1.0, 0.0])
_MIN_DEPTH = 0.6


@dataclass(frozen=True)
class Panel:
    """A parallelogram from its lower left corner, with a texture mirrored `repeat` times across."""

    origin: ArrayLike
    across: ArrayLike
    up: ArrayLike
    texture: Tensor
    """`[3, h, w]`, or `[4, h, w]` with alpha."""
    label: int | Tensor
    repeat: tuple[float, float] = (1, 1)
    alpha_threshold: float = 0.5


@dataclass(frozen=True)
class PlanarCamera:
    """A pinhole camera. `focal` is in image widths; angles are in radians."""

    position: Vector
    yaw: float
    pitch: float
    focal: float
    roll: float = 0.0

    @property
    def ahead(self) -> Vector:
        """The viewing direction, on the level."""
        return np.array([math.sin(self.yaw), 0, math.cos(self.yaw)])

    @property
    def right(self) -> Vector:
        return np.array([math.cos(self.yaw), 0, -math.sin(self.yaw)])

    def get_ground_point(self, lateral_offset: float, distance: float) -> Vector:
        """Return the ground point `distance` metres ahead, at an offset in image widths."""
        return (
            self.position + distance * (self.ahead + self.right * lateral_offset / self.focal)
        ) * (1 - UP)

    def _compute_projection_matrix(self, size: tuple[int, int]) -> Vector:
        forward = self.ahead * math.cos(self.pitch) + UP * math.sin(self.pitch)
        down = self.ahead * math.sin(self.pitch) - UP * math.cos(self.pitch)
        cos = math.cos(self.roll)
        sin = math.sin(self.roll)
        focal = self.focal * size[1]
        lens = np.array([[focal, 0, (size[1] - 1) / 2], [0, focal, (size[0] - 1) / 2], [0, 0, 1]])
        return lens @ [self.right * cos + down * sin, down * cos - self.right * sin, forward]

    def project_panels(self, panels: Sequence[Panel], size: tuple[int, int]) -> list[Layer]:
        """Return the panels as layers, far to near, whose disparity is their inverse depth."""
        projection_matrix = self._compute_projection_matrix(size)

        def get_sort_key(panel: Panel) -> float:
            # The ground and other huge panels go first, so that soft edges blend with them.
            extent = np.linalg.norm(np.cross(np.asarray(panel.across), np.asarray(panel.up)))
            return float(np.linalg.norm(np.asarray(panel.origin) - self.position)) + 1e4 * (
                extent > 400
            )

        return [
            layer
            for panel in sorted(panels, key=get_sort_key, reverse=True)
            for layer in _project_panel(panel, projection_matrix, self.position, size)
        ]


def _project_panel(
    panel: Panel, projection_matrix: Vector, camera_position: Vector, size: tuple[int, int]
) -> list[Layer]:
    to_image = (
        projection_matrix
        @ np.array([panel.across, panel.up, np.asarray(panel.origin) - camera_position]).T
    )
    corners = to_image @ np.array([[0, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]])
    if corners[2].max() < _MIN_DEPTH or abs(np.linalg.det(to_image)) < 1e-6:
        return []
    points = corners[:2] / corners[2].clip(min=1e-3)
    is_in_front = corners[2].min() > 0
    low = np.floor(points.min(1) if is_in_front else np.zeros(2)).clip(0, size[::-1]).astype(int)
    high = (
        np.ceil(points.max(1) + 1 if is_in_front else np.array(size[::-1]))
        .clip(0, size[::-1])
        .astype(int)
    )
    if (high <= low).any():
        return []

    texture = panel.texture
    has_alpha = len(texture) == 4
    if has_alpha:
        texture = torch.cat([texture[:3] * texture[3:], texture[3:]])
    if is_in_front:  # shrink a distant texture first, or it would flicker
        sides = np.linalg.norm(points[:, [3, 1]] - points[:, :1], axis=0) * 3 / panel.repeat[::-1]
        texture = resize_pixels(texture, np.clip(sides, 2, texture.shape[1:]).astype(int).tolist())

    supersampling = 2 if has_alpha else 1  # thin bars need more than one sample a pixel
    xs, ys = (
        (torch.arange(a * supersampling, b * supersampling) + 0.5) / supersampling - 0.5
        for a, b in zip(low, high, strict=True)
    )
    to_panel = np.linalg.inv(to_image).tolist()
    s, t, inverse_depth = (row[0] * xs + (row[1] * ys + row[2])[:, None] for row in to_panel)
    s, t = (value / inverse_depth.clamp(min=1e-6) for value in (s, t))
    inside = ((s - 0.5).abs() <= 0.5) & ((t - 0.5).abs() <= 0.5)
    inside &= (inverse_depth > 0) & (inverse_depth < 1 / _MIN_DEPTH)
    s = s.clamp_(0, 1) * panel.repeat[0]
    t = t.clamp_(0, 1) * panel.repeat[1]
    grid = torch.stack([s * 2 - 1, 1 - t * 2], dim=-1)[None]
    rgba = F.grid_sample(texture[None], grid, padding_mode="reflection", align_corners=False)
    rgba = average_boxes(
        (rgba if has_alpha else F.pad(rgba, [0, 0, 0, 0, 0, 1], value=1)) * inside, supersampling
    )[0]

    if isinstance(panel.label, Tensor):
        source = panel.label[None, None].float()
        coarse = grid[:, ::supersampling, ::supersampling]
        labels = F.grid_sample(source, coarse, "nearest", "border", align_corners=False)[
            0, 0
        ].byte()
    else:
        labels = torch.full(rgba.shape[1:], panel.label, dtype=torch.uint8)
    plane = (to_panel[2][2], to_panel[2][1], to_panel[2][0])
    return crop_layer(rgba, labels, (int(low[1]), int(low[0])), plane, panel.alpha_threshold)
