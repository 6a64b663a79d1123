"""A labelled view and its disparity as a PLY point cloud."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.ops.image import split_into_chunks
from lfzoo.results.visualisation import compute_disparity_bounds

_POINT_DTYPE = np.dtype(
    [(name, "<f4") for name in "xyz"]
    + [(name, "u1") for name in ("red", "green", "blue", "label")]
    + [("disparity", "<f4")]
)
_DEFAULT_DEPTH_RANGE = (1.0, 5.0)
_MAX_DEPTH_RATIO = 1000  # to the nearest depth; it limits the depth of the sky


@dataclass(frozen=True)
class Camera:
    """Converts disparity `d` to depth: `1 / (d / (focal_length * baseline) + 1 / focus)`."""

    focal_length: float
    """In pixels."""
    baseline: float
    """Between neighbouring views, in the unit of the output points."""
    focus: float = math.inf
    """The depth at which disparity is zero; infinite for cameras with parallel axes."""

    def __post_init__(self) -> None:
        is_positive = self.focal_length > 0 and self.baseline > 0 and self.focus > 0
        if not (is_positive and math.isfinite(self.focal_length * self.baseline)):
            raise LFZooValueError(
                f"focal_length and baseline must be positive and finite, and focus must be "
                f"positive, got {self}"
            )


def _fit_inverse_depth(disparity: Tensor, camera: Camera | None) -> tuple[float, float, float]:
    """Return the slope and offset of inverse depth against disparity, and its minimum."""
    low, high = compute_disparity_bounds(disparity)
    if camera:
        slope = 1 / float(camera.focal_length * camera.baseline)
        offset = 1 / float(camera.focus)
        return slope, offset, max(slope * high + offset, slope) / _MAX_DEPTH_RATIO
    # Any affine map preserves planes. The minimum range prevents amplifying noise.
    near, far = _DEFAULT_DEPTH_RANGE
    slope = (1 / near - 1 / far) / max(high - low, 0.5)
    return slope, 1 / far - slope * low, 0.5 / far


def write_point_cloud(
    path: Path,
    colours: Tensor,
    labels: Tensor,
    disparity: Tensor,
    class_names: Sequence[str],
    camera: Camera | None = None,
) -> None:
    """Write a binary PLY with a point for each pixel, row by row.

    The camera is at the origin and looks along -z, with y up, as viewers expect.

    Args:
        path: The destination.
        colours: uint8 `[3, H, W]`.
        labels: `[H, W]`.
        disparity: float32 `[H, W]`.
        class_names: Listed in the header.
        camera: Without it, the depth order is correct, but the scale is arbitrary.
    """
    height, width = labels.shape
    focal_length = float(camera.focal_length) if camera else max(height, width)
    slope, offset, min_inverse_depth = _fit_inverse_depth(disparity, camera)
    # As JSON, a name can neither break its line nor end the header.
    names = [json.dumps(name[:80]).replace("end_h", r"end\u005fh") for name in class_names]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment label {index} {name}" for index, name in enumerate(names)),
        f"element vertex {height * width}",
        *(
            f"property {'uchar' if _POINT_DTYPE[name] == np.uint8 else 'float'} {name}"
            for name in _POINT_DTYPE.names or ()
        ),
        "end_header\n",
    ]
    right = (np.arange(width) - (width - 1) / 2) / focal_length
    up = ((height - 1) / 2 - np.arange(height)[:, None]) / focal_length
    with path.open("wb") as stream:
        stream.write("\n".join(header).encode("ascii"))
        for rows in split_into_chunks(height, width, labels):
            values = disparity[rows].numpy()
            depth = 1 / np.maximum(slope * values + offset, min_inverse_depth)
            fields = [right * depth, up[rows] * depth, -depth, *colours[:, rows].numpy()]
            stream.write(
                np.rec.fromarrays([*fields, labels[rows].numpy(), values], _POINT_DTYPE).data
            )
