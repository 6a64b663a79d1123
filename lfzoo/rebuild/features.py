"""Training scenes and their frozen-backbone features, cached on disk."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lfzoo.core.inference_optimisation import prepare_for_inference
from lfzoo.errors import LFZooFileNotFoundError
from lfzoo.layers.backbone import Backbone, VitBackbone
from lfzoo.layers.blocks import has_native_bfloat16
from lfzoo.training.feature_cache import FeatureCache, Features

CHANNEL_DROPOUT = 0.25


@dataclass
class CachedScenes:
    """`count` scenes, with one `FeatureCache` for each stage, such as images or features."""

    directory: Path
    count: int

    def fill_stage(self, stage_name: str, compute_entry: Callable[[int], Features]) -> None:
        """Store `compute_entry(index)` for each scene that lacks this stage."""
        cache = FeatureCache(compute_entry, self.directory / stage_name)
        cache.fill(range(self.count), f"{self.directory.name} {stage_name}")

    def read_stage(self, stage_name: str, index: int) -> Features:
        """Return one scene's memory-mapped tensors."""

        def raise_missing(index: int) -> Features:
            raise LFZooFileNotFoundError(f"{self.directory / stage_name} has no entry {index}")

        return FeatureCache(raise_missing, self.directory / stage_name)[index]

    def load_features(self, backbone: Backbone, index: int, prefix: str = "") -> Tensor:
        """Return one scene's features `[..., C]`, on the backbone's device."""
        device = backbone.mean.device
        features = self.read_stage(prefix + backbone.name, index)["features"].to(device)
        return convert_from_float8(features).to(select_feature_dtype(device))


def select_feature_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest training dtype of `device`."""
    return torch.bfloat16 if has_native_bfloat16(device) else torch.float32


def optimise_backbone[AnyBackbone: Backbone](backbone: AnyBackbone) -> AnyBackbone:
    """Return a copy with folded norms, in the training dtype."""
    dtype = select_feature_dtype(backbone.mean.device)
    return copy.deepcopy(prepare_for_inference(backbone)).to(dtype)


@torch.no_grad()
def compute_features(backbone: Backbone, image: Tensor) -> Tensor:
    """Return the features `[h, w, C]` of an image `[3, H, W]`, as float8 on the CPU."""
    forward = backbone.forward_unresized if isinstance(backbone, VitBackbone) else backbone
    features = forward(image[None].to(backbone.mean.device))[0]
    return features.permute(1, 2, 0).to("cpu", torch.float8_e4m3fn)


def cache_features(scene_sets: Iterable[CachedScenes], backbone: Backbone) -> None:
    """Store the features of every scene's centre view."""
    optimised_backbone = optimise_backbone(backbone)

    def compute_entry(scenes: CachedScenes, index: int) -> Features:
        image = scenes.read_stage("centre", index)["picture"]
        return {"features": compute_features(optimised_backbone, image)}

    for scenes in scene_sets:
        scenes.fill_stage(backbone.name, partial(compute_entry, scenes))


def drop_channels(features: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply dropout to the channels of `[..., C]`: cached features allow no other augmentation."""
    multipliers = (rng.random(features.shape[-1]) > CHANNEL_DROPOUT) / (1 - CHANNEL_DROPOUT)
    return features * torch.from_numpy(multipliers).to(features)


def convert_from_float8(features: Tensor) -> Tensor:
    """Convert float8 to float16 by shifting bits: on a CPU, `Tensor.to` is ten times slower."""
    bits = features.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000)
    return bits.view(torch.half).mul_(256)
