"""Train LF-IENet on the backbone's features of rendered reference views."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lfzoo.core import Request
from lfzoo.core.precision import create_bfloat16_context
from lfzoo.models.lf_ienet.model import LFIENet, ReferenceView
from lfzoo.ops.views import Offset, get_constant
from lfzoo.rebuild.features import (
    CachedScenes,
    cache_features,
    compute_features,
    drop_channels,
    optimise_backbone,
)
from lfzoo.rebuild.losses import compute_partial_label_loss, compute_upsampled_loss
from lfzoo.rebuild.optimisation import train_stage
from lfzoo.rebuild.samples import CROP_SIZE
from lfzoo.rebuild.street2.draw import Caches, Scene, draw_scenes, stacked_features, stacked_targets
from lfzoo.rebuild.street2.scenes import STAR
from lfzoo.rebuild.street2.start import seeded
from lfzoo.weights.state_dict import State

NAME = "lf_ienet3_vits"
STEPS = 1500
_STARS, _STREETS, _PHOTOS = 2, 1, 5
"""In a batch. Only the stars have parallax."""
_RAYS_A_STAR = 2


def _stack_of(model: LFIENet, index: int, ray_index: int) -> list[tuple[int, int]]:
    return model.stacks[(index + 3 * ray_index) % len(model.stacks)]


def _store_references(model: LFIENet, stars: CachedScenes) -> None:
    """The features of each reference view along some of a star's rays."""
    backbone = optimise_backbone(model.backbone)

    def references(index: int) -> State:
        views = stars.read_stage("centre", index)["star"]
        offsets = [
            at for ray_index in range(_RAYS_A_STAR) for at in _stack_of(model, index, ray_index)
        ]
        features = torch.stack(
            [compute_features(backbone, views[STAR.index(at)]) for at in offsets]
        )
        return {"features": features.unflatten(0, (_RAYS_A_STAR, -1))}

    stars.fill_stage(f"references.{backbone.name}", references)


def stack_loss(
    model: LFIENet,
    features: Tensor,
    slots: list[Tensor],
    stacks: list[list[Offset]],
    disparity: Tensor,
    labels: Tensor,
    teacher: Tensor,
) -> Tensor:
    """LF-IENet's losses, from the features of the centre and of each sample's stack of views."""
    pixels = features.new_empty(len(features), 0, CROP_SIZE, CROP_SIZE)  # only their width is read
    references = [
        ReferenceView(pixels, get_constant(offsets, disparity)[:, None], slot)
        for offsets, slot in zip(zip(*stacks, strict=True), slots, strict=True)
    ]
    centre = model.encode_centre(features, disparity)
    outputs = model.decode_stack(centre, references, Request(aux=True))
    aux = (
        model.aux_weight(name) * compute_partial_label_loss(logits, labels, teacher)
        for name, logits in {"centre": model.centre_head(features), **outputs.aux}.items()
    )
    return sum(aux, compute_upsampled_loss(outputs.logits[0], labels, teacher))


def _loss(model: LFIENet, scene_caches: Caches, rng: np.random.Generator) -> Tensor:
    stars = scene_caches["stars"]
    scenes: list[Scene] = [(stars, int(i)) for i in rng.integers(stars.count, size=_STARS)]
    scenes += draw_scenes(scene_caches, _STREETS, _PHOTOS, rng)
    stacks, references = [], []
    disparity = torch.zeros(len(scenes), CROP_SIZE, CROP_SIZE, device=model.device)
    for sample_index, (cache, index) in enumerate(scenes):
        ray_index = int(rng.integers(_RAYS_A_STAR))
        stacks.append(stack := _stack_of(model, index, ray_index))
        if sample_index < _STARS:
            disparity[sample_index] = cache.read_stage("centre", index)["estimate"]
            references.append(cache.load_features(model.backbone, index, "references.")[ray_index])
        else:
            references.append(
                cache.load_features(model.backbone, index).expand(len(stack), -1, -1, -1)
            )
    # Each view loses other channels, so it pays to heed them all, even where they are alike.
    slots = [
        torch.stack([drop_channels(features, rng) for features in slot]).permute(0, 3, 1, 2)
        for slot in zip(*references, strict=True)
    ]
    centre = stacked_features(scenes, model, rng)
    with create_bfloat16_context(model.device):
        return stack_loss(
            model, centre, slots, stacks, disparity, *stacked_targets(scenes, model.device)
        )


def train(scene_caches: Caches, work_directory: Path, scale: float) -> LFIENet:
    """Go on from `.street`."""
    model = seeded(LFIENet, f"{NAME}.street", pretrained=True).train()
    cache_features(scene_caches.values(), model.backbone)
    _store_references(model, scene_caches["stars"])
    # To train on its full-size maps would cost more than all other layers together.
    assert model.refinement
    model.refinement.requires_grad_(False).eval()
    train_stage(
        model,
        lambda rng: _loss(model, scene_caches, rng),
        STEPS * scale,
        1e-3,
        work_directory / f"{NAME}.pt",
    )
    return model
