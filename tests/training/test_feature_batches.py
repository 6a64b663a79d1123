import pytest
import torch
import torch.nn.functional as F
from helpers import create_small_model
from torch import nn

from lfzoo.core.recipes import RECIPES, Keep, Recipe
from lfzoo.data import as_scenes
from lfzoo.models.lf_prism.model import LFPrism
from lfzoo.training import train
from lfzoo.training.batches import BatchShard, SampleStream
from lfzoo.training.feature_batches import CachedFeatureBatches, supports_feature_cache


def create_pairs(scene_count, sizes=((60, 84),)):
    """Blocks of two classes. The red channel encodes the class, and green the scene index."""
    pairs = []
    for index in range(scene_count):
        size = sizes[index % len(sizes)]
        labels = F.interpolate(torch.rand(1, 1, 4, 5), size)[0, 0] > 0.5
        view = torch.stack([labels * 255, torch.full(size, index), torch.ones(size)]).byte()
        pairs.append((view[None, None], labels.long()))
    return pairs


def load_batches(pairs, step_count, crop_length=32, **cache_options):
    """Return the batches, and the scene index of each encoded frame."""
    model = create_small_model("lf_prism_vits").eval()
    encoded_indices = []

    def encode_red_channel(views, disparity):
        encoded_indices.append(int(views.centre[0, 1, 0, 0]))
        red = views.centre[:, :1] / 255
        height, width = views.size
        sizes = {"fine": (height, width), "cells": (height // 4, width // 4), "odd": (23, 31)}
        return {name: F.interpolate(red, size, mode="area") for name, size in sizes.items()}

    model.encode = encode_red_channel
    augmentation = {"colour": False, "scales": (1, 1.25)}
    recipe = Recipe(crop=crop_length, keep=Keep(**cache_options), augmentation=augmentation)
    samples = SampleStream(as_scenes(pairs, ["a", "b"]), model)
    batches = CachedFeatureBatches(samples, recipe, BatchShard(4), step_count)
    return list(batches.load_batches(range(step_count))), encoded_indices


def test_crops_of_every_map_align_with_labels():
    for batch in load_batches(create_pairs(3), step_count=6, frames=6)[0]:
        labels = batch["labels"][:, None].float()
        assert labels.shape == (4, 1, 32, 32)
        for name, actual in batch["maps"].items():
            expected = F.interpolate(labels, actual.shape[2:], mode="area")
            assert (actual - expected).abs().mean() < (0.06 if name == "odd" else 0.03)


def test_batch_combines_scenes_of_different_sizes():
    pairs = create_pairs(4, [(60, 84), (40, 32)])
    batch = load_batches(pairs, step_count=2, crop_length=48, frames=4)[0][0]
    assert batch["labels"].shape[1:] == batch["maps"]["fine"].shape[2:]


def test_each_frame_is_encoded_once_and_every_scene_is_visited():
    assert sorted(load_batches(create_pairs(3), step_count=12, frames=6)[1]) == [0, 0, 1, 1, 2, 2]
    assert sorted(load_batches(create_pairs(12), step_count=12, frames=4)[1]) == list(range(12))
    assert len(load_batches(create_pairs(2), step_count=4, gigabytes=3e-5)[1]) == 2


def test_feature_cache_requires_frozen_encoder_and_no_extra_layers():
    class WrappedPrism(LFPrism):
        def compute(self, *inputs):
            return super().compute(*inputs)

    model = create_small_model("lf_prism_vits")
    assert supports_feature_cache(model)
    assert not supports_feature_cache(create_small_model("lf_prism_vits", freeze_backbone=False))
    assert not supports_feature_cache(WrappedPrism("test_vit"))
    assert not supports_feature_cache(create_small_model("pspnet_res101"))
    scale = nn.Parameter(torch.ones(()))
    model.backbone.register_forward_hook(lambda _, inputs, output: output * scale)
    assert not supports_feature_cache(model)


@pytest.mark.parametrize(
    ("model_name", "recipe"),
    [("lf_prism_vits", "lf_prism"), ("lf_prism_vits", "default"), ("lf_ienet3_vits", None)],
)
def test_vit_input_has_same_scale_in_training_and_prediction(model_name, recipe, tmp_path):
    model = create_small_model(model_name, num_classes=2)
    input_sizes = set()
    model.backbone.register_forward_pre_hook(lambda _, x: input_sizes.add(x[0].shape[2:]))
    pairs = [(lf.expand(7, 7, -1, -1, -1), labels) for lf, labels in create_pairs(1, [(40, 600)])]
    assert RECIPES["default"].crop < 600
    train(model, (pairs, pairs), tmp_path, recipe=recipe, steps=1, batch_size=1)
    assert input_sizes - {(64, 64)} == {(40, 600)}
