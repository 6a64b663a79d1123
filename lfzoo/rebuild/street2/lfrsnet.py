"""Train LFRSNet's geometric branch to see relief, then to tell the frozen backbone about it.

Few steps through the backbone are affordable, so true disparity teaches the branch first. It gives
a few maps, all zero for a plane: a scene without relief keeps the backbone's own features.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.core.precision import create_bfloat16_context
from lfzoo.layers.backbone import ResNetBackbone
from lfzoo.models.lfrsnet.model import LFRSNet
from lfzoo.ops.views import Views, to_float
from lfzoo.ops.warp import warp
from lfzoo.rebuild.features import cache_features, optimise_backbone
from lfzoo.rebuild.losses import compute_upsampled_loss
from lfzoo.rebuild.optimisation import train_stage
from lfzoo.rebuild.street2.draw import Caches, draw_scenes, stacked_features, stacked_targets
from lfzoo.rebuild.street2.scenes import STAR
from lfzoo.rebuild.street2.start import seeded

NAME = "lfrsnet_res50"
STEPS = {"head": 1000, "relief": 2500, "whole": 1000}
_STRIDE, _CROP, _MARGIN = 4, 112, 8
_BOXES = (5, 13)
"""The surroundings that a cell's relief is measured against, in cells of the stem."""
_CLEAR_RELIEF = 0.12
"""In pixels per view step."""
_MAPS = 2 * len(_BOXES)


class NarrowJoin(nn.Module):
    """Stands in for the branch's 1x1 convolution, as a product of two that is quick to learn."""

    def __init__(self, join: nn.Conv2d, spread: Tensor) -> None:
        super().__init__()
        self.read = nn.Conv2d(join.in_channels, _MAPS, 1, bias=False)
        self.write = nn.Parameter(torch.zeros(join.out_channels, _MAPS, 1, 1))
        self.gain = 8 * spread.view(-1, 1, 1, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return self.read(maps)

    def added_to_stem(self, relief: Tensor) -> Tensor:
        return F.conv2d(relief, self.write * self.gain)

    def folded(self) -> Tensor:
        weight = (self.write * self.gain).flatten(1) @ self.read.weight.flatten(1)
        return weight[..., None, None]


def relief_maps(disparity: Tensor) -> Tensor:
    """`[B, H, W]` as `[B, 4, H / 4, W / 4]`: how far things stand before or behind others."""
    full = disparity[:, None]
    cells, maps = F.avg_pool2d(full, _STRIDE), []
    for box in _BOXES:
        around = F.avg_pool2d(cells, box, 1, box // 2, count_include_pad=False)
        relief = ((full - F.interpolate(around, scale_factor=_STRIDE)) / _CLEAR_RELIEF).tanh()
        maps += [relief.clamp(min=0), (-relief).clamp(min=0)]
    return F.avg_pool2d(torch.cat(maps, dim=1), _STRIDE)


def _relief(model: LFRSNet, pixels: Tensor) -> Tensor:
    return model.attention["geometric"](model.features["geometric"](Views(pixels, STAR)))


def mirrored(star: Tensor) -> Tensor:
    """The views `[N, 3, H, W]` of the scene's mirror image, in the order of `STAR` again."""
    return star[[STAR.index((du, -dv)) for du, dv in STAR]].flip(-1)


def _star_crop(scene_caches: Caches, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    scene = scene_caches["stars"].read_stage(
        "centre", int(rng.integers(scene_caches["stars"].count))
    )
    top, left = rng.integers(len(scene["truth"]) - _CROP + 1, size=2)
    window = (..., slice(top, top + _CROP), slice(left, left + _CROP))
    star = to_float(scene["star"][window][:, rng.permutation(3).tolist()])
    true_disparity = scene["truth"][window].float()
    return (
        (mirrored(star), true_disparity.flip(-1)) if rng.random() < 0.5 else (star, true_disparity)
    )


def _plane_crop(scene_caches: Caches, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A picture, as a poster at some distance before a noisy camera, or simply repeated."""
    street = int(rng.random() < 0.3)
    ((cache, index),) = draw_scenes(scene_caches, street, 1 - street, rng)
    image, side = cache.read_stage("centre", index)["picture"], _CROP + 2 * _MARGIN
    top, left = rng.integers(image.shape[-1] - side + 1, size=2)
    star = to_float(image[:, top : top + side, left : left + side]).expand(len(STAR), -1, -1, -1)
    if rng.random() < 0.6:
        star = warp(star[None], torch.full((1, side, side), rng.uniform(-1.5, 1.5)), STAR)[0]
        generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
        star += torch.randn(len(STAR), 1, side, side, generator=generator) * rng.uniform(0, 0.015)
    return star[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN], torch.zeros(_CROP, _CROP)


def _relief_loss(
    model: LFRSNet, scene_caches: Caches, stars: int, planes: int, rng: np.random.Generator
) -> Tensor:
    crops = [crop(scene_caches, rng) for crop in [_star_crop] * stars + [_plane_crop] * planes]
    pixels, true_disparity = (
        torch.stack(part).to(model.device) for part in zip(*crops, strict=True)
    )
    return 10 * F.smooth_l1_loss(
        _relief(model, pixels).float(), relief_maps(true_disparity), beta=0.2
    )


def _logits(model: LFRSNet, features: Tensor) -> Tensor:
    return model.classifier(model.pooling(features))


def _head_loss(model: LFRSNet, scene_caches: Caches, rng: np.random.Generator) -> Tensor:
    scenes = list(draw_scenes(scene_caches, 2, 6, rng))
    logits = _logits(model, stacked_features(scenes, model, rng))
    return compute_upsampled_loss(logits, *stacked_targets(scenes, model.device))


def _compute_end_to_end_loss(
    model: LFRSNet, backbone: ResNetBackbone, scene_caches: Caches, rng: np.random.Generator
) -> Tensor:
    """Through the backbone, on two stars or their mirror images."""
    stars, join = scene_caches["stars"], model.attention["geometric"].join
    assert isinstance(join, NarrowJoin)
    scenes = [(stars, int(index)) for index in rng.integers(stars.count, size=2)]
    views = [stars.read_stage("centre", index)["star"] for _, index in scenes]
    labels, shares = stacked_targets(scenes, model.device)
    if rng.random() < 0.5:
        views, labels, shares = list(map(mirrored, views)), labels.flip(-1), shares.flip(-1)
    pixels = torch.stack(views).to(model.device)
    with torch.no_grad():
        stem, relief = backbone.forward_stem(pixels[:, 0]), _relief(model, pixels)
    features = backbone.forward_layers(stem + join.added_to_stem(relief))[-1]
    return compute_upsampled_loss(_logits(model, features), labels, shares)


def train(scene_caches: Caches, work_directory: Path, scale: float) -> LFRSNet:
    """Take the head of `.street`, and train the head, the branch, and their join in turn."""
    model = seeded(LFRSNet, f"{NAME}.street2", pretrained_backbone=True)
    earlier = seeded(LFRSNet, f"{NAME}.street", pretrained=True)
    for part in ("pooling", "classifier"):
        model.get_submodule(part).load_state_dict(earlier.get_submodule(part).state_dict())
    cache_features(scene_caches.values(), model.backbone)
    backbone = optimise_backbone(model.backbone).requires_grad_(False)
    with torch.no_grad():
        some = [scene_caches["photos"].read_stage("centre", i)["picture"] for i in range(2)]
        spread = model.backbone.forward_stem(torch.stack(some).to(model.device)).std((0, 2, 3))
    attention = model.attention["geometric"]
    join = model.get_submodule("attention.geometric.join")
    assert isinstance(join, nn.Conv2d)
    attention.join = narrow = NarrowJoin(join, spread).to(model.device)

    def fit(
        stage: str, learning_rate: float, loss: Callable[[np.random.Generator], Tensor]
    ) -> None:
        lowered = create_bfloat16_context(model.device)(loss)
        train_stage(
            model,
            lowered,
            STEPS[stage] * scale,
            learning_rate,
            work_directory / f"{NAME}.{stage}.pt",
        )

    model.train()
    fit("head", 1e-3, lambda rng: _head_loss(model, scene_caches, rng))
    model.train()
    fit("relief", 5e-3, lambda rng: _relief_loss(model, scene_caches, 6, 2, rng))
    # Two scenes a step are too few for batch norm, so its statistics now stay as they are.
    fit(
        "whole",
        6e-4,
        lambda rng: (
            _compute_end_to_end_loss(model, backbone, scene_caches, rng)
            + _head_loss(model, scene_caches, rng)
        ),
    )
    join.weight.data.copy_(narrow.folded())
    attention.join = join
    return model
