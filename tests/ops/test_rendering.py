import pytest
import torch
from helpers import create_plane

from lfzoo import ops


@pytest.mark.parametrize("disparity", [-2, 0, 1])
def test_refocus_is_sharp_only_on_the_focal_plane(disparity):
    lf = create_plane(disparity, grid=(3, 5))[None]
    interior = (..., slice(5, -5), slice(5, -5))
    expected = lf[:, 1, 2][interior] / 255
    torch.testing.assert_close(ops.refocus(lf, disparity)[interior], expected)
    assert (ops.refocus(lf, disparity + 1)[interior] - expected).abs().mean() > 0.02


@pytest.mark.parametrize("disparity", [-1.3, 0.25, 40.5])
def test_refocus_equals_mean_of_warped_views(disparity):
    views = ops.Views(torch.rand(2, 4, 3, 20, 24), [(0, 0), (-1, 2), (3, 2), (1, -1)])
    warped = ops.warp(views.pixels, torch.full((2, 20, 24), disparity), views.offsets)
    torch.testing.assert_close(ops.refocus(views, disparity), warped.mean(1), atol=1e-5, rtol=0)


def test_epi_slope_is_the_disparity():
    lf = create_plane(2, (48, 64), (3, 5))[None]
    horizontal, vertical = ops.extract_epi(lf, row=7), ops.extract_epi(lf, column=9)
    assert (horizontal.shape, vertical.shape) == ((1, 3, 5, 64), (1, 3, 3, 48))
    assert torch.equal(horizontal[0, :, 2], lf[0, 1, 2, :, 7] / 255)
    assert torch.equal(vertical[0, :, 1], lf[0, 1, 2, :, :, 9] / 255)
    for epi in (horizontal, vertical):
        assert torch.equal(epi[..., 1:, :-2], epi[..., :-1, 2:])


@pytest.mark.parametrize(
    ("options", "error_type"),
    [({}, TypeError), ({"row": 1, "column": 1}, TypeError), ({"row": 48}, ValueError)],
)
def test_extract_epi_rejects_invalid_line(options, error_type):
    with pytest.raises(error_type, match="row"):
        ops.extract_epi(create_plane(0, grid=(3, 3))[None], **options)
