import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import create_plane, create_texture, write_views
from light_fields import create_two_planes, misalign_views

from lfzoo import LFZooError, find_orientation, read_light_field
from lfzoo.data import render_street
from lfzoo.io.discovery import find_scenes
from lfzoo.io.reader import measure_orientation, open_views
from lfzoo.ops.orientation import Orientation

REAL_SCENES = ["epfl_bikes", "hci_cotton", "inria_hublais"]
BOTH_MIRRORED = Orientation(mirrored_columns=True, mirrored_rows=True)
EIGHT_ORDERS = [
    Orientation(False, False, *flags) for flags in itertools.product((False, True), repeat=3)
]


def reverse_odd_rows(lf):
    lf = lf.clone()
    lf[1::2] = lf[1::2].flip(1)
    return lf


def add_noise(lf, std):
    return (lf + std * torch.randn(lf.shape)).clamp(0, 255).byte()


def store_in_order(lf, orientation):
    is_mirrored = (orientation.mirrored_rows, orientation.mirrored_columns)
    lf = lf.flip([axis for axis in (0, 1) if is_mirrored[axis]])
    return lf.transpose(0, 1) if orientation.transposed else lf


PERMUTATIONS = {
    "keep": lambda lf: lf,
    "transposed": lambda lf: lf.transpose(0, 1),
    "mirrored-columns": lambda lf: lf.flip(1),
    "transposed,mirrored-columns": lambda lf: lf.flip(1).transpose(0, 1),
    "snake-rows": reverse_odd_rows,
    "snake-columns,transposed": lambda lf: reverse_odd_rows(lf).transpose(0, 1),
}


@pytest.fixture(scope="module", params=["street", "noisy", "wide", *REAL_SCENES])
def scene(request):
    if request.param == "street":
        return render_street(3, (150, 200), (5, 5)).lf
    if request.param == "noisy":
        torch.manual_seed(0)
        return add_noise(create_two_planes((150, 200), (6, 5), 0, 1), 8)
    if request.param == "wide":
        return create_plane(7, (200, 260), (5, 5))
    path = request.getfixturevalue("shared") / "light_fields" / request.param
    return read_light_field(path, orientation="keep")


@pytest.mark.parametrize("name", PERMUTATIONS)
def test_corrects_each_permutation_and_logs_it_once(scene, name, caplog):
    stored = PERMUTATIONS[name](scene)
    assert str(find_orientation(stored)) == name
    assert torch.equal(read_light_field(stored), scene)
    assert [name in message for message in caplog.messages] == [True] * (name != "keep")
    assert torch.equal(read_light_field(stored, orientation=name), scene)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scene", ["street", "noisy", *REAL_SCENES], indirect=True)
def test_rejects_shuffled_views(scene, seed):
    top, left = (length // 2 - 2 for length in scene.shape[:2])
    views = scene[top : top + 5, left : left + 5].flatten(0, 1)
    permutation = torch.randperm(25, generator=torch.Generator().manual_seed(seed))
    with pytest.raises(LFZooError, match="fits no grid order"):
        read_light_field(views[permutation].unflatten(0, (5, 5)))


@pytest.mark.parametrize("is_flat", [False, True])
def test_rejects_shuffled_views_despite_stated_grid(is_flat):
    lf = create_plane(1, (96, 128), (5, 5)) if is_flat else create_two_planes(far_disparity=0)
    views = lf.flatten(0, 1)[torch.randperm(25)]
    with pytest.raises(LFZooError, match="fits no grid order"):
        read_light_field(views, grid=(5, 5))


@pytest.mark.parametrize(
    "create_scene",
    [
        create_two_planes,
        lambda: create_two_planes((120, 160), (4, 4), far_disparity=1, near_disparity=5),
        lambda: add_noise(create_two_planes(), 4),
        lambda: render_street(1, (150, 200), (5, 5)).lf,
    ],
)
def test_occlusion_distinguishes_all_eight_orders(create_scene, caplog):
    lf = create_scene()
    assert [find_orientation(store_in_order(lf, order)) for order in EIGHT_ORDERS] == EIGHT_ORDERS
    assert torch.equal(read_light_field(lf.flip(0, 1)), lf)
    assert caplog.messages[0].endswith("mirrored-columns,mirrored-rows; corrected")


def test_occlusion_corrects_reversed_row():
    row = create_two_planes((240, 160), (1, 9))
    assert str(find_orientation(row.flip(1))) == "mirrored-columns"
    assert str(find_orientation(row)) == "keep"


def test_pools_occlusion_along_long_row_with_wide_baseline(caplog):
    view_count, height, width = 40, 96, 128
    wall, posts = (create_texture((height, width + 12 * view_count), seed) for seed in (0, 1))
    is_post = torch.arange(posts.shape[-1]) % 150 < 45
    views = [
        posts.narrow(-1, 12 * i, width).where(
            is_post[12 * i :][:width], wall.narrow(-1, 3 * i, width)
        )
        for i in range(view_count)
    ]
    row = (255 * torch.stack(views)[None]).byte()
    assert torch.equal(read_light_field(row), row)
    assert not caplog.messages
    assert torch.equal(read_light_field(row.flip(1)), row)


def test_warns_that_depth_may_be_inverted_without_occlusion(caplog):
    lf = create_plane(1)
    assert torch.equal(read_light_field(lf.flip(0, 1)), lf.flip(0, 1))
    assert torch.equal(read_light_field(lf.flip(0)), lf.flip(0, 1))
    assert ["no occlusion shows which" in message for message in caplog.messages] == [True]
    assert torch.equal(read_light_field(lf.flip(0), orientation="mirrored-rows"), lf)


def test_weak_evidence_of_reversal_preserves_order_and_warns(caplog):
    stored = render_street(3, (150, 200), (5, 5)).lf.flip(0, 1)
    assert torch.equal(read_light_field(stored), stored)
    assert ["depth may be inverted" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("max_shift", [0.3, 1])
@pytest.mark.parametrize("disparities", [(0, 0), (1, 1), (0, 1), (-1, 2)])
def test_misalignment_never_reorders_views(disparities, max_shift):
    far_disparity, near_disparity = disparities
    if far_disparity == near_disparity:
        lf = create_plane(far_disparity, (96, 128), (3, 3))
    else:
        lf = create_two_planes((96, 128), (3, 3), *disparities)
    for seed in range(4):
        assert find_orientation(misalign_views(lf, max_shift, seed)) == Orientation(), seed


@pytest.mark.parametrize("seed", range(3))
def test_relative_parallax_finds_order_of_misaligned_array(seed):
    lf = misalign_views(create_two_planes((192, 256), (3, 3), 0, 1), 1.5, seed)
    assert find_orientation(lf) == Orientation()
    assert find_orientation(lf.transpose(0, 1)) == Orientation(transposed=True)


def test_evidence_describes_the_decision(tmp_path):
    lf = create_two_planes()
    evidence = measure_orientation([open_views(lf.flip(0, 1))])
    assert (evidence.orientation, evidence.warning) == (BOTH_MIRRORED, None)
    assert evidence.parallax_score > 0.8
    assert evidence.depth_order_score > 4
    assert evidence.describe().startswith("mirrored-columns,mirrored-rows (explains ")
    write_views(tmp_path, lf[:2, :1], lambda u, v: ("left.png", "right.png")[u])
    evidence = measure_orientation([open_views(tmp_path)])
    assert evidence.describe() == "keep (stated by the file names)"


def test_preserves_order_of_every_real_capture_without_warning(shared):
    scenes = find_scenes([shared / "light_fields"])
    evidence = {
        name: measure_orientation([open_views(path)])
        for name, path in scenes.items()
        if "IMG" not in name
    }
    assert {name: e.warning for name, e in evidence.items() if e.warning} == {}
    assert str(evidence.pop("views_5x5").orientation) == "transposed"
    assert [str(e.orientation) for e in evidence.values()] == ["keep"] * 21


@pytest.mark.parametrize(
    "name", ["epfl_bikes", "hci_cotton", "kalantari_1555_corners", "kalantari_corners/rock"]
)
def test_corrects_real_captures_with_reversed_rows_or_both_axes(shared, name):
    lf = read_light_field(shared / "light_fields" / name, orientation="keep")
    for order in (Orientation(mirrored_rows=True), BOTH_MIRRORED):
        assert find_orientation(store_in_order(lf, order)) == order


@pytest.mark.parametrize("seed", range(5))
def test_preserves_order_without_evidence(seed):
    torch.manual_seed(seed)
    static = add_noise(create_plane(0, seed=seed), seed)
    stripes = create_plane(1, grid=(1, 9), seed=seed)[..., :1, :].expand(9, 9, 3, 48, 64)
    uniform = torch.randint(256, (5, 5, 3, 1, 1)).byte().expand(-1, -1, -1, 20, 20)
    noise = torch.randint(256, (3, 3, 3, 10 + 3 * seed, 12 + 5 * seed)).byte()
    for lf in (static, stripes, uniform, noise):
        assert torch.equal(read_light_field(lf), lf)


def test_result_is_independent_of_default_dtype():
    lf = misalign_views(create_two_planes(grid=(3, 3)), 0.3, seed=0).transpose(0, 1).flatten(0, 1)
    expected = read_light_field(lf)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(read_light_field(lf), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_error_lists_valid_orientations():
    with pytest.raises(ValueError, match=r"transposed.*got orientation='sideways'"):
        read_light_field(create_plane(1), orientation="sideways")


def test_rejects_grid_of_unrelated_photos():
    photos = torch.stack([create_texture((8, 8), seed) for seed in range(4)])
    photos = (255 * F.interpolate(photos, (192, 256), mode="bilinear")).byte()
    with pytest.raises(LFZooError, match="--grid 1x1"):
        read_light_field(photos.unflatten(0, (2, 2)))


def test_corrects_transposed_noisy_capture_with_little_parallax(shared):
    lf = read_light_field(shared / "light_fields" / "lytro_grids" / "lfrd_wall")
    assert str(find_orientation(lf.transpose(0, 1))) == "transposed"
