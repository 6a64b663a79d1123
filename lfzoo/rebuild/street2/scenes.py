"""The fixed training scenes: windows of rendered streets with their views, and photos."""

import functools
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lfzoo.models.lf_prism import matching
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.exposure import correct_dark_views
from lfzoo.ops.views import Views, list_star_offsets, to_uint8
from lfzoo.rebuild.features import CachedScenes
from lfzoo.rebuild.samples import CROP_SIZE, CropCategory
from lfzoo.rebuild.sampling import PhotoSampler
from lfzoo.synthetic.raytraced.degrade import Degradation
from lfzoo.synthetic.raytraced.street import Street
from lfzoo.weights.state_dict import State

COUNTS = {"photos": 2500, "complete": 1400, "closeups": 800, "streets": 1200, "stars": 300}
"""A star is a street with all the views on its eight rays. A kind's place here seeds its scenes."""
STAR = tuple(list_star_offsets([1, 2, 3, 4]))
_STREETS = {"streets": (0, 2), "stars": (10**6, 1)}
"""The seed of a kind's first street, and the windows that it cuts from each."""
_MOST_MOVEMENT = 12
"""In pixels, from the farthest point to the nearest: beyond it, a model takes an inner circle."""


def open_caches(
    work_directory: Path, scale: float, counts: dict[str, int] = COUNTS
) -> dict[str, CachedScenes]:
    """A cache for the first scenes of each kind, `scale` times as many as `counts` says."""
    return {
        kind: CachedScenes(work_directory / kind, max(2, round(n * scale)))
        for kind, n in counts.items()
    }


def _random(kind: str, index: int) -> np.random.Generator:
    return np.random.default_rng([2, list(COUNTS).index(kind), index])


def photo_scene(kind: CropCategory, index: int) -> State:
    """A crop of a photo, with its open labels."""
    rng, named = _random(kind.name, index), -1 if kind.name == "photos" else index
    image, labels = kind.sampler.sample_crop(
        CROP_SIZE, rng, named, kind.class_weights, kind.zoom_multiplier
    )
    return {"picture": to_uint8(image), "labels": labels}


@functools.lru_cache(maxsize=1)
def _street(seed: int, texture_source: PhotoSampler) -> Street:
    return Street("train", seed, texture_source)


def street_scene(kind: str, texture_source: PhotoSampler, index: int) -> State:
    """A window of a street as a real camera would take it. Disparity is in pixels of movement."""
    rng, (first, windows) = _random(kind, index), _STREETS[kind]
    street = _street(first + index // windows, texture_source)
    width = round(math.exp(rng.uniform(math.log(450), math.log(900))))
    size = (width * 3 // 4, width)
    top = round((size[0] - CROP_SIZE) * rng.beta(1.5, 1))
    left = round((width - CROP_SIZE) * (index % windows + rng.random()) / windows)

    sketch = street.render(size=(48, 64)).disparity * width / 64
    widest = int(_MOST_MOVEMENT / float(sketch.quantile(0.99) - sketch.min()))
    radius = max(1, min(widest, int(rng.choice([4, 3, 2, 1], p=[0.62, 0.1, 0.18, 0.1]))))
    offsets = STAR if kind == "stars" else tuple(matching.list_circle_offsets(radius))
    rendered = street.render(offsets, size, window=(top, left, CROP_SIZE, CROP_SIZE))
    camera = Degradation.random(rng) if rng.random() < 0.7 else Degradation()
    views = Views(camera(rendered.pixels, offsets, seed=index)[None], offsets)
    scene = {
        "picture": views.centre[0],
        "labels": rendered.labels[0],
        "disparity": (rendered.disparity[0] * radius).half(),
        **_circle(views, radius),
    }
    return scene | _star(views, rendered.disparity[0]) if kind == "stars" else scene


def _circle(views: Views, radius: int) -> State:
    """What LF-Prism reads."""
    unit = Views(views.take(matching.list_circle_offsets(radius)), matching.UNIT_CIRCLE)
    rough = matching.estimate_coarse_disparity(unit, views.size)
    # The sweep evens out exposure on whole views; a training window is too small to measure it.
    gain = matching.create_circle(unit, torch.ones(1, 8), torch.ones(1, 1, 1, 1), rough).gain
    return {"views": to_uint8(unit.pixels / 255 * gain)[0, 1:], "rough": rough[0, 0].half()}


def _star(views: Views, true_disparity: Tensor) -> State:
    """What `predict` would give the papers' models. Here disparity is per view step."""
    estimate = estimate_disparity(views.among(list_star_offsets([1, 2, 3])), align=False)[0]
    pixels = correct_dark_views(views).pixels[0]
    return {"star": pixels, "estimate": estimate.half(), "truth": true_disparity.half()}
