"""LF-Prism's batches: a window of each scene, with a random part of its views."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lfzoo.core import LightFieldModel
from lfzoo.models.lf_prism import matching
from lfzoo.models.lf_prism.guide import CELL_SIZE
from lfzoo.ops.image import resize, resize_nearest
from lfzoo.ops.views import to_float
from lfzoo.rebuild.features import drop_channels, select_feature_dtype
from lfzoo.rebuild.street2.draw import Caches, draw_scenes, targets
from lfzoo.rebuild.street2.objective import Batch

WINDOW = 14
"""The side of a window, in cells."""
_RIGS = {
    (): 0.2,
    (0, 1, 2, 3, 4, 5, 6, 7): 0.53,
    (1, 3, 5, 7): 0.13,
    (0, 2, 4, 6): 0.04,
    (0, 4): 0.04,
    (2, 3, 4): 0.02,
    (0, 6, 7): 0.02,
    (0,): 0.01,
    (4,): 0.01,
}
"""Which rays have a view, and how often."""


def _sample_edge_window(labels: Tensor, rng: np.random.Generator) -> tuple[int, int]:
    """The corner, in cells, of a window around an edge; rare classes get more turns."""
    at_edge = (labels[1:, 1:] != labels[:-1, 1:]) | (labels[1:, 1:] != labels[1:, :-1])
    positions, middle = at_edge.nonzero().numpy(), rng.integers(len(labels), size=2)
    if len(positions) and rng.random() < 0.9:
        classes = labels[1:, 1:][at_edge].numpy()
        weights = np.bincount(classes)[classes] ** -0.5
        middle = rng.choice(positions, p=weights / weights.sum())
    y, x = (middle - rng.integers(2, WINDOW - 2, 2)).clip(0, len(labels) - WINDOW)
    return int(y), int(x)


def _cut(maps: Tensor, corner: tuple[int, int], margin: int = 0) -> Tensor:
    """A window of `[..., H, W]`, with a margin that repeats the picture's border."""
    for axis, start in zip((-2, -1), corner, strict=True):
        positions = torch.arange(start * CELL_SIZE - margin, (start + WINDOW) * CELL_SIZE + margin)
        maps = maps.index_select(axis, positions.clamp(0, maps.shape[axis] - 1))
    return maps


def _circle(
    scene: dict[str, Tensor], corner: tuple[int, int], rng: np.random.Generator
) -> tuple[Tensor, ...]:
    """A window's pixels, usable rays, and its rough, smooth and true disparity."""
    if "views" in scene:
        pixels = torch.cat([_cut(scene[part], corner, CELL_SIZE) for part in ("centre", "views")])
        rough, size = scene["rough"].float()[None, None], scene["disparity"].shape
        depths = [resize(maps, size)[0, 0] for maps in (rough, matching.smooth_surface(rough))]
        depth = _cut(torch.stack([*depths, scene["disparity"].float()]), corner, CELL_SIZE)
        rays = list(_RIGS)[rng.choice(len(_RIGS), p=list(_RIGS.values()))]
    else:  # a photo is a scene without views, or so distant that they are all alike
        pixels = _cut(scene["centre"], corner, CELL_SIZE).expand(9, -1, -1, -1)
        depth = torch.zeros(3, *pixels.shape[2:])
        rays = tuple(range(8)) if rng.random() < 0.2 else ()
    depth[1] += rng.normal(0, 0.4)
    if rng.random() < 0.2:  # a grid that runs backwards
        pixels, depth = pixels[[0, 5, 6, 7, 8, 1, 2, 3, 4]], -depth
    pixels = to_float(pixels if rng.random() < 0.8 else pixels[:, rng.permutation(3).tolist()])
    if rays and ("views" not in scene or rng.random() < 0.25):
        generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
        noise = torch.randn(9, 1, *pixels.shape[2:], generator=generator)
        pixels = pixels + noise * rng.uniform(0.002, 0.015)
    return pixels, torch.tensor([float(ray in rays) for ray in range(8)]), *depth[:, None]


def draw_batch(
    scene_caches: Caches,
    model: LightFieldModel,
    street_count: int,
    photo_count: int,
    rng: np.random.Generator,
    opened: bool = False,
) -> Batch:
    """So many rendered streets, then so many photos; if `opened`, with their bikes' gaps open."""
    dtype, samples, corners = select_feature_dtype(model.device), [], []
    for cache, index in draw_scenes(scene_caches, street_count, photo_count, rng, opened):
        scene = cache.read_stage("centre", index)
        scene["centre"] = scene["picture"][None]
        labels, teacher = targets(cache, index, opened)
        features = drop_channels(cache.load_features(model.backbone, index), rng)
        cells = resize_nearest(labels, teacher.shape[1:])
        corners.append(corner := _sample_edge_window(cells, rng))
        scene_tensors = features, cells, teacher
        samples.append((*scene_tensors, _cut(labels, corner), *_circle(scene, corner, rng)))
    features, cells, teacher, labels, pixels, usable, rough, surface, true_disparity = (
        torch.stack(part).to(model.device) for part in zip(*samples, strict=True)
    )

    ones = pixels.new_ones(len(pixels), 1, 1, 1)
    circle = matching.Circle(
        pixels, ones[:, None].expand(-1, 9, 3, 1, 1), usable, rough, surface, ones
    )
    seen = usable.any(1)
    costs = pixels.new_zeros(len(pixels), matching.COST_CHANNELS, *pixels.shape[-2:], dtype=dtype)
    if seen.any():
        selected = replace(circle, **{name: part[seen] for name, part in vars(circle).items()})
        costs[seen] = matching.compute_matching_costs(selected, dtype)
    inside = (..., slice(CELL_SIZE, -CELL_SIZE), slice(CELL_SIZE, -CELL_SIZE))
    return Batch(
        features.permute(0, 3, 1, 2),
        cells,
        teacher,
        corners,
        pixels[:, 0][inside],
        costs[inside],
        labels,
        (true_disparity - surface)[:, 0][inside].where(seen[:, None, None], torch.nan),
        torch.arange(street_count + photo_count, device=model.device) >= street_count,
    )
