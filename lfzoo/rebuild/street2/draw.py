"""Which cached scenes a training step takes, and what is known of their classes."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.core import LightFieldModel
from lfzoo.models.lf_prism.guide import CELL_SIZE
from lfzoo.ops.image import resize
from lfzoo.rebuild.features import CachedScenes, drop_channels
from lfzoo.rebuild.photos import CLASS_COUNT

Caches = dict[str, CachedScenes]
Scene = tuple[CachedScenes, int]

PHOTO_SHARES = {"photos": 0.42, "complete": 0.33, "closeups": 0.25}
_MORE_GAPS = 0.2
"""How often a photo is chosen for its bikes' gaps, which are rare."""


def _any_street(scene_caches: Caches, rng: np.random.Generator) -> Scene:
    streets, stars = scene_caches["streets"], scene_caches.get("stars")
    index = int(rng.integers(streets.count + (stars.count if stars else 0)))
    return (stars, index - streets.count) if stars and index >= streets.count else (streets, index)


def _with_gaps(cache: CachedScenes, rng: np.random.Generator) -> int:
    drawn = rng.integers(cache.count, size=20).tolist()
    return int(max(drawn, key=lambda index: int(cache.read_stage("opened", index)["opened"])))


def draw_scenes(
    scene_caches: Caches,
    street_count: int,
    photo_count: int,
    rng: np.random.Generator,
    opened: bool = False,
) -> Iterator[Scene]:
    """So many rendered streets, then so many photos; if `opened`, more of them with gaps."""
    kinds = rng.choice(list(PHOTO_SHARES), photo_count, p=list(PHOTO_SHARES.values())).tolist()
    for _ in range(street_count):
        yield _any_street(scene_caches, rng)
    for kind in kinds:
        index = int(rng.integers(scene_caches[kind].count))
        if opened and kind == "photos" and rng.random() < _MORE_GAPS:
            index = _with_gaps(scene_caches[kind], rng)
        yield scene_caches[kind], index


def targets(cache: CachedScenes, index: int, opened: bool = False) -> tuple[Tensor, Tensor]:
    """Labels `[H, W]`, and for each cell the teacher's opinion, or in a street the true shares."""
    scene = cache.read_stage("centre", index)
    labels = scene["labels"]
    if "views" in scene:
        some = F.one_hot(labels[1::2, 1::2].long(), CLASS_COUNT).permute(2, 0, 1).float()
        return labels, F.avg_pool2d(some, CELL_SIZE // 2)
    teacher_output = cache.read_stage("opened" if opened else "teacher", index)
    grid = [side // CELL_SIZE for side in labels.shape]
    return teacher_output.get("labels", labels), resize(
        teacher_output["probabilities"].float()[None], grid
    )[0]


def stacked_targets(
    scenes: list[Scene], device: torch.device, opened: bool = False
) -> tuple[Tensor, Tensor]:
    """`targets` of several scenes."""
    labels, teacher = zip(*(targets(*scene, opened) for scene in scenes), strict=True)
    return torch.stack(labels).to(device), torch.stack(teacher).to(device)


def stacked_features(
    scenes: list[Scene], model: LightFieldModel, rng: np.random.Generator
) -> Tensor:
    """The centre views' features `[B, C, h, w]`, each without some of its channels."""
    each = [cache.load_features(model.backbone, index) for cache, index in scenes]
    return torch.stack([drop_channels(features, rng) for features in each]).permute(0, 3, 1, 2)
