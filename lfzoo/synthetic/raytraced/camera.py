"""A grid of parallel pinhole cameras, their rays, and the daylight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lfzoo.ops.views import CENTRE, Offset
from lfzoo.synthetic.raytraced.geometry import Array, Y, create_yaw_rotation, normalise_vectors

Window = tuple[int, int, int, int]
"""Top, left, height and width, in pixels."""


@dataclass(frozen=True)
class CameraArray:
    """A point at depth z has disparity `focal * baseline / z + far`, in image widths."""

    position: Array
    yaw: float
    pitch: float
    roll: float
    focal: float
    """In image widths."""
    baseline: float = 0.0
    """Metres per view step."""
    far: float = 0.0
    """The disparity of the sky, which shifting each sensor gives."""

    @property
    def axes(self) -> Array:
        """Right, down and forward, as rows."""
        right, _, ahead = create_yaw_rotation(self.yaw).T
        forward = ahead * math.cos(self.pitch) + Y * math.sin(self.pitch)
        down = ahead * math.sin(self.pitch) - Y * math.cos(self.pitch)
        cos, sin = math.cos(self.roll), math.sin(self.roll)
        return np.array([right * cos + down * sin, down * cos - right * sin, forward])


@dataclass(frozen=True)
class Rays:
    """The rays through a window of some views."""

    rig: CameraArray
    size: tuple[int, int]
    """A full view's height and width."""
    window: Window
    offsets: Sequence[Offset] = (CENTRE,)
    pattern: Sequence[Sequence[float]] = ((0, 0),)
    """Where in each pixel to sample, down and right from its centre."""
    pixel_indices: NDArray[np.integer] | None = None
    """Only these pixels, as indices into the flattened windows."""


@dataclass(frozen=True)
class Daylight:
    """Sun and sky. Colours are linear."""

    towards_sun: Array
    sun: Array
    ambient: Array
    zenith: Array
    horizon: Array
    cloud_cover: float
    cloud_shift: float
    haze: float
    """The fraction of light lost per metre."""
    exposure: float = 1.0


def sample_daylight(rng: np.random.Generator) -> Daylight:
    """Return a clear, cloudy or overcast sky, from morning to evening."""
    height = rng.uniform(0.45, 1.35)
    bearing = rng.uniform(0, 2 * math.pi)
    overcast = rng.random() < 0.3
    warmth = rng.uniform(0, 0.25) / (height + 0.3)
    blue = np.array([0.16, 0.33, 0.8]) * np.exp(rng.normal(0, [0.1, 0.05, 0.05]))
    grey = np.array([0.8, 0.84, 0.9]) * rng.uniform(0.8, 1.25)
    milky = rng.uniform(0.7, 1) if overcast else rng.uniform(0, 0.6) ** 2
    return Daylight(
        towards_sun=normalise_vectors(
            create_yaw_rotation(bearing) @ [0, math.sin(height), math.cos(height)]
        ),
        sun=np.array([1, 1 - 0.4 * warmth, 1 - warmth])
        * (rng.uniform(0, 0.35) if overcast else rng.uniform(1.1, 2.2)),
        ambient=np.array([0.95, 0.97, 1] if overcast else [0.87, 0.93, 1.03])
        * (1.05 if overcast else rng.uniform(0.45, 0.8)),
        zenith=blue + (grey - blue) * milky,
        horizon=blue + (grey - blue) * rng.uniform(max(0.6, milky), 1),
        cloud_cover=rng.uniform(-0.3, 0.8),
        cloud_shift=rng.random(),
        haze=math.exp(rng.uniform(-9.5, -6.7)),
    )
