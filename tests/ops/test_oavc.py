import numpy as np
import pytest
import torch
from helpers import create_plane
from PIL import Image

from lfzoo import ops, read_light_field
from lfzoo.ops.disparity.oavc import estimate_oavc_disparity


def test_oavc_finds_each_plane_of_a_batch():
    lf = torch.stack([create_plane(disparity, (24, 32), (3, 3)) for disparity in (-1, 2)])
    disparity, confidence = estimate_oavc_disparity(ops.Views.from_grid(lf), (-2, 3.1))
    interior = (..., slice(6, -6), slice(6, -6))
    errors = disparity[interior] - torch.tensor([-1, 2])[:, None, None]
    assert errors.abs().max() < 0.021
    assert confidence[interior].min() > 0.9


@pytest.mark.slow
def test_oavc_matches_the_original_on_cotton(shared):
    directory = shared / "light_fields" / "hci_cotton"
    views = ops.Views.from_grid(read_light_field(directory)[None])
    expected = torch.from_numpy(np.array(Image.open(directory / "gt_disp_lowres.pfm")))
    disparity, _ = estimate_oavc_disparity(views, (-1.6, 1.6))
    badpix = 100 * ((disparity[0] - expected).abs() > 0.07).float().mean().item()
    assert badpix == pytest.approx(6.38, abs=0.5)
