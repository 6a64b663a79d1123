"""Train LF-Prism's guide once, then each size's other layers behind it."""

from pathlib import Path

import numpy as np
from torch import Tensor

from lfzoo.core.precision import create_bfloat16_context
from lfzoo.models.lf_prism.model import LFPrism
from lfzoo.rebuild.features import cache_features
from lfzoo.rebuild.losses import compute_partial_label_loss
from lfzoo.rebuild.optimisation import train_stage
from lfzoo.rebuild.street2.batches import draw_batch
from lfzoo.rebuild.street2.draw import Caches, draw_scenes, stacked_features, stacked_targets
from lfzoo.rebuild.street2.gaps import store_opened
from lfzoo.rebuild.street2.objective import loss
from lfzoo.rebuild.street2.scenes import open_caches
from lfzoo.rebuild.street2.start import seeded, start_from_coarse, start_from_smaller

SMALL, BASE, LARGE = "lf_prism_vits", "lf_prism_vitb", "lf_prism_vitl"
GUIDE_CYCLES = {"guide": (5000, 2.5e-3), "guide2": (7500, 2e-3)}
"""The steps and the peak rate of each."""
GUIDE_COUNTS = {"photos": 1500, "complete": 1000, "closeups": 700, "streets": 1200}
STEPS = {SMALL: 2500, BASE: 2500, LARGE: 1500}
LARGE_COUNTS = {"photos": 900, "complete": 600, "closeups": 350, "streets": 600}
"""Fewer scenes, since the large backbone's features cost most."""


def _started(architecture: str, scene_caches: Caches) -> LFPrism:
    """The full-size form of `.street`, with the features of every scene stored."""
    coarse = seeded(LFPrism, f"{architecture}.street", pretrained=True)
    cache_features(scene_caches.values(), coarse.backbone)
    model = seeded(LFPrism, f"{architecture}.street", full_size=True)
    start_from_coarse(model, coarse)
    return model


def _fit_guide(model: LFPrism, scene_caches: Caches, work_directory: Path, scale: float) -> None:
    def loss_of(rng: np.random.Generator) -> Tensor:
        batch = draw_batch(
            scene_caches, model, 6, 2, rng
        )  # opened gaps have too rough edges for it
        with create_bfloat16_context(model.device):
            return loss(model, batch)

    model.guide.requires_grad_(True).planes.reset_parameters()
    for cycle, (steps, learning_rate) in GUIDE_CYCLES.items():
        train_stage(
            model.train(), loss_of, steps * scale, learning_rate, work_directory / f"{cycle}.pt"
        )
    model.guide.requires_grad_(False).half().float()  # as it ships


def _fit_behind_guide(
    model: LFPrism, scene_caches: Caches, work_directory: Path, scale: float
) -> LFPrism:
    def loss_of(rng: np.random.Generator) -> Tensor:
        batch = draw_batch(scene_caches, model, 3, 4, rng, opened=True)
        # Without a window of pixels, a scene costs a third as much.
        more = list(draw_scenes(scene_caches, 2, 6, rng, opened=True))
        with create_bfloat16_context(model.device):
            cells = model.cell_classifier(model.semantics(stacked_features(more, model, rng)))
            coarse = compute_partial_label_loss(
                cells, *stacked_targets(more, model.device, opened=True)
            )
            return loss(model, batch) + 0.8 * coarse

    name = model.architecture
    train_stage(model.train(), loss_of, STEPS[name] * scale, 1.2e-3, work_directory / f"{name}.pt")
    return model


def train(architecture: str, scene_caches: Caches, work_directory: Path, scale: float) -> LFPrism:
    """Train the guide and every size that `architecture` starts from, then that size itself."""
    base = _started(BASE, scene_caches)
    store_opened(scene_caches, base.backbone.name)

    small = _started(SMALL, scene_caches)
    _fit_guide(small, open_caches(work_directory, scale, GUIDE_COUNTS), work_directory, scale)
    if architecture == SMALL:
        return _fit_behind_guide(small, scene_caches, work_directory, scale)
    base.guide = small.guide
    _fit_behind_guide(base, scene_caches, work_directory, scale)
    if architecture == BASE:
        return base
    large = seeded(LFPrism, LARGE, pretrained_backbone=True)
    scene_caches = open_caches(work_directory, scale, LARGE_COUNTS)
    cache_features(scene_caches.values(), large.backbone)
    start_from_smaller(large, base, scene_caches.values())
    return _fit_behind_guide(large, scene_caches, work_directory, scale)
