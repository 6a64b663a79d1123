import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_texture

from lfzoo import ops, read_light_field
from lfzoo.ops.alignment import apply_alignment, estimate_alignment
from lfzoo.ops.views import CENTRE, list_grid_offsets

SIZE = (96, 128)
RIGS = {
    "grid": list_grid_offsets((3, 3)),
    "pair": [CENTRE, (0, 1)],
    "corners": [(-2, -2), (-2, 2), CENTRE, (2, -2), (2, 2)],
}


def render_views(offsets, errors=None, disparity=0.0):
    """Render a box before a wall. `errors` has each view's shift x, y, angle and gain."""
    height, width = SIZE
    y, x = torch.meshgrid(*(torch.arange(n) - (n - 1) / 2 for n in SIZE), indexing="ij")
    errors = np.tile([0, 0, 0, 1], (len(offsets), 1)) if errors is None else errors
    views = []
    for (du, dv), (shift_x, shift_y, angle, gain) in zip(offsets, errors, strict=True):
        view_x = x * np.cos(angle) - y * np.sin(angle) + shift_x
        view_y = x * np.sin(angle) + y * np.cos(angle) + shift_y
        view = torch.zeros(3, *SIZE)
        for seed, depth, radius in [(0, disparity - 0.7, np.inf), (1, disparity + 1.4, 25)]:
            grid = torch.stack([view_x + depth * dv, view_y + depth * du], dim=-1).float()
            texture = create_texture((2 * height, 2 * width), seed)[None] * 0.8
            layer = F.grid_sample(
                texture, grid[None] / torch.tensor([width, height]), align_corners=False
            )
            view = layer[0].where(grid.abs().amax(-1) < radius, view)
        views.append(view * gain)
    return ops.Views(torch.stack(views)[None].mul(255).round().byte(), offsets)


def sample_errors(offsets, seed):
    errors = np.random.default_rng(seed).uniform(-1, 1, (len(offsets), 4))
    errors = errors * [1, 1, np.radians(0.3), 0.1] + [0, 0, 0, 1]
    errors[offsets.index(CENTRE)] = [0, 0, 0, 1]
    # A shift in proportion to the offsets is a constant disparity, which is no misalignment.
    directions = np.array(offsets)[:, ::-1]
    errors[:, :2] -= directions * (errors[:, :2] * directions).sum() / (directions**2).sum()
    return errors


def compute_median_error(views, expected):
    return (views.pixels.float() - expected.pixels).abs().flatten(2).median(2).values.max()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rig", RIGS)
def test_align_views_restores_misaligned_views(rig, seed):
    offsets, errors = RIGS[rig], sample_errors(RIGS[rig], seed)
    expected, misaligned = render_views(offsets), render_views(offsets, errors)
    shifts = estimate_alignment(misaligned).transforms[0, :, :2]
    np.testing.assert_allclose(shifts, -errors[:, :2], atol=0.06)
    aligned = ops.align_views(misaligned)
    assert compute_median_error(aligned, expected) <= compute_median_error(misaligned, expected) / 2
    assert torch.equal(aligned.centre, misaligned.centre)


@pytest.mark.parametrize(("rig", "disparity"), [("grid", 0), ("corners", 3), ("pair", 30)])
def test_align_views_returns_aligned_input(rig, disparity):
    views = render_views(RIGS[rig], disparity=disparity)
    assert ops.align_views(views) is views


def test_align_views_returns_aligned_benchmark_scene(shared):
    lf = read_light_field(shared / "light_fields" / "hci_cotton", orientation="keep")
    rig = lf[None, ::4, ::4]
    assert ops.align_views(rig) is rig


def test_batch_entries_are_aligned_independently():
    offsets = RIGS["grid"]
    clean, misaligned = render_views(offsets), render_views(offsets, sample_errors(offsets, 0))
    lf = torch.cat([clean.pixels, misaligned.pixels]).unflatten(1, (3, 3)) / 255
    aligned = ops.align_views(lf)
    assert torch.equal(aligned[0], lf[0])
    torch.testing.assert_close(aligned[1], ops.align_views(lf[1:])[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("error", [[0, 9, 0, 1], [0, 0, np.radians(12), 1]])
def test_unrectified_views_raise(error):
    errors = np.array([[0, 0, 0, 1], error])
    with pytest.raises(ValueError, match=r"need rectification: the view at offset \(0, 1\)"):
        ops.align_views(render_views(RIGS["pair"], errors))


def test_views_without_common_texture_are_unchanged():
    black_corner = render_views(RIGS["grid"]).pixels.unflatten(1, (3, 3))
    black_corner[:, 0, 0] = 0
    noise, blank = torch.rand(1, 3, 3, 3, *SIZE), torch.ones(1, 3, 3, 3, 5, 7)
    for lf in (black_corner, noise, blank):
        assert ops.align_views(lf) is lf


def test_alignment_exports():
    class Aligner(torch.nn.Module):
        def forward(self, pixels):
            views = ops.Views(pixels, RIGS["pair"])
            return apply_alignment(views, estimate_alignment(views)).pixels

    clean, misaligned = (
        render_views(RIGS["pair"], errors) for errors in (None, sample_errors(RIGS["pair"], 0))
    )
    program = torch.export.export(Aligner(), (clean.pixels,)).module()
    assert torch.equal(program(misaligned.pixels), ops.align_views(misaligned).pixels)


@pytest.mark.cuda
def test_cuda_alignment_matches_cpu():
    views = render_views(RIGS["grid"], sample_errors(RIGS["grid"], 0))
    assert compute_median_error(ops.align_views(views.cuda()).cpu(), ops.align_views(views)) == 0
