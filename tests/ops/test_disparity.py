import functools
import io

import numpy as np
import pytest
import torch
from helpers import create_plane, to_pil_image
from known_scenes import STAR, render_box_scene, render_textureless_street
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

import lfzoo
from lfzoo.data import render_camouflage
from lfzoo.ops import Views, estimate_disparity
from lfzoo.ops.disparity import learned, network, select_disparity_offsets
from lfzoo.ops.disparity.oavc import estimate_oavc_disparity
from lfzoo.ops.views import get_view_distance, list_grid_offsets, list_star_offsets

coarse_and_full = pytest.mark.parametrize("coarse", [False, True])
get_street = functools.cache(render_textureless_street)

RIGS = {
    "cross": [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)],
    "centre and corners": [(0, 0), (4, 4), (4, -4), (-4, 4), (-4, -4)],
    "strided": list_star_offsets([5, 10]),
    "row": [(0, step) for step in range(-4, 5)],
    "left of a pair": [(0, 0), (0, 1)],
    "right of a pair": [(0, -1), (0, 0)],
    "vertical pair": [(0, 0), (1, 0)],
    "one of four corners": [(0, 0), (0, 7), (7, 0), (7, 7)],
    "off the rays": [(0, 0), (1, 2), (-2, 1), (-1, -2), (2, -1)],
}


def compute_badpix(estimate, expected, tolerance=0.07):
    """Return the fraction of pixels whose error exceeds `tolerance` or is NaN."""
    return 1 - float(((estimate - expected).abs() <= tolerance).float().mean())


@coarse_and_full
@pytest.mark.parametrize("disparity", [-7, 0, 5])
def test_finds_a_plane_without_a_range(disparity, coarse):
    estimate = estimate_disparity(create_plane(disparity, (96, 128))[None], coarse=coarse)
    assert compute_badpix(estimate[0, 30:-30, 30:-30], disparity) < 0.05


@pytest.mark.parametrize(("seed", "grid"), [(0, (9, 9)), (1, (5, 5)), (2, (4, 7))])
def test_finds_a_camouflaged_occluder(seed, grid):
    scene = render_camouflage(seed, grid=grid)
    assert compute_badpix(estimate_disparity(scene.lf[None])[0], scene.disparity, 0.15) < 0.04


@coarse_and_full
@pytest.mark.parametrize("rig", RIGS)
def test_accepts_any_rig(rig, coarse):
    radius = max(map(get_view_distance, RIGS[rig]))
    views, expected = render_box_scene(-2.3 / radius, 3.6 / radius, offsets=RIGS[rig])
    estimate = estimate_disparity(views, coarse=coarse)[0]
    assert compute_badpix(estimate, expected, 0.5 / radius) < 0.04


@coarse_and_full
@pytest.mark.parametrize(
    ("offsets", "far", "near"),
    [
        (RIGS["left of a pair"], 10, 45),
        (RIGS["right of a pair"], 45, 70),
        (list_star_offsets([1, 2]), 2, 12),
        (RIGS["cross"], -20, -12),
    ],
)
def test_finds_large_disparities(offsets, far, near, coarse):
    views, expected = render_box_scene(far, near, (80, 320), offsets)
    assert compute_badpix(estimate_disparity(views, coarse=coarse)[0], expected, 1) < 0.05


@coarse_and_full
def test_disparity_range_extends_the_search(coarse):
    views, expected = render_box_scene(90, 100, (60, 240), RIGS["left of a pair"])
    estimate = estimate_disparity(views, (0, 120), coarse=coarse)
    assert compute_badpix(estimate[0, :, 100:], expected[:, 100:], 1) < 0.08


@coarse_and_full
@pytest.mark.parametrize("limits", [(-0.5, 1.5), (-9000, 9000), (8000, 9000)])
def test_estimate_stays_within_disparity_range(limits, coarse):
    estimate = estimate_disparity(create_plane(3, grid=(3, 3))[None], limits, coarse=coarse)
    assert estimate.min() >= limits[0] and estimate.max() <= limits[1]


def test_narrow_disparity_range_keeps_the_accuracy():
    views, expected = render_box_scene(-0.6, 1.3)
    assert compute_badpix(estimate_disparity(views, (-0.7, 1.4))[0], expected) < 0.02


@pytest.mark.parametrize(
    "noise_std", [0, pytest.param(0.006, marks=pytest.mark.xfail(reason="BadPix is 22%"))]
)
def test_resolves_a_thin_railing(noise_std):
    views, expected, masks = get_street(noise_std)
    estimate = estimate_disparity(views)[0]
    assert compute_badpix(estimate[masks["railing"]], expected[masks["railing"]]) < 0.2


@pytest.mark.xfail(strict=True, reason="a limit of the network, stated in docs/disparity.md")
@pytest.mark.parametrize("noise_std", [0, 0.006])
def test_textureless_surfaces_are_filled_from_their_surroundings(noise_std):
    views, expected, masks = get_street(noise_std)
    estimate = estimate_disparity(views)[0]
    lane = masks["road"].clone()
    lane[:, :56] = lane[:, 100:] = False
    for mask, max_badpix in [(masks["sky"], 0.02), (masks["van"], 0.02), (lane, 0.15)]:
        assert compute_badpix(estimate[mask], expected[mask]) < max_badpix


def test_tolerates_jpeg_compression():
    def compress_view(view):
        stream = io.BytesIO()
        to_pil_image(view).save(stream, "jpeg", quality=85)
        return pil_to_tensor(Image.open(stream))

    views, expected = render_box_scene(-0.6, 1.3)
    views = views.map(lambda pixels: torch.stack([compress_view(view) for view in pixels[0]])[None])
    assert compute_badpix(estimate_disparity(views)[0], expected) < 0.04


def test_tolerates_black_and_unevenly_exposed_views():
    scene = render_camouflage(0)
    degraded = scene.lf / 255
    degraded[[0, 0, 8, 8], [0, 8, 0, 8]] = 0
    degraded[[0, 4, 4, 8], [4, 0, 8, 4]] *= 0.6
    degraded[:, :4] *= 0.98
    clean_badpix, degraded_badpix = (
        compute_badpix(estimate_disparity(lf[None])[0], scene.disparity)
        for lf in (scene.lf, degraded)
    )
    assert degraded_badpix < clean_badpix + 0.01


def test_camera_arrays_are_aligned_by_default():
    views, expected = render_box_scene(-1, 2, (144, 192), list_star_offsets([1]))
    pixels = views.pixels.clone()
    # Each shift is across its view's offset, so that it does not move the zero plane.
    for index, (du, dv) in enumerate(views.offsets):
        pixels[:, index] = pixels[:, index].roll((2 * dv, -2 * du), (-2, -1))
    misaligned = Views(pixels, views.offsets)
    clean_badpix = compute_badpix(estimate_disparity(views)[0], expected)
    aligned_badpix = compute_badpix(estimate_disparity(misaligned)[0], expected)
    assert aligned_badpix < clean_badpix + 0.02
    assert aligned_badpix < compute_badpix(estimate_disparity(misaligned, align=False)[0], expected)


@coarse_and_full
def test_confidence_is_lower_on_a_textureless_surface(coarse):
    views, _, masks = get_street(0)
    estimate, confidence = estimate_disparity(views, coarse=coarse, return_confidence=True)
    assert torch.equal(estimate, estimate_disparity(views, coarse=coarse))
    assert confidence.shape == estimate.shape and confidence.min() >= 0 and confidence.max() <= 1
    house_confidence, sky_confidence = (confidence[0][masks[n]].median() for n in ("house", "sky"))
    assert house_confidence > 0.7 > 0.3 > sky_confidence


def test_unrelated_views_have_low_confidence():
    views = torch.stack([create_plane(0, grid=(1, 1), seed=seed)[0, 0] for seed in range(9)])
    _, confidence = estimate_disparity(views.unflatten(0, (1, 3, 3)), return_confidence=True)
    assert confidence.mean() < 0.3


@pytest.mark.parametrize("grey", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("grid", [(5, 5), (1, 2)])
def test_blank_scene_has_zero_disparity_and_confidence(grid, grey):
    lf = torch.full((1, *grid, 3, 20, 20), grey)
    estimate, confidence = estimate_disparity(lf, return_confidence=True)
    assert estimate.std() < 1e-3 and estimate.abs().max() < 0.1 and confidence.max() < 0.05


@coarse_and_full
def test_estimate_is_independent_of_batch_and_dtype(coarse):
    rig = RIGS["cross"]
    scenes = [render_box_scene(far, near, offsets=rig)[0] for far, near in [(-1, 2), (10, 16)]]
    batch = Views(torch.cat([scene.pixels for scene in scenes]).double() / 255, tuple(rig))
    estimates = estimate_disparity(batch, coarse=coarse)
    assert estimates.dtype == torch.float32
    for estimate, scene in zip(estimates, scenes, strict=True):
        assert compute_badpix(estimate, estimate_disparity(scene, coarse=coarse)[0], 0.01) < 0.005


def test_large_image_is_refined_in_strips_without_seams(monkeypatch):
    monkeypatch.setattr(learned, "_MAX_COARSE_AREA", 48 * 32)
    views, expected = render_box_scene(-1.2, 3.3, (190, 126), list_star_offsets([1, 2]))
    unsplit = estimate_disparity(views)[0]
    monkeypatch.setattr(network, "_MAX_STRIP_AREA", 128 * 126)
    in_strips = estimate_disparity(views)[0]
    assert compute_badpix(in_strips, expected) < 0.03
    assert compute_badpix(in_strips, unsplit, 0.01) < 0.005


@coarse_and_full
def test_runs_on_the_meta_device(coarse):
    lf = torch.empty(2, 1, 2, 3, 8, 12, device="meta")
    assert estimate_disparity(lf, coarse=coarse, align=False).shape == (2, 8, 12)


@coarse_and_full
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (33, 5)])
@pytest.mark.parametrize("grid", [(3, 3), (1, 2)])
def test_tiny_images_have_finite_estimates(grid, size, coarse):
    maps = estimate_disparity(torch.rand(2, *grid, 3, *size), coarse=coarse, return_confidence=True)
    assert all(each.shape == (2, *size) and each.isfinite().all() for each in maps)


def test_loading_the_weights_leaves_the_random_state_unchanged():
    learned._networks.clear()
    state = torch.get_rng_state()
    with torch.inference_mode():
        estimate_disparity(torch.zeros(1, 1, 2, 3, 8, 8), coarse=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(p.is_inference() for p in learned.get_network(torch.device("cpu")).parameters())


class Estimator(torch.nn.Module):
    def __init__(self, rig, coarse):
        super().__init__()
        self.offsets, self.coarse = RIGS[rig], coarse

    def forward(self, pixels):
        return estimate_disparity(Views(pixels, self.offsets), coarse=self.coarse, align=False)


@pytest.mark.parametrize(
    ("rig", "coarse"),
    [
        ("cross", True),
        pytest.param("cross", False, marks=pytest.mark.slow),
        pytest.param("left of a pair", True, marks=pytest.mark.slow),
    ],
)
def test_compiles_to_one_graph(rig, coarse):
    learned._networks.clear()
    pixels = render_box_scene(-1, 2, (24, 32), RIGS[rig])[0].pixels
    estimator = Estimator(rig, coarse)
    compiled = torch.compile(estimator, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(pixels), estimator(pixels), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("rig", "coarse"), [("cross", False), ("left of a pair", True)])
def test_exports_to_onnx_with_a_dynamic_batch(rig, coarse):
    learned._networks.clear()
    scenes = [render_box_scene(-1, near, (24, 32), RIGS[rig])[0] for near in (1, 2, 3)]
    pixels = torch.cat([scene.pixels for scene in scenes])
    estimator = Estimator(rig, coarse).eval()
    dynamic_shapes = [{0: torch.export.Dim("batch", max=8)}]
    program = torch.export.export(estimator, (pixels[:2],), dynamic_shapes=dynamic_shapes)
    (estimate,) = torch.onnx.export(program, optimize=False, verbose=False)(pixels)
    assert compute_badpix(estimate, estimator(pixels), 0.01) < 0.005


def test_oavc_method_reads_every_view_unaligned():
    views, _ = render_box_scene(-0.3, 1, (16, 24), RIGS["cross"])
    estimate = estimate_disparity(views, (-1, 2), method="oavc")
    assert torch.equal(estimate, estimate_oavc_disparity(views, (-1, 2))[0].clamp(-1, 2))


def test_selects_near_views_and_prefers_the_rays():
    assert set(select_disparity_offsets(list_grid_offsets((15, 15)))) == set(STAR)
    assert len(select_disparity_offsets(list_grid_offsets((5, 5)))) == 25
    assert select_disparity_offsets(list_grid_offsets((1, 101)))[-1] == (0, 4)
    assert all(set(select_disparity_offsets(rig)) == set(rig) for rig in RIGS.values())


@pytest.mark.parametrize("offsets", [[(0, 0)], [(0, 1), (0, 2)]])
def test_requires_the_centre_and_another_view(offsets):
    with pytest.raises(ValueError, match="at least one other"):
        estimate_disparity(Views(torch.rand(1, len(offsets), 3, 8, 8), tuple(offsets)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sgm"}, "method='sgm'"),
        ({"method": "oavc", "coarse": True}, "coarse=True requires"),
        ({"disparity_range": (2, 1)}, "lowest, highest"),
        ({"disparity_range": (0, float("inf"))}, "disparity_range must be a finite"),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        estimate_disparity(torch.rand(1, 1, 2, 3, 8, 8), **options)


@pytest.mark.cuda
@coarse_and_full
@pytest.mark.parametrize("rig", ["cross", "left of a pair"])
def test_keeps_its_precision_under_autocast(rig, coarse):
    views, expected = render_box_scene(2, 14, offsets=RIGS[rig])
    with torch.autocast("cuda"):
        estimate, _ = estimate_disparity(views.to("cuda"), coarse=coarse, return_confidence=True)
    assert estimate.dtype == torch.float32
    assert compute_badpix(estimate[0].cpu(), expected, 1) < 0.08


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_badpix_on_hci_cotton(shared, device):
    directory = shared / "light_fields" / "hci_cotton"
    estimate = estimate_disparity(lfzoo.read_light_field(directory)[None].to(device))[0].cpu()
    expected = torch.tensor(np.array(Image.open(directory / "gt_disp_lowres.pfm")))
    assert compute_badpix(estimate, expected) < 0.015


@pytest.mark.parametrize(
    "pair_index", [160, *(pytest.param(index, marks=pytest.mark.slow) for index in range(1, 38, 6))]
)
def test_error_rate_on_kitti_pairs(shared, pair_index):
    directory = shared / "light_fields" / "kitti_stereo" / f"{pair_index:06}_10"
    pixels = torch.stack([pil_to_tensor(Image.open(directory / f"1_{n}.jpg")) for n in (1, 2)])
    estimate = estimate_disparity(Views(pixels[None], ((0, 0), (0, 1))))[0]
    lidar = torch.tensor(np.array(Image.open(directory / "disparity.png"), np.float32)) / 256
    assert compute_badpix(estimate[lidar > 0], lidar[lidar > 0], 2) < 0.2
