import numpy as np
import pytest
import torch
from helpers import create_plane

from lfzoo import LFZooError
from lfzoo.ops import circle_groups, ray_epi_stacks, warp
from lfzoo.ops.image import resize_nearest, resize_pixels
from lfzoo.ops.views import list_grid_offsets


@pytest.mark.parametrize("seed", range(10))
def test_warping_by_the_true_disparity_gives_the_centre_view(seed):
    rng = np.random.default_rng(seed)
    disparity, size = int(rng.integers(-2, 3)), tuple(rng.integers(20, 50, 2).tolist())
    lf = create_plane(disparity, size, seed=seed)
    warped = warp(
        lf.flatten(0, 1)[None], torch.full((1, *size), float(disparity)), list_grid_offsets((9, 9))
    )
    assert (warped - lf[4, 4])[..., 8:-8, 8:-8].abs().max() < 0.01


def test_warp_reads_at_minus_disparity_times_offset():
    ys, xs = torch.meshgrid(torch.arange(9.0), torch.arange(12.0), indexing="ij")
    warped = warp(torch.stack([ys, xs])[None], torch.full((1, 9, 12), 0.25), (2, -3))
    torch.testing.assert_close(warped[0, :, 4, 5], torch.tensor([3.5, 5.75]))


def test_warp_and_stacks_pass_gradcheck():
    views = torch.rand(1, 2, 2, 5, 6, dtype=torch.double, requires_grad=True)
    disparity = (torch.rand(1, 5, 6, dtype=torch.double) * 0.3 + 0.1).requires_grad_()
    assert torch.autograd.gradcheck(lambda v, d: warp(v, d, [(1, -1), (0, 2)]), (views, disparity))
    lf = torch.rand(1, 3, 3, 1, 2, 2, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(ray_epi_stacks, (lf,))


def test_half_precision_still_addresses_each_pixel_of_a_wide_image():
    stripes = (torch.arange(2000) % 2).bfloat16().expand(1, 1, 2, -1)
    warped = warp(stripes, torch.ones(1, 2, 2000).bfloat16(), (0, 1))
    assert (warped[..., 1:] - stripes[..., :-1]).abs().max() < 0.01


def test_warp_names_incompatible_shapes():
    with pytest.raises(LFZooError, match=r"disparity \[1, 4, 4\]"):
        warp(torch.zeros(1, 3, 8, 8), torch.zeros(1, 4, 4), (0, 1))


def test_opposite_rays_run_the_same_way_through_the_grid():
    lf = torch.tensor(list_grid_offsets((9, 9))).view(1, 9, 9, 2, 1, 1)
    stacks = ray_epi_stacks(lf)[0, ..., 0, 0]
    assert stacks[0].tolist() == [[0, 0], [0, 1], [0, 2], [0, 3], [0, 4]]
    assert stacks[2].tolist() == [[-4, 0], [-3, 0], [-2, 0], [-1, 0], [0, 0]]
    starts_at_centre = [not stack[0].any() for stack in stacks]
    assert starts_at_centre == [True, True, False, False, False, False, True, True]
    assert torch.equal(stacks[:4].diff(dim=1), stacks[4:].diff(dim=1))


@pytest.mark.parametrize("grid", [(9, 9), (1, 1), (4, 4), (3, 8), (17, 17)])
def test_circles_contain_every_other_view_once(grid):
    circles = circle_groups(grid)
    assert sorted(
        [(0, 0), *(offset for circle in circles for offset in circle)]
    ) == list_grid_offsets(grid)
    for radius, circle in enumerate(circles, start=1):
        assert {max(map(abs, offset)) for offset in circle} == {radius}


def test_downsampling_does_not_alias():
    stripes = (torch.arange(120) % 2 * 255).byte().expand(3, 60, -1)
    assert (resize_pixels(stripes, (10, 20)) - 0.5).abs().max() < 0.01


@pytest.mark.parametrize("seed", range(10))
def test_nearest_resize_selects_the_pixel_under_each_centre(seed):
    old_size, new_size = np.random.default_rng(seed).integers(1, 60, (2, 2)).tolist()
    indices = torch.arange(old_size[0] * old_size[1]).view(old_size)
    rows, columns = (
        [(2 * index + 1) * old // (2 * new) for index in range(new)]
        for old, new in zip(old_size, new_size, strict=True)
    )
    assert torch.equal(resize_nearest(indices, new_size), indices[rows][:, columns])
