"""The recipe behind `.street2`."""

import numpy as np
import pytest
import torch
from helpers import create_plane, create_small_model

from lfzoo import classes
from lfzoo.models.lf_prism import matching
from lfzoo.ops import Views, warp
from lfzoo.rebuild.features import CachedScenes
from lfzoo.rebuild.street2 import lfrsnet
from lfzoo.rebuild.street2.batches import draw_batch
from lfzoo.rebuild.street2.draw import PHOTO_SHARES, draw_scenes
from lfzoo.rebuild.street2.gaps import open_gaps
from lfzoo.rebuild.street2.objective import loss
from lfzoo.rebuild.street2.scenes import STAR, open_caches
from lfzoo.rebuild.street2.start import start_from_smaller


class OneScene(CachedScenes):
    """A cache whose only scene is a plane at disparity 1, all of one class."""

    count = 1

    def __init__(self, label, channels, rendered):
        views = Views.from_grid(create_plane(1, (128, 128), (3, 3))[None]).take(
            matching.UNIT_CIRCLE
        )[0]
        self.parts = {
            "picture": views[0],
            "labels": torch.full((128, 128), label, dtype=torch.uint8),
            "features": torch.randn(8, 8, channels).to(torch.float8_e4m3fn),
            "probabilities": torch.full((14, 16, 16), 1 / 14),
        }
        if rendered:
            depth = {"rough": torch.full((32, 32), -1.0), "disparity": torch.ones(128, 128)}
            self.parts |= {"views": views[1:], **depth}

    def read_stage(self, part, index):
        return dict(self.parts)


def create_batch(model, label, streets, photos, seed=0):
    kinds = ["streets", *PHOTO_SHARES]
    caches = {
        subdirectory: OneScene(label, model.backbone.channels, subdirectory == "streets")
        for subdirectory in kinds
    }
    return draw_batch(caches, model, streets, photos, np.random.default_rng(seed))


def test_every_sampled_rig_and_sign_keeps_the_target_on_the_cheapest_plane():
    batch = create_batch(create_small_model("lf_prism_vits", full_size=True), classes.ROAD, 24, 0)
    targets = batch.relief.mean((1, 2))
    seen = targets.isfinite()
    assert 0 < seen.sum() < 24 and not batch.costs[~seen].any()
    assert targets[seen].min() < -1 and targets[seen].max() > 1
    cheapest = batch.costs[:, : len(matching.PLANES)].float().mean((2, 3)).argmin(1)
    assert (torch.tensor(matching.PLANES)[cheapest] - targets)[seen].abs().max() < 0.7


@pytest.mark.parametrize(("rendered", "has_gradient"), [(True, True), (False, False)])
def test_photos_filled_bike_does_not_teach_the_layer_behind(rendered, has_gradient, monkeypatch):
    monkeypatch.setattr("lfzoo.rebuild.street2.objective._layer_loss", lambda *_: 0)
    model = create_small_model("lf_prism_vits", full_size=True)
    batch = create_batch(model, classes.BIKE, int(rendered), int(not rendered))
    with torch.autocast("cpu", batch.costs.dtype, enabled=batch.costs.dtype != torch.float32):
        loss(model, batch).backward()
    front, behind = model.painter.layers.weight.grad.chunk(2)
    assert front.any() and behind.any() == has_gradient


def test_larger_backbone_starts_with_the_smaller_ones_outputs():
    class Features(CachedScenes):
        """Those of the large backbone are a linear function of the small one's, many times over."""

        def __init__(self):
            self.count = 40

        def read_stage(self, part, index):
            small = torch.randn(8, 8, 4, generator=torch.Generator().manual_seed(index))
            channels = {"test_vit": base, "test_vit2": large}[part].backbone.channels
            return {"features": small.repeat(1, 1, channels // 4).to(torch.float8_e4m3fn)}

    base = create_small_model("lf_prism_vitb")
    large = create_small_model("lf_prism_vitl", backbone="test_vit2")
    start_from_smaller(large, base, [Features()])
    unseen = [Features().read_stage(m.backbone.name, 99)["features"].float() for m in (base, large)]
    cells = [
        m.semantics(x.permute(2, 0, 1)[None]) for m, x in zip((base, large), unseen, strict=True)
    ]
    torch.testing.assert_close(*cells, atol=0.03, rtol=0)


def test_only_a_bikes_gaps_are_opened():
    labels = torch.full((32, 32), classes.BIKE, dtype=torch.uint8)
    labels[16:] = classes.PERSON
    teacher = torch.zeros(14, 8, 8).half()
    probed = torch.zeros(14, 4, 4)
    teacher[classes.BIKE] = 1
    probed[classes.ROAD, :, :2] = 1
    probed[classes.VEHICLE, :, 2:] = 1
    opened = open_gaps(labels, teacher, probed)
    assert (opened["labels"][:9, :16] == classes.IGNORE).all()
    assert opened["labels"][9:].equal(labels[9:]) and opened["labels"][:, 20:].equal(labels[:, 20:])
    predicted = opened["probabilities"].argmax(0)
    assert (predicted[:3, :4] == classes.ROAD).all() and (predicted[:, 5:] == classes.BIKE).all()
    torch.testing.assert_close(opened["probabilities"].sum(0), torch.ones(8, 8).half())


def test_every_street_and_star_is_sampled(tmp_path):
    caches = open_caches(tmp_path, 1, {"streets": 3, "stars": 2})
    drawn = draw_scenes(caches, 100, 0, np.random.default_rng(0))
    assert {(cache.directory.name, index) for cache, index in drawn} == {
        (subdirectory, index)
        for subdirectory, cache in caches.items()
        for index in range(cache.count)
    }


def test_mirrored_star_keeps_its_disparity():
    star = lfrsnet.mirrored(Views.from_grid(create_plane(1)[None]).take(STAR)[0])
    aligned = warp(star[None], torch.ones(1, 48, 64), STAR)[0, ..., 4:-4, 4:-4]
    torch.testing.assert_close(aligned, aligned[:1].expand_as(aligned), atol=0.01, rtol=0)


def test_relief_marks_a_pole_and_its_background_but_no_plane():
    disparity = torch.full((1, 96, 96), 0.7)
    assert lfrsnet.relief_maps(disparity).abs().max() < 1e-4
    disparity[..., 44:48] += 1
    before, behind = lfrsnet.relief_maps(disparity)[0, :2, 12]
    assert before.argmax() == 11 and before[11] > 0.99
    assert behind[11] == 0 and behind[[9, 10, 12, 13]].min() > 0.9 and behind[:8].max() < 1e-4


def test_narrow_join_folds_into_the_models_own():
    join = torch.nn.Conv2d(12, 6, 1, bias=False)
    maps = torch.randn(2, 12, 5, 5)
    narrow_join = lfrsnet.NarrowJoin(join, torch.rand(6))
    torch.nn.init.normal_(narrow_join.write)
    join.weight.data.copy_(narrow_join.folded())
    torch.testing.assert_close(join(maps), narrow_join.added_to_stem(narrow_join(maps)))
