"""Tests that distinguish light fields from their labels and previews."""

import numpy as np
import pytest
import torch
from helpers import create_plane, to_pil_image, write_views
from light_fields import pack_lenslets, pack_mosaic
from PIL import Image

from lfzoo import LFZooError, read_light_field
from lfzoo.io.discovery import find_scenes, list_scenes

LF = create_plane(1, grid=(3, 3))


def create_images(directory, file_names):
    for name in file_names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6)).save(directory / name, "png")


@pytest.mark.parametrize(
    ("views", "sidecar_names"),
    [
        ("segway_{}_{}.png", "refocus_0.png refocus_1.png refocus_2.png refocus_3.png"),
        ("mask_{}_{}.png", "shot1.png shot2.png mask_1_1_label.png mask_1_2_label.png"),
        ("{}_{}.png", " ".join(f"slice{n}.png" for n in range(16))),
        ("display{}_{}.png", "thumbs/1.png thumbs/2.png disp2.png disp6.png"),
        ("views/{}_{}.png", "thumbnail.png cover.jpg depth/1_1.png depth/1_2.png capture.lfr"),
        ("views/{}_{}.png", "preview1.png preview2.png preview3.png preview4.png"),
    ],
)
def test_ignores_previews_and_refocused_images(views, sidecar_names, tmp_path):
    (tmp_path / "views").mkdir() if "/" in views else None
    write_views(tmp_path, LF, views.format)
    create_images(tmp_path, sidecar_names)
    assert torch.equal(read_light_field(tmp_path), LF)


@pytest.mark.parametrize(
    "file_names", ["thumbnail.png", "refocus1.png refocus2.png", "1_1_label.png 1_2_label.png"]
)
def test_rejects_directory_of_only_sidecar_files(file_names, tmp_path):
    create_images(tmp_path, file_names)
    with pytest.raises(LFZooError, match="no views named"):
        read_light_field(tmp_path)


def test_finds_scenes_among_previews(tmp_path, caplog):
    for n in range(4):
        write_views(tmp_path / f"scene{n}", LF[:2, :2])
        create_images(
            tmp_path, f"scene{n}.jpg scene{n}_thumb.jpg scene{n}/refocused/1.png previews/{n}.png"
        )
    assert list(find_scenes([tmp_path])) == ["scene0", "scene1", "scene2", "scene3"]
    assert not caplog.messages


def test_finds_scene_nested_in_directory_of_views(tmp_path):
    write_views(write_views(tmp_path / "outer", LF) / "inner", LF)
    assert list(find_scenes([tmp_path])) == ["outer", "inner"]


def test_lists_scenes_in_natural_order_and_logs_skipped_files(tmp_path, caplog):
    create_images(
        tmp_path, "s10.npy s2.zip s2_label.png s10.label.png s3.png labels/s3.png display.zip"
    )
    create_images(tmp_path, "mask_shop/1_1.png face_mask.png classes.txt street_preview.png")
    (tmp_path / "s4").symlink_to(tmp_path / "gone")
    file_names = [path.name for path in list_scenes(tmp_path)]
    assert file_names == [
        "display.zip",
        "face_mask.png",
        "mask_shop",
        "s2.zip",
        "s3.png",
        "s4",
        "s10.npy",
    ]
    assert ["street_preview.png" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("pack_views", [pack_lenslets, pack_mosaic])
@pytest.mark.parametrize("scene_count", [3, 9])
def test_numbered_packed_images_are_separate_scenes(pack_views, scene_count, tmp_path):
    for n in range(scene_count):
        pack_views(create_plane(1 + n % 2, grid=(3, 3))).save(tmp_path / f"IMG_{100 + n}.PNG")
    assert len(find_scenes([tmp_path], (3, 3))) == scene_count
    with pytest.raises(LFZooError, match=f"contains {scene_count} scenes"):
        read_light_field(tmp_path, grid=(3, 3))
    with pytest.raises(LFZooError, match=r"each image looks like a .* of 3x3"):
        read_light_field(tmp_path)


def test_numbered_views_with_grid_are_one_scene(tmp_path):
    write_views(tmp_path, create_plane(1, (48, 66), (3, 3)), lambda u, v: f"{3 * u + v}.png")
    assert list(find_scenes([tmp_path], (3, 3)).values()) == [tmp_path]
    assert len(find_scenes([tmp_path], (1, 1))) == 9


def test_jpeg_blocks_are_not_detected_as_lenslets(tmp_path):
    lf = create_plane(1, (64, 64), (8, 8))
    for n, view in enumerate(lf.flatten(0, 1)):
        to_pil_image(view).resize((256, 256)).save(tmp_path / f"{n}.jpg", quality=30)
    assert list(find_scenes([tmp_path], (8, 8)).values()) == [tmp_path]
    pack_mosaic(lf).resize((1024, 1024)).save(tmp_path / "all.jpg", quality=30)
    actual = read_light_field(tmp_path / "all.jpg", grid=(8, 8), orientation="keep")
    assert (actual[4, 4, :, ::2, ::2].float() - lf[4, 4]).abs().mean() < 12


def test_assigns_unique_names_to_scenes(tmp_path):
    for position in ("a/x/Image1", "b/x/image1", "b/Image2"):
        write_views(tmp_path / position, create_plane(1, grid=(2, 2)))
    np.save(tmp_path / "b" / "Image2.npy", create_plane(1).numpy())
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list(find_scenes([tmp_path])) == ["x_Image1", "b_Image2", "b_Image2_2", "x_image1_2"]


def test_error_names_broken_link(tmp_path):
    directory = write_views(tmp_path / "scene", LF)
    (directory / "1_2.png").unlink()
    for link in (directory / "1_2.png", tmp_path / "other", tmp_path / "lf.npy"):
        link.symlink_to(tmp_path / "gone")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    scenes = find_scenes([tmp_path])
    assert list(scenes) == ["lf", "loop", "other", "scene"]
    for path in scenes.values():
        with pytest.raises(LFZooError, match=r"is a link to .*, which does not exist"):
            read_light_field(path)


def test_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_views(tmp_path / "scene", LF)
    assert torch.equal(read_light_field("~/scene"), LF)
    assert torch.equal(read_light_field([f"~/scene/1_{v}.png" for v in (1, 2, 3)]), LF[:1])
    assert find_scenes(["~"]) == {"scene": tmp_path / "scene"}
