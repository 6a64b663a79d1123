"""Tests of lines, sparse rigs, large grids, lists of views and the centre option."""

import numpy as np
import pytest
import torch
from helpers import create_plane, create_small_model, create_texture, to_pil_image, write_views
from light_fields import create_two_planes, pack_lenslets, shift_views, to_channels_last
from PIL import ImageFilter

from lfzoo import LFZooError, read_light_field
from lfzoo.io import images, limits
from lfzoo.io.reader import has_multiple_scenes, load_views, read_views
from lfzoo.ops.views import Views, list_star_offsets


def write_numbered_views(directory, lf):
    return write_views(directory, lf, lambda u, v: f"frame{u * lf.shape[1] + v}.png")


def create_vertical_edges(grid):
    return create_plane(1, (8, 120), grid).repeat_interleave(10, -2)


@pytest.mark.parametrize("view_count", [2, 3, 4, 7, 9, 16, 25, 101])
def test_infers_numbered_row(view_count, tmp_path):
    row = (
        create_vertical_edges((1, view_count))
        if view_count < 101
        else create_plane(1, (40, 200), (1, view_count))
    )
    assert torch.equal(read_light_field(write_numbered_views(tmp_path, row)), row)


def test_infers_numbered_column(tmp_path):
    column = create_plane(1, grid=(9, 1))
    assert torch.equal(read_light_field(write_numbered_views(tmp_path, column)), column)


@pytest.mark.parametrize("side_length", [2, 3, 4, 5])
@pytest.mark.parametrize("is_snake", [False, True])
def test_infers_numbered_square(side_length, is_snake, tmp_path):
    lf = create_two_planes((64, 80), (side_length, side_length))
    stored = lf.clone()
    if is_snake:
        stored[1::2] = lf[1::2].flip(1)
    assert torch.equal(read_light_field(write_numbered_views(tmp_path, stored)), lf)


def test_numbered_rectangle_requires_grid(tmp_path):
    with pytest.raises(LFZooError, match=r"pass grid=\(rows, columns\)"):
        read_light_field(write_numbered_views(tmp_path, create_plane(1, grid=(3, 7))))


def test_rejects_frames_of_advancing_camera(tmp_path):
    scene = to_pil_image(create_plane(0, (120, 160), (1, 1))[0, 0])
    for n in range(5):
        scene.resize((160, 120), box=(4 * n, 3 * n, 160 - 4 * n, 120 - 3 * n)).save(
            tmp_path / f"{n}.png"
        )
    with pytest.raises(LFZooError, match="1x1 for separate photos"):
        read_light_field(tmp_path)


def test_decodes_only_requested_views_of_large_grid(tmp_path, monkeypatch):
    lf = create_plane(1, (24, 32), (19, 19))
    write_views(tmp_path, lf, lambda u, v: f"{u}_{v}.bmp")
    decoded = []
    decode = images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda file: decoded.append(file) or decode(file))
    monkeypatch.setattr(limits, "MAX_PIXELS", 40 * 24 * 32)
    offsets = list_star_offsets(range(1, 5))
    rig = load_views(tmp_path, offsets)
    assert torch.equal(rig.views.pixels, Views.from_grid(lf[None]).take(offsets))
    assert (len(decoded), len(rig.offsets)) == (33, 361)
    with pytest.raises(LFZooError, match="decoding 361 of them exceeds the limit"):
        read_light_field(tmp_path)


def test_reads_20x20_lenslet_image():
    lf = create_plane(1, (30, 40), (20, 20))
    assert torch.equal(read_light_field(pack_lenslets(lf), grid=(20, 20)), lf)


@pytest.mark.parametrize(
    "offsets",
    [
        list_star_offsets([1, 2]),
        list_star_offsets([7])[::2],
        [(0, 0), *list_star_offsets([1, 2])[1::4], *list_star_offsets([1, 2])[2::4]],
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_passes_sparse_rig_to_any_grid_model(offsets, is_transposed, tmp_path):
    side_length = 2 * max(max(offset) for offset in offsets) + 1
    views = Views.from_grid(create_plane(1, (64, 80), (side_length, side_length))[None]).among(
        offsets
    )
    for (du, dv), view in zip(views.offsets, views.pixels[0], strict=True):
        to_pil_image(view).save(
            tmp_path / (f"{dv}_{du}.png" if is_transposed else f"{du}_{dv}.png")
        )
    model = create_small_model("lf_prism_vits").eval()
    actual = read_views(tmp_path, model.views)
    assert set(actual.offsets) == set(offsets)
    assert torch.equal(actual.take(views.offsets), views.pixels)
    assert model.predict(tmp_path).disparity.median() == pytest.approx(1, abs=0.1)
    with pytest.raises(LFZooError, match=r"sparse rig.*predict"):
        read_light_field(tmp_path)


def test_reads_lists_of_views(tmp_path):
    lf = create_plane(1, grid=(2, 3))
    write_views(tmp_path, lf)
    rows = [[tmp_path / f"{u}_{v}.png" for v in (1, 2, 3)] for u in (1, 2)]
    flat = [*rows[1], *rows[0]]
    assert torch.equal(read_light_field(rows), lf)
    assert torch.equal(read_light_field(flat), lf)
    assert torch.equal(read_light_field([to_pil_image(view) for view in lf[0]]), lf[:1])
    assert torch.equal(read_light_field([*to_channels_last(lf.flatten(0, 1))], grid=(2, 3)), lf)
    assert read_views([[None, rows[0][1]], rows[1][:2]], None).offsets == ((-1, 0), (0, -1), (0, 0))
    lists = (rows, flat, [tmp_path, tmp_path], flat[:1], [lf, lf])
    assert [has_multiple_scenes(items) for items in lists] == [False, False, True, True, True]
    assert has_multiple_scenes(flat, (1, 1))
    to_pil_image(create_plane(0, seed=1)[0, 0]).save(tmp_path / "other.png")
    assert has_multiple_scenes([flat[0], tmp_path / "other.png"])


def test_pair_with_equal_names_follows_list_order(tmp_path):
    pair = create_plane(6, (60, 200), (1, 2))
    files = [
        write_views(tmp_path / name, pair[:, v : v + 1]) / "1_1.png" for v, name in enumerate("ba")
    ]
    assert torch.equal(read_light_field(files), pair)


@pytest.mark.parametrize(
    "store_views", [lambda lf: lf, lambda lf: to_channels_last(lf.transpose(0, 1))]
)
def test_offsets_count_from_selected_centre(store_views):
    lf = create_plane(1, grid=(3, 5))
    views = read_views(store_views(lf), [(0, 0), (1, 2), (-1, 0)], centre=(0, 1))
    assert views.offsets == ((0, 0), (1, 2))
    assert torch.equal(views.pixels[0], torch.stack([lf[0, 1], lf[1, 3]]))
    for centre in [(3, 0), (-1, 0), (1,), "11", (0.5, 1)]:
        with pytest.raises(LFZooError, match="row and a column of its 3x5 grid"):
            read_views(store_views(lf), None, centre=centre)


def test_crops_grid_around_selected_centre():
    lf = create_plane(1, grid=(6, 6))
    for centre in np.ndindex(5, 5):
        cropped = read_light_field(lf, centre=(centre[0] + 1, centre[1]), orientation="keep")
        assert torch.equal(
            cropped[len(cropped) // 2, cropped.shape[1] // 2], lf[centre[0] + 1, centre[1]]
        )
    assert torch.equal(read_light_field(lf, centre=(2, 3)), lf[:5])
    with pytest.raises(LFZooError, match="centre to `predict`"):
        read_light_field(lf[:1, :2], centre=(0, 0))


def test_reads_real_stereo_pair_under_any_names(shared, tmp_path):
    scene = shared / "light_fields" / "kitti_stereo" / "000001_10"
    pair = read_light_field(scene)
    for names in (("left", "right"), ("im0", "im1")):
        directory = tmp_path / names[0]
        directory.mkdir()
        for name, view in zip(names, ("1_1.jpg", "1_2.jpg"), strict=True):
            (directory / f"{name}.jpg").symlink_to(scene / view)
        assert torch.equal(read_light_field(directory), pair)


@pytest.mark.parametrize(
    "convert_view", [to_pil_image, to_channels_last, lambda view: view, lambda view: view / 255]
)
def test_images_in_memory_are_grouped_like_files(convert_view):
    rows = [[convert_view(view) for view in row] for row in create_plane(1, grid=(2, 2))]
    photos = [convert_view(create_plane(0, seed=seed)[0, 0]) for seed in range(4)]
    assert not has_multiple_scenes(rows)
    assert not has_multiple_scenes(rows[0])
    assert not has_multiple_scenes(rows[0], (1, 2))
    assert has_multiple_scenes(rows[0], (1, 1))
    assert has_multiple_scenes(photos)


def test_stack_of_photos_and_list_of_packed_images_are_multiple_scenes():
    lf = create_plane(1, grid=(3, 3))
    assert has_multiple_scenes(torch.stack([create_plane(0, seed=seed)[0, 0] for seed in range(4)]))
    assert has_multiple_scenes([pack_lenslets(lf)] * 2, (3, 3))
    for source in (lf, lf[0], lf[0, :1], lf[0, 0]):
        assert not has_multiple_scenes(source)


@pytest.mark.parametrize(
    "file_names", [("left.png", "right.png"), ("camL.png", "camR.png"), ("1_1.png", "1_2.png")]
)
def test_names_state_layout_of_wide_baseline_pair(file_names, tmp_path, caplog):
    pair = create_two_planes((192, 256), (1, 2), 30, 55)
    write_views(tmp_path, pair, lambda u, v: file_names[v])
    files = [tmp_path / name for name in reversed(file_names)]
    assert torch.equal(read_light_field(tmp_path), pair)
    if file_names[0] != "1_1.png":
        assert not has_multiple_scenes(files)
        assert torch.equal(read_light_field(files), pair)
    assert not caplog.messages


@pytest.mark.parametrize("view_count", [144, 150])
@pytest.mark.parametrize("vertical_error", [0, 0.3])
def test_infers_dense_row_whose_alignment_error_exceeds_its_parallax(view_count, vertical_error):
    indices = torch.arange(view_count)
    errors = 0.45 * indices - (0.45 * indices).round()
    shifts = torch.stack([0.05 * indices + errors, vertical_error * errors.flip(0)], -1)
    row = shift_views(create_plane(0, grid=(1, view_count)), shifts[None])
    assert torch.equal(read_light_field(row[0]), row)
    assert torch.equal(read_light_field(row[0], grid=(1, view_count)), row)


@pytest.mark.parametrize("grid", [(20, 3), (3, 20), (13, 5)])
def test_elongated_grid_is_not_inferred_as_line(grid):
    shifts = 0.4 * torch.from_numpy(np.indices(grid)[::-1].copy()).permute(1, 2, 0)
    with pytest.raises(LFZooError, match="pass grid="):
        read_light_field(shift_views(create_plane(0, grid=grid), shifts).flatten(0, 1))


@pytest.mark.parametrize("frame_count", [7, 9])
def test_rejects_focal_stack(frame_count):
    image = to_pil_image((255 * create_texture((96, 128))).byte())
    frames = []
    for focus in np.linspace(0, 2, frame_count):
        frame = np.array(image.filter(ImageFilter.GaussianBlur(float(focus))))
        frame[48:] = np.asarray(image.filter(ImageFilter.GaussianBlur(float(2 - focus))))[48:]
        frames.append(frame)
    with pytest.raises(ValueError, match="focal stack"):
        read_light_field(frames)
