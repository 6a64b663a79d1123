"""Camera artefacts."""

import numpy as np
import pytest
import torch
from helpers import create_texture

from lfzoo.synthetic.raytraced.degrade import Degradation

OFFSETS = [(0, 0), (4, 4)]
CLEAN = (create_texture((40, 56)) * 255).byte().expand(2, -1, -1, -1)
GREY = torch.full_like(CLEAN, 128)


def test_defaults_change_nothing():
    assert torch.equal(Degradation()(CLEAN, OFFSETS), CLEAN)


def test_blur_spreads_a_point_without_moving_it():
    point = torch.zeros(2, 3, 15, 15, dtype=torch.uint8)
    point[..., 7, 7] = 255
    centre, corner = Degradation(blur=0.6, outer_blur=0.6)(point, OFFSETS)
    assert 255 > centre[0, 7, 7] > corner[0, 7, 7] > 0
    assert torch.equal(corner, corner.flip(1, 2))


def test_corners_and_outer_views_are_darker():
    centre, corner = Degradation(vignetting=0.25, outer_dimming=0.5)(GREY, OFFSETS)[:, 0]
    assert [centre[20, 28], centre[0, 0], corner[20, 28]] == [128, 96, 64]


def test_each_view_has_its_own_noise_of_the_stated_strength():
    noise = (Degradation(noise=0.02)(GREY, OFFSETS) - 128.0).flatten(1)
    assert noise.std() / 255 == pytest.approx(0.02, rel=0.05)
    assert noise.corrcoef()[0, 1].abs() < 0.05


def test_lower_jpeg_quality_loses_more():
    poor, good = (Degradation(jpeg_quality=q)(CLEAN, OFFSETS).float() - CLEAN for q in (30, 95))
    assert poor.std() > good.std() > 0


@pytest.mark.parametrize("seed", range(6))
def test_random_camera_is_repeatable_and_preserves_the_image(seed):
    camera = Degradation.random(np.random.default_rng(seed))
    views = camera(CLEAN, OFFSETS, seed)
    assert torch.equal(views, camera(CLEAN, OFFSETS, seed))
    assert torch.stack([views[0], CLEAN[0]]).flatten(1).float().corrcoef()[0, 1] > 0.7
