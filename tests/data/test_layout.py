"""Directory layouts of annotation tools and public datasets."""

import numpy as np
import pytest
from helpers import create_plane, to_pil_image, write_views
from PIL import Image

from lfzoo import LFZooError
from lfzoo.data import open_dataset

LF = create_plane(1, (24, 32), (3, 3))


def write_files(root, labels, photos=(), scenes=()):
    """Write a label file with one id for each item of `labels`, and the photos and scenes."""
    (root / "classes.txt").write_text("a\nb\nc")
    images = {path: Image.new("L", (32, 24), value) for path, value in labels.items()}
    for path, image in (images | dict.fromkeys(photos, to_pil_image(LF[1, 1]))).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / path)
    for path in scenes:
        write_views(root / path, LF)


def read_class_indices(root, split="train", **options):
    dataset = open_dataset(root, split, orientation="keep", **options)
    return dataset.grid, [int(dataset.labels(index)[0, 0]) for index in range(len(dataset))]


@pytest.mark.parametrize(
    "pattern",
    [
        "labels/{}.png",
        "labels/training/{}_label.png",
        "train/{}_mask.png",
        "train/{}/labels/2_2.png",
        "train/{}/SegmentationClass/2_2.png",
        "SegmentationClass/train/{}/2_2.png",
        "train/masks/{}/label.png",
    ],
)
def test_labels_are_assigned_to_light_fields(pattern, tmp_path):
    labels = {pattern.format("x"): 0, pattern.format("y"): 1, "train/SegmentationObject/x.png": 2}
    write_files(tmp_path, labels, scenes=["train/x", "train/y"])
    assert read_class_indices(tmp_path) == ((3, 3), [0, 1])


@pytest.mark.parametrize(
    ("photo_pattern", "label_pattern"),
    [
        ("images/{split}/ADE_{n}.jpg", "annotations/{split}/ADE_{n}.png"),
        ("{split}/images/{n}.jpg", "{split}/masks/{n}.png"),
        ("{split}/p{n}_jpg.rf.0a{n}.jpg", "{split}/p{n}_jpg.rf.0a{n}_mask.png"),
    ],
    ids=["ade20k", "images and masks", "roboflow"],
)
def test_labels_are_assigned_to_photos(photo_pattern, label_pattern, tmp_path):
    splits = dict(enumerate(["training", "training", "valid"]))
    labels = {label_pattern.format(split=split, n=n): n for n, split in splits.items()}
    photos = [photo_pattern.format(split=split, n=n) for n, split in splits.items()]
    write_files(tmp_path, labels, photos)
    assert read_class_indices(tmp_path) == ((1, 1), [0, 1])
    assert read_class_indices(tmp_path, "val") == ((1, 1), [2])


def test_voc_image_sets_declare_the_splits(tmp_path):
    labels = {f"SegmentationClass/2007_{n}.png": n for n in range(3)}
    write_files(tmp_path, labels, [f"JPEGImages/2007_{n}.jpg" for n in range(4)])
    directory = tmp_path / "ImageSets" / "Segmentation"
    directory.mkdir(parents=True)
    (directory / "train.txt").write_text("2007_0\n2007_2\n")
    (directory / "val.txt").write_text("2007_1\n")
    assert read_class_indices(tmp_path) == ((1, 1), [0, 2])
    assert read_class_indices(tmp_path, "val") == ((1, 1), [1])


def test_class_lists_in_split_directories_must_agree(tmp_path):
    write_files(tmp_path, {"train/x/label.png": 0}, scenes=["train/x", "valid/y"])
    (tmp_path / "classes.txt").unlink()
    (tmp_path / "train" / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, box")
    assert open_dataset(tmp_path).class_names == ("background", "box")
    (tmp_path / "valid" / "_classes.csv").write_text("Pixel Value, Class\n0, box")
    with pytest.raises(LFZooError, match=r"class lists .* differ"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("label_paths", "message"),
    [
        (["labels/x.png"], "matches several scenes"),
        (["train/x/label.png", "labels/train/x.png"], "label the same scene"),
        (["train/x/label.png", "train/x/2_2_label.png"], "label the same scene"),
        (["train/x/0_0_label.png", "train/x/2_2_label.png"], "names the view 0_0"),
    ],
)
def test_ambiguous_label_files_are_rejected(label_paths, message, tmp_path):
    write_files(tmp_path, dict.fromkeys(label_paths, 0), scenes=["train/x", "val/x"])
    with pytest.raises(LFZooError, match=message):
        open_dataset(tmp_path)


def test_label_coordinates_count_as_the_view_names_do(tmp_path):
    write_files(tmp_path, {f"train/x/{n}_{n}_label.png": n for n in range(3)})
    write_views(tmp_path / "train" / "x", LF, "view_{}_{}.png".format)
    assert read_class_indices(tmp_path) == ((3, 3), [1])
    view_labels = open_dataset(tmp_path).load_view_labels(0)
    assert {offset: int(labels.max()) for offset, labels in view_labels.items()} == {
        (-1, -1): 0,
        (0, 0): 1,
        (1, 1): 2,
    }
    assert np.array_equal(open_dataset(tmp_path, centre=(2, 2)).labels(0), view_labels[1, 1])


def test_empty_automatic_split_names_the_fix(tmp_path):
    write_files(tmp_path, {"scene0/label.png": 0}, scenes=["scene0"])
    with pytest.raises(LFZooError, match="move the scenes into train/, val/"):
        open_dataset(tmp_path, "val")
