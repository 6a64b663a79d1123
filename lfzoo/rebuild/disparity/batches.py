"""Training batches for the disparity network, synthesised on the training device."""

import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from lfzoo.ops.disparity.matching import rank_offsets
from lfzoo.ops.views import CENTRE, Offset, Views, list_star_offsets
from lfzoo.rebuild.disparity.streets import STREET_OFFSETS, load_streets
from lfzoo.synthetic.surfaces import layouts
from lfzoo.synthetic.surfaces.camera import degrade_views
from lfzoo.synthetic.surfaces.renderer import render_scenes

# Each pass reads at most half of a 9x9 grid's 32 views, so the halves are rendered separately.
_STAR = rank_offsets(list_star_offsets([1, 2, 3, 4]))
_RIG_WEIGHTS: dict[tuple[Offset, ...], float] = {
    (CENTRE, *_STAR[:16]): 34,
    (CENTRE, *_STAR[16:]): 10,
    tuple(list_star_offsets([1, 2])): 5,
    tuple(list_star_offsets([1])): 15,
    (CENTRE, (0, 1), (0, -1), (1, 0), (-1, 0)): 3,
    (CENTRE, (1, 1), (1, -1), (-1, 1), (-1, -1)): 3,
    (CENTRE, (0, 1), (1, 0), (1, 1)): 1.5,
    (CENTRE, (0, -1), (-1, 0), (-1, -1)): 1.5,
    (CENTRE, *((0, step) for step in range(-4, 5) if step)): 4,
    (CENTRE, *((step, 0) for step in range(-2, 3) if step)): 1.5,
    (CENTRE, (0, 1)): 9,
    (CENTRE, (1, 0)): 1,
    (CENTRE, (-1, 0)): 1,
}
_STEPS_PER_RENDERING = 5
_REPLAY_BATCH_COUNT = 300
_RAY_TRACED_FRACTION = 0.15

BatchShape = tuple[int, int]
"""The number of scenes, and a view's height: a multiple of 24 up to 144."""


class Batch(NamedTuple):
    """Views, and the disparity `[B, H, W]` of their centre view."""

    views: Views
    disparity: Tensor


def _get_view_size(offsets: Sequence[Offset], height: int) -> tuple[int, int]:
    """Pairs are wider, for their larger disparity."""
    return height, 2 * height if len(offsets) == 2 else height * 4 // 3


def render_batch(
    rng: Random, offsets: Sequence[Offset], batch_size: int, height: int, device: torch.device
) -> Batch:
    """Render random clean scenes for one rig.

    Args:
        rng: Samples the layouts. Torch's generator samples the textures.
        offsets: The rig, starting with the centre.
        batch_size: The number of scenes.
        height: A view's height, a multiple of 24.
        device: Where to render.

    Returns:
        uint8 views and their disparity.
    """
    is_pair = len(offsets) == 2
    size = _get_view_size(offsets, height)
    limit = size[1] / 4
    scenes = []
    for _ in range(batch_size):
        typical_span = min(45 if is_pair else 13, limit / 2)
        span = math.exp(rng.triangular(0, math.log(0.9 * limit), math.log(typical_span)))
        far = -span * rng.random()
        if rng.random() < (0.65 if is_pair else 0.1):  # parallel cameras
            far = rng.uniform(0, 0.05 * span)
        elif rng.random() < 0.15:
            far = rng.uniform(-limit, limit - span) * rng.random()
        samplers = [layouts.sample_layers, layouts.sample_close_up, layouts.sample_street]
        (sample_scene,) = rng.choices(samplers, [3, 2, 5] if is_pair else [3.5, 3.3, 3.2])
        scenes.append(sample_scene(rng, size, far, span))

    # Misalignment along a view's offset is indistinguishable from disparity, so it is across it.
    normals = [
        [dv / (math.hypot(du, dv) or 1), -du / (math.hypot(du, dv) or 1)] for du, dv in offsets
    ]
    deviations = [
        layouts.sample_log_uniform(rng, 0.04, 0.5) * (rng.random() < (0.5 if is_pair else 0.12))
        for _ in scenes
    ]
    errors = torch.randn(batch_size, len(offsets), 1) * torch.tensor(deviations)[:, None, None]
    misalignment = (errors * torch.tensor(normals)).to(device)
    pixels, disparity = render_scenes(scenes, offsets, size, misalignment)
    return Batch(Views(pixels, offsets), disparity)


class BatchSampler:
    """Mixes ray-traced streets with rendered batches, each of which it reuses a few times.

    Args:
        street_directory: The output of `render_streets`.
        batch_shapes: Each batch has one of these, at random.
        device: The device of the batches.
    """

    def __init__(
        self, street_directory: Path, batch_shapes: Sequence[BatchShape], device: torch.device
    ) -> None:
        self.batch_shapes, self.device = batch_shapes, device
        pixels, disparity = load_streets(street_directory)
        self.streets = Batch(Views(pixels.to(device), STREET_OFFSETS), disparity.to(device))
        self.replay_buffer: deque[Batch] = deque(maxlen=_REPLAY_BATCH_COUNT)

    def sample_batch(self, step: int, rng: Random) -> Batch:
        """Return the degraded batch of one training step."""
        batch_size, height = rng.choice(self.batch_shapes)
        if step % _STEPS_PER_RENDERING == 0 or len(self.replay_buffer) < 20:
            (offsets,) = rng.choices(list(_RIG_WEIGHTS), list(_RIG_WEIGHTS.values()))
            self.replay_buffer.append(render_batch(rng, offsets, batch_size, height, self.device))
            views, disparity = self.replay_buffer[-1]
        elif rng.random() < _RAY_TRACED_FRACTION:
            views, disparity = self._crop_streets(rng, batch_size, height)
        else:
            views, disparity = rng.choice(self.replay_buffer)
            if rng.random() < 0.3:
                views = views.map(lambda pixels: pixels.roll(rng.choice([1, 2]), dims=2))
        if rng.random() < 0.1:
            views, disparity = views.flip(-2), disparity.flip(-2)
        if rng.random() < 0.4:
            views, disparity = views.flip(-1), disparity.flip(-1)
        severity = 0.7 if len(views.offsets) == 2 else 0.22
        pixels = degrade_views(views.pixels, rng, severity)
        # Blank scenes and unrelated views teach the confidence.
        if rng.random() < 0.012:
            pixels[0] = rng.choice([0, 255, rng.randrange(256)])
            disparity = torch.cat([torch.zeros_like(disparity[:1]), disparity[1:]])
        elif rng.random() < 0.012:
            pixels[0, 0] = pixels[0, 0].flip(-2, -1)
        return Batch(Views(pixels, views.offsets), disparity)

    def _crop_streets(self, rng: Random, batch_size: int, height: int) -> Batch:
        offsets = rng.choice([STREET_OFFSETS] * 4 + [STREET_OFFSETS[:9]])
        height, width = _get_view_size(offsets, height)
        views, disparities = self.streets
        pixels, disparity = [], []
        for _ in range(batch_size):
            index = rng.randrange(len(disparities))
            top, left = (
                rng.randint(0, views.size[0] - height),
                rng.randint(0, views.size[1] - width),
            )
            window = (..., slice(top, top + height), slice(left, left + width))
            pixels.append(views.pixels[index, : len(offsets)][window])
            disparity.append(disparities[index][window])
        return Batch(Views(torch.stack(pixels), offsets), torch.stack(disparity))
