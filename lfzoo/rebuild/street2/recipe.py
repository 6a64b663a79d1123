"""The recipe of `.street2`: fill the caches that all models share, then train one of them."""

from functools import partial
from pathlib import Path

import torch

from lfzoo.core import LightFieldModel
from lfzoo.core.precision import create_bfloat16_context
from lfzoo.models.lf_prism.model import LFPrism
from lfzoo.rebuild.features import CachedScenes, cache_features
from lfzoo.rebuild.photos import Photo
from lfzoo.rebuild.samples import create_crop_categories
from lfzoo.rebuild.sampling import PhotoSampler
from lfzoo.rebuild.street2 import ienet, lfrsnet, prism
from lfzoo.rebuild.street2.draw import PHOTO_SHARES, Caches
from lfzoo.rebuild.street2.scenes import open_caches, photo_scene, street_scene
from lfzoo.rebuild.street2.start import seeded
from lfzoo.weights.state_dict import State

TEACHER = "lf_prism_vitb.street"
"""It speaks where a photo's labels do not."""


def _store_scenes(
    scene_caches: Caches, sampler: PhotoSampler, annotated_photos: list[Photo]
) -> None:
    for category in create_crop_categories(sampler, annotated_photos):
        scene_caches[category.name].fill_stage("centre", partial(photo_scene, category))
    for name in ("streets", "stars"):
        scene_caches[name].fill_stage("centre", partial(street_scene, name, sampler))


@torch.no_grad()
def _cache_teacher_probabilities(scene_caches: Caches) -> None:
    teacher = seeded(LFPrism, TEACHER, pretrained=True)

    def compute_entry(scenes: CachedScenes, index: int) -> State:
        with create_bfloat16_context(teacher.device):
            features = scenes.load_features(teacher.backbone, index).permute(2, 0, 1)[None]
            logits = teacher.cell_classifier(teacher.semantics(features))[0]
        return {"probabilities": logits.float().softmax(0).half()}

    for name in PHOTO_SHARES:
        cache_features([scene_caches[name]], teacher.backbone)
        scene_caches[name].fill_stage("teacher", partial(compute_entry, scene_caches[name]))


def train(
    architecture: str,
    sampler: PhotoSampler,
    annotated_photos: list[Photo],
    work_directory: Path,
    scale: float,
) -> LightFieldModel:
    """The `.street2` model of `architecture`. Every step is kept in `work`."""
    scene_caches = open_caches(work_directory, scale)
    _store_scenes(scene_caches, sampler, annotated_photos)
    _cache_teacher_probabilities(scene_caches)
    if architecture == ienet.NAME:
        return ienet.train(scene_caches, work_directory, scale)
    if architecture == lfrsnet.NAME:
        return lfrsnet.train(scene_caches, work_directory, scale)
    return prism.train(architecture, scene_caches, work_directory, scale)
