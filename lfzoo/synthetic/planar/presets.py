"""Complete simulated scenes: a street of planar panels, and camouflage."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from lfzoo.io.atomic import write_directory
from lfzoo.ops.views import CENTRE, Offset, get_view_distance, list_grid_offsets, to_uint8
from lfzoo.synthetic.planar.camera import Panel, PlanarCamera
from lfzoo.synthetic.planar.compose import Canvas, Layer, crop_layer
from lfzoo.synthetic.planar.materials import TextureFactory
from lfzoo.synthetic.planar.street import build_street


@dataclass(frozen=True)
class SimulatedScene:
    """A light field with the exact labels and disparity of its centre view."""

    lf: Tensor
    """uint8 `[U, V, 3, H, W]`."""
    labels: Tensor
    """int64 `[H, W]`."""
    disparity: Tensor
    """float32 `[H, W]`."""

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `<row>_<col>.png` views, `label.png` (class indices) and `disparity.npy`.

        Args:
            folder: The directory. A scene that was saved there earlier is replaced.
            overwrite: Whether to also replace files that lfzoo did not write.
        """

        with write_directory(folder, "scene", overwrite=overwrite) as staging_directory:
            for row, column in np.ndindex(*self.lf.shape[:2]):
                view = to_pil_image(self.lf[row, column])
                view.save(staging_directory / f"{row + 1}_{column + 1}.png", compress_level=1)
            Image.fromarray(self.labels.byte().numpy()).save(staging_directory / "label.png")
            np.save(staging_directory / "disparity.npy", self.disparity.numpy())


def compose_scene(
    layers: list[Layer],
    size: tuple[int, int],
    grid: tuple[int, int],
) -> SimulatedScene:
    """Draw `layers` in every view of `grid`."""
    offsets = list_grid_offsets(grid)
    views: dict[Offset, Tensor] = {}
    others = sorted(offsets, key=get_view_distance)[1:]
    for start in range(0, max(1, len(others)), 16):  # chunks fit in the CPU cache
        group = [CENTRE, *others[start : start + 16]]
        canvas = Canvas(size, group).draw(layers)
        views |= dict(zip(group, to_uint8(canvas.views), strict=True))
    lf = torch.stack([views[offset] for offset in offsets]).unflatten(0, grid)
    return SimulatedScene(lf, canvas.labels.long(), canvas.disparity)


def project_layers(
    panels: list[Panel],
    camera: PlanarCamera,
    size: tuple[int, int],
    disparity_span: float,
    min_disparity: float,
) -> list[Layer]:
    """Project `panels`, with `min_disparity` at infinity and the given span to the nearest."""
    layers = camera.project_panels(panels, size)
    max_inverse_depth = max(float(Canvas(size).draw(layers).disparity.max()), 1e-3)
    return [
        layer.rescale_disparity(disparity_span / max_inverse_depth, min_disparity)
        for layer in layers
    ]


def render_street(
    seed: int = 0, size: tuple[int, int] = (480, 640), grid: tuple[int, int] = (9, 9)
) -> SimulatedScene:
    """Render a simulated street of planar panels, labelled with UrbanLF's classes.

    Args:
        seed: The street's seed.
        size: A view's height and width.
        grid: The rows and columns of views.

    Returns:
        The light field, with the exact labels and disparity of its centre view.
    """
    panels, camera = build_street(TextureFactory(np.random.default_rng(seed)))
    disparity_span = max(1.0, 2 * size[1] / 640)
    return compose_scene(
        project_layers(panels, camera, size, disparity_span, -disparity_span / 4), size, grid
    )


def render_camouflage(
    seed: int = 0, size: tuple[int, int] = (96, 96), grid: tuple[int, int] = (9, 9)
) -> SimulatedScene:
    """Render a shape (class 1) before a wall (class 0), both with the wall's texture.

    The centre view is the unbroken texture, so only parallax shows the shape.

    Args:
        seed: The seed of the shape and the texture.
        size: A view's height and width.
        grid: The rows and columns of views.

    Returns:
        The light field, with the exact labels and disparity of its centre view.
    """
    materials = TextureFactory(np.random.default_rng(seed))
    rng = materials.rng
    (height, width) = size
    cell_counts = (max(size) // 12, max(size) // 5, max(size) // 2)
    texture = torch.cat(
        [0.5 + 0.2 * materials.sample_noise(size, cell_counts) for _ in range(3)]
    ).clamp(0, 1)
    opaque = torch.cat([texture, torch.ones(1, *size)])
    y, x, tall, wide = *rng.uniform(0.2, 0.8, 2), *rng.uniform(0.22, 0.38, 2)
    ys, xs = (torch.arange(height) / height - y) / tall, (torch.arange(width) / width - x) / wide
    shape = ys[:, None] ** 2 + xs**2 + 0.25 * materials.sample_noise(size, (4,))[0] < 1
    wall_disparity = rng.uniform(-0.5, 0)
    layers = crop_layer(opaque, torch.zeros_like(shape).byte(), (0, 0), (wall_disparity, 0, 0))
    layers += crop_layer(
        opaque * shape, shape.byte(), (0, 0), (wall_disparity + rng.uniform(0.8, 1.3), 0, 0)
    )
    return compose_scene(layers, size, grid)
