from random import Random

import pytest
import torch

from lfzoo.ops.warp import warp
from lfzoo.synthetic.surfaces import layouts
from lfzoo.synthetic.surfaces.camera import degrade_views
from lfzoo.synthetic.surfaces.layouts import Surface
from lfzoo.synthetic.surfaces.renderer import render_scenes

OFFSETS = ((0, 0), (0, 2), (-2, 1))
SIZE = (48, 64)


def render_scene(surfaces):
    torch.manual_seed(0)
    return render_scenes([surfaces], OFFSETS, SIZE, torch.zeros(1, len(OFFSETS), 2))


def test_disparity_warps_a_slanted_curved_surface_onto_the_centre_view():
    surface = Surface(
        disparity=1, slope_y=0.06, slope_x=-0.04, relief_height=0.3, noise_contrast=0.1
    )
    pixels, disparity = render_scene([surface])

    def compute_error(candidate):
        warped = warp(pixels[:, 1:].float(), candidate, OFFSETS[1:])
        return (warped - pixels[:, :1])[..., 8:-8, 8:-8].abs().mean()

    assert compute_error(disparity) < min(compute_error(disparity + d) for d in (-0.04, 0.04))


def test_nearer_surface_occludes_whatever_the_order():
    wall = Surface(disparity=-2)
    box = Surface(y=24, x=32, disparity=4, half_height=10, half_width=8)
    hidden = Surface(y=24, x=32, disparity=1, half_height=5, half_width=5)
    _, disparity = render_scene([wall, box, hidden])
    expected = torch.full(SIZE, -1.0)
    expected[14:34, 24:40] = 2
    torch.testing.assert_close(disparity[0], expected)


@pytest.mark.parametrize(
    "sample_scene", [layouts.sample_layers, layouts.sample_close_up, layouts.sample_street]
)
def test_layouts_fill_the_image_within_the_surface_limit(sample_scene):
    scenes = [sample_scene(Random(seed), SIZE, -3, 8) for seed in range(100)]
    assert max(map(len, scenes)) <= layouts.SURFACE_COUNT
    _, disparity = render_scene(scenes[0])
    assert disparity.isfinite().all() and disparity.median().abs() < 4


def test_degradation_grows_with_severity():
    pixels = render_scene([Surface(noise_contrast=0.1)])[0].expand(16, -1, -1, -1, -1)

    def compute_view_difference(severity):
        torch.manual_seed(0)
        degraded = degrade_views(pixels, Random(0), severity).float()
        return (degraded[:, 1] - degraded[:, 0]).abs().mean((1, 2, 3)).median()

    assert 0 < 2 * compute_view_difference(0) < compute_view_difference(1)
