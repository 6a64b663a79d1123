"""Open the gaps in the photos' bikes, whose outlines take in what shows through wheels and frames.

Otherwise a model learns that rendered bikes have gaps and real ones do not. A linear probe that
knows bikes from rendered streets alone finds those gaps.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo import classes as c
from lfzoo.ops.image import dilate_maps, resize, resize_nearest
from lfzoo.rebuild.features import CachedScenes, convert_from_float8
from lfzoo.rebuild.photos import CLASS_COUNT, to_class_indices
from lfzoo.rebuild.street2.draw import PHOTO_SHARES
from lfzoo.weights.state_dict import State

_BEHIND = [c.BUILDING, c.ROAD, c.SIDEWALK, c.VEGETATION, c.SKY]
_ENOUGH = 0.35
"""How likely those classes must be together. The probe leans towards bike, as patches do."""
_RIM = 7
"""So many pixels inside an outline stay bike: they are its tyres, or all of a distant one."""
_SCENES, _STEPS, _BATCH, _RATE = 700, 300, 512, 2e-3


def _labelled_patches(
    scene_caches: dict[str, CachedScenes], backbone: str
) -> tuple[Tensor, Tensor]:
    """A sample of features `[N, C]` and their classes, with many rendered bikes and no real one."""
    patches, classes = [], []
    for kind in (*PHOTO_SHARES, "streets"):
        cache = scene_caches[kind]
        for index in range(min(cache.count, _SCENES)):
            features = cache.read_stage(backbone, index)["features"]
            labels = to_class_indices(cache.read_stage("centre", index)["labels"])
            labels = resize_nearest(labels, features.shape[:2])
            chance = torch.where(labels == c.BIKE, 0.3 * (kind == "streets"), 0.04)
            is_sampled = (torch.rand(labels.shape) < chance) & (labels < CLASS_COUNT)
            patches.append(convert_from_float8(features)[is_sampled])
            classes.append(labels[is_sampled].long())
    return torch.cat(patches), torch.cat(classes)


def fit_probe(scene_caches: dict[str, CachedScenes], backbone: str) -> nn.Linear:
    """A classifier of single patches, on the stored features of `backbone`."""
    torch.manual_seed(0)
    patches, classes = _labelled_patches(scene_caches, backbone)
    probe = nn.Linear(patches.shape[1], CLASS_COUNT)
    optimiser = torch.optim.AdamW(probe.parameters(), _RATE, weight_decay=1.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, _STEPS)
    for _ in range(_STEPS):
        drawn = torch.randint(len(patches), (_BATCH,))
        F.cross_entropy(probe(patches[drawn].float()), classes[drawn]).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return probe.requires_grad_(False)


def open_gaps(labels: Tensor, teacher: Tensor, probe_probabilities: Tensor) -> State:
    """Make a bike's gaps unknown, and let the teacher say there what the probe sees.

    Args:
        labels: `[H, W]`.
        teacher: Probabilities `[C, h, w]`.
        probe_probabilities: The probe's probabilities `[C, h', w']`.
    """
    behind = torch.zeros_like(probe_probabilities)
    behind[_BEHIND] = probe_probabilities[_BEHIND]
    share = resize(behind.sum(0)[None, None], labels.shape)[0, 0]
    outside = dilate_maps((to_class_indices(labels) != c.BIKE)[None].float(), _RIM)
    gaps = (outside[0] == 0) & (share > _ENOUGH)
    teacher_output = resize(behind[None], teacher.shape[1:])[0] / (2 * _ENOUGH)
    teacher_output /= teacher_output.sum(0).clamp(min=1)
    teacher_output[c.BIKE] = (1 - teacher_output.sum(0)).clamp(min=0)
    in_gaps = F.adaptive_max_pool2d(gaps[None].float(), teacher.shape[1:]) > 0
    return {
        "labels": labels.masked_fill(gaps, c.IGNORE),
        "probabilities": teacher_output.half().where(in_gaps, teacher),
        "opened": gaps.sum(),
    }


def store_opened(scene_caches: dict[str, CachedScenes], backbone: str) -> None:
    """Store each photo's labels and its teacher's opinion once more, with the gaps open."""
    probe = functools.cache(lambda: fit_probe(scene_caches, backbone))

    def opened(cache: CachedScenes, index: int) -> State:
        probe_probabilities = probe()(
            convert_from_float8(cache.read_stage(backbone, index)["features"]).float()
        ).softmax(2)
        return open_gaps(
            cache.read_stage("centre", index)["labels"],
            cache.read_stage("teacher", index)["probabilities"],
            probe_probabilities.permute(2, 0, 1),
        )

    for kind, cache in scene_caches.items():
        if kind in PHOTO_SHARES:
            cache.fill_stage("opened", functools.partial(opened, cache))
