import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import create_plane, create_small_model, to_pil_image, write_views
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from lfzoo import LFZooError
from lfzoo.classes import URBANLF_CLASSES
from lfzoo.data import (
    Augmentation,
    SceneFolder,
    UrbanLF,
    as_scenes,
    datasets,
    open_dataset,
    render_street,
)
from lfzoo.results.segmentation import Segmentation

LABELS = np.tile(np.array([1, 2, 255, 0], np.uint8), (48, 16))
LF = create_plane(1, grid=(3, 3))


def write_dataset(root, scene_count=2, split="train"):
    root.mkdir(exist_ok=True)
    (root / "classes.txt").write_text("wall 0 0 0\ntraffic sign, 200, 10, 10\nsky #0a0ac8\n")
    for index in range(scene_count):
        directory = write_views(
            root / split / f"scene{index}", create_plane(1, grid=(3, 3), seed=index)
        )
        save_labels(directory / "label.png")
    return root


def save_labels(file, labels=LABELS):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(labels).save(file)


@pytest.fixture
def urbanlf_copy(urbanlf, tmp_path):
    return shutil.copytree(urbanlf, tmp_path / "data")


def convert_label_arrays(root, convert_labels):
    for file in root.rglob("5_5_label.npy"):
        np.save(file, convert_labels(np.load(file)))


def test_urbanlf_ids_count_from_one_in_both_subsets(urbanlf, urbanlf_copy):
    for file in urbanlf_copy.rglob("5_5_label.npy"):
        file.rename(file.with_name("label.npy"))
        Image.new("RGB", (64, 48)).save(file.with_name("label.png"))
    scene = render_street(2, (48, 64))
    for root in (urbanlf, urbanlf_copy):
        lf, labels = open_dataset(root, "val")[0]
        assert torch.equal(lf, scene.lf) and torch.equal(labels, scene.labels)
    assert UrbanLF(urbanlf, "test")[0][1] is None
    assert open_dataset(urbanlf_copy, "val").with_colour_labels(0).labels(0).unique().tolist() == [
        3
    ]
    with pytest.raises(LFZooError, match="omit centre"):
        open_dataset(urbanlf_copy, centre=(0, 0))


def test_urbanlf_id_zero_is_unknown(urbanlf, urbanlf_copy):
    convert_label_arrays(urbanlf_copy, lambda labels: labels * (np.arange(48)[:, None] > 3))
    labels, original_labels = (open_dataset(root).labels(0) for root in (urbanlf_copy, urbanlf))
    assert (labels[:4] == 255).all() and torch.equal(labels[4:], original_labels[4:])


def test_declared_classes_disable_urbanlf_detection(urbanlf, urbanlf_copy):
    convert_label_arrays(urbanlf_copy, lambda labels: np.where(labels == 255, 0, labels - 1))
    np.save(urbanlf_copy / "val" / "Image10" / "5_5_label.npy", np.zeros((48, 64), int))
    with pytest.raises(LFZooError, match=r"no classes\.txt, and is not UrbanLF"):
        open_dataset(urbanlf_copy)
    (urbanlf_copy / "classes.txt").write_text("\n".join(URBANLF_CLASSES))
    assert torch.equal(open_dataset(urbanlf_copy).labels(0), open_dataset(urbanlf).labels(0) % 255)
    convert_label_arrays(urbanlf_copy, np.ones_like)
    assert open_dataset(urbanlf_copy).labels(0).unique().tolist() == [1]
    (urbanlf_copy / "classes.txt").unlink()
    assert open_dataset(urbanlf_copy, "train", ["road", "sky"]).labels(0).unique().tolist() == [1]
    assert UrbanLF(urbanlf_copy, "train", ["sky", "bike"]).labels(0).unique().tolist() == [1]


def test_arrays_outside_urbanlf_layout_require_a_class_list(tmp_path):
    np.save(write_views(tmp_path / "train" / "a", LF) / "label.npy", LABELS % 2 + 1)
    with pytest.raises(LFZooError, match=r"add classes\.txt"):
        open_dataset(tmp_path)
    assert np.array_equal(open_dataset(tmp_path, "train", list("abc")).labels(0), LABELS % 2 + 1)


def test_augmentation_accepts_a_loaded_sample(urbanlf):
    sample = Augmentation(size=(32, 32))(open_dataset(urbanlf).load(0, [(0, 0), (0, 1), (0, -1)]))
    assert sample.views.pixels.shape == (1, 3, 3, 32, 32)


def test_scenes_and_labels_are_found_in_every_layout(tmp_path):
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    train, array = tmp_path / "train", LF.permute(0, 1, 3, 4, 2).numpy()
    save_labels(write_views(train / "a_directory", LF) / "2_2_label.png")
    save_labels(write_views(train / "b_nested" / "views", LF).parent / "label.tif")
    shutil.make_archive(train / "c_zip", "zip", train, "a_directory")
    shutil.copy(
        train / "c_zip.zip", train / "a_directory.zip"
    )  # The archive remains after unpacking.
    np.save(train / "d_array.npy", array)
    np.save(train / "d_array_label.npy", LABELS)
    to_pil_image(LF.permute(2, 3, 0, 4, 1).reshape(3, 144, 192)).save(train / "e_lenslet.png")
    save_labels(tmp_path / "labels" / "train" / "e_lenslet.png")
    save_labels(train / "f_holder" / "label.png")
    np.save(train / "f_holder" / "lf.npy", array)
    for name in "12":
        save_labels(write_views(train / "g_group" / name, LF) / "label.png")
    dataset = open_dataset(tmp_path, grid=(3, 3))
    assert [dataset.get_scene_name(index)[0] for index in range(len(dataset))] == list("abcdefgg")
    assert (
        dataset.validate_scenes()[0] == (48, 64)
        and not dataset.unlabelled
        and dataset.compute_fingerprint()
    )
    for lf, labels in pickle.loads(pickle.dumps(dataset)):
        assert torch.equal(lf, LF) and np.array_equal(labels, LABELS)


def test_labels_of_another_view_are_rejected(tmp_path):
    write_dataset(tmp_path, scene_count=1)
    from_zero = write_views(tmp_path / "train" / "scene1", LF, lambda u, v: f"{u}_{v}.png")
    save_labels(from_zero / "2_2_label.png")
    with pytest.raises(LFZooError, match=r"another view \(2_2\) than its centre, 1_1"):
        open_dataset(tmp_path)


def test_corrupt_scene_is_not_skipped(tmp_path):
    (write_dataset(tmp_path) / "train" / "scene2.zip").write_bytes(b"half a download")
    with pytest.raises(LFZooError, match=r"scene2\.zip is truncated"):
        open_dataset(tmp_path)


def test_sparse_rig_and_custom_centre_return_views(tmp_path):
    write_dataset(tmp_path)
    lf, _ = open_dataset(tmp_path, centre=(0, 0))[0]
    assert torch.equal(lf.centre[0], LF[0, 0]) and lf.offsets[-1] == (2, 2)
    for file in tmp_path.glob("train/*/[13]_[13].png"):
        file.unlink()
    lf, _ = open_dataset(tmp_path, views=[(0, 0), (1, 1), (0, 1)])[0]
    assert lf.offsets == ((0, 0), (0, 1)) and len(open_dataset(tmp_path)[0][0].offsets) == 5


def test_labelme_export_numbers_classes_per_scene(tmp_path):
    write_dataset(tmp_path)
    (tmp_path / "train" / "scene0" / "label_names.txt").write_text("_background_\nsky\nwall")
    assert open_dataset(tmp_path).labels(0)[0, :4].tolist() == [2, 0, 255, 255]


def test_cvat_mask_export_provides_classes_colours_and_labels(tmp_path):
    (tmp_path / "labelmap.txt").write_text("# label:color\nbackground:0,0,0::\nkite:9,200,9::\n")
    write_views(tmp_path / "train" / "a", LF)
    mask = LABELS % 2
    save_labels(tmp_path / "SegmentationClass" / "a.png", mask[..., None] * np.uint8([9, 200, 9]))
    dataset = open_dataset(tmp_path)
    assert dataset.colours == [(0, 0, 0), (9, 200, 9)] and np.array_equal(dataset[0][1], mask)


def test_automatic_split_is_independent_of_other_scenes(tmp_path):
    training = SceneFolder(write_dataset(tmp_path, scene_count=10, split=""), "train")
    assert [scene.name for scene in training.open_split("val").scenes] == ["scene4", "scene9"]
    assert (len(training), len(training.open_split("train+val"))) == (8, 10)
    shutil.copytree(tmp_path / "scene0", tmp_path / "atrium1")
    validation = SceneFolder(tmp_path, "val")
    assert [scene.name for scene in validation.scenes] == ["scene4", "scene9"]
    legacy_split = validation.open_split("val", by_position=True)
    assert [scene.name for scene in legacy_split.scenes] == ["scene3", "scene8"]


def test_summary_reports_encoding_class_fractions_and_unlabelled_scenes(tmp_path):
    write_dataset(tmp_path, scene_count=4)
    (tmp_path / "train" / "scene1" / "label.png").unlink()
    (tmp_path / "train" / "scene2" / "label.png").unlink()
    prediction = Segmentation.from_probabilities(torch.rand(3, 48, 64), LF[1, 1], list("abc"))
    prediction.save(tmp_path / "train" / "scene2")
    summary = open_dataset(tmp_path).summary()
    assert "grey images (2), class ids from 0, 255 for unknown" in summary
    assert "left out 2 scenes without labels: scene1, scene2" in summary
    assert "traffic sign  25.00%" in summary


def test_each_label_file_is_read_once_for_all_splits(tmp_path, monkeypatch):
    files = []
    read_label_map = datasets.read_label_map

    def record_read(file, get_view_size):
        files.append(file)
        return read_label_map(file, get_view_size)

    monkeypatch.setattr(datasets, "read_label_map", record_read)
    write_dataset(tmp_path, scene_count=1, split="val")
    training = open_dataset(write_dataset(tmp_path, scene_count=1))
    for dataset in (training, training.open_split("val")):
        assert dataset.validate_scenes()[1].tolist() == [768] * 3 and np.array_equal(
            dataset[0][1], LABELS
        )
    assert len(files) == 2


def test_class_names_select_from_the_class_list(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path), "train", ["sky", "wall"])
    assert dataset.labels(0)[0, :4].tolist() == [255, 0, 255, 1]
    assert dataset.colours == [(10, 10, 200), (0, 0, 0)]
    merged = open_dataset(tmp_path).with_classes(["sky", "wall"], {"Traffic_Sign": "WALL"})
    assert merged.validate_scenes()[1].tolist() == [1536, 3072]
    assert np.array_equal(open_dataset(tmp_path, "train", list("xyz")).labels(0), LABELS)
    with pytest.raises(LFZooError, match="mapping has the key 'sing'"):
        dataset.with_classes(["wall"], {"sing": "wall"})
    with pytest.raises(LFZooError, match="neither select from the class list"):
        open_dataset(tmp_path, "train", ["wall", "sign", "sky", "person"])


def test_fingerprint_depends_on_content_not_path(tmp_path):
    first = open_dataset(write_dataset(tmp_path / "a")).compute_fingerprint()
    scene = shutil.copytree(tmp_path / "a", tmp_path / "b") / "train" / "scene0"
    os.utime(scene / "1_1.png", (0, 0))
    assert open_dataset(scene.parents[1]).compute_fingerprint() == first
    save_labels(scene / "label.png", LABELS[:, ::-1])
    second = open_dataset(scene.parents[1]).compute_fingerprint()
    to_pil_image(LF[0, 0].index_fill(2, torch.tensor(0), 7)).save(scene / "1_1.png")
    assert len({first, second, open_dataset(scene.parents[1]).compute_fingerprint()}) == 3


def test_all_scenes_share_one_orientation(tmp_path):
    write_dataset(tmp_path, scene_count=3)
    for index, disparity in enumerate([1, 2, 0]):
        write_views(
            tmp_path / "train" / f"scene{index}",
            create_plane(disparity, grid=(3, 3)).transpose(0, 1),
        )
    assert str(SceneFolder(tmp_path).orientation) == "transposed"
    assert torch.equal(SceneFolder(tmp_path)[1][0], create_plane(2, grid=(3, 3)))


@pytest.mark.parametrize(
    ("corrupt_scene", "message"),
    [
        (
            lambda scene: np.save(scene / "5_5_label.npy", np.full((48, 64), 15)),
            "Image9.*contains 15, but.*ids from 1",
        ),
        (
            lambda scene: np.save(scene / "5_5_label.npy", np.ones((24, 32), int)),
            "Image9.*32x24.*64x48",
        ),
        (
            lambda scene: (scene / "5_5_label.npy").rename(scene / "1_1_label.npy"),
            "Image9.*another view",
        ),
        (lambda scene: (scene / "2_7.png").unlink(), "2_7.png is missing"),
        (lambda scene: [file.unlink() for file in scene.glob("9_*")], "Image9 has a grid of"),
        (lambda scene: shutil.rmtree(scene.parent), "train split.*is empty"),
        (
            lambda scene: [file.unlink() for file in scene.parent.rglob("*label*")],
            "no labels for Image8",
        ),
    ],
)
def test_error_names_the_invalid_scene(corrupt_scene, message, urbanlf_copy):
    corrupt_scene(urbanlf_copy / "train" / "Image9")
    with pytest.raises(LFZooError, match=message):
        open_dataset(urbanlf_copy).validate_scenes()


def test_cached_disparity_is_reused_until_a_scene_changes(tmp_path, monkeypatch):
    dataset = open_dataset(write_dataset(tmp_path / "data"))
    model = create_small_model("lf_prism_vits")
    before = dataset.estimate_disparity(0, model)
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "views", None)
        assert torch.equal(dataset.estimate_disparity(0, model), before)
    write_views(dataset.scenes[0], create_plane(-2, grid=(3, 3)))
    after = dataset.estimate_disparity(0, model)
    assert (before.median().round(), after.median().round()) == (1, -2)


def test_as_scenes_adapts_any_dataset_of_pairs(tmp_path):
    scenes = as_scenes([(LF, LABELS), (LF / 255, torch.from_numpy(LABELS))], list("abc"))
    assert scenes.validate_scenes()[1].tolist() == [1536] * 3 and len(scenes.offsets) == 9
    assert scenes.subset([1]).with_classes(["c"]).labels(0)[0, :4].tolist() == [255, 0, 255, 255]
    directory = open_dataset(write_dataset(tmp_path, scene_count=3))
    assert as_scenes(Subset(directory, [1]), list("abc")).get_scene_name(0) == "scene1"
    assert (
        as_scenes(ConcatDataset([directory] * 2), list("abc")).class_names == directory.class_names
    )


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (iter([]), "with a length"),
        ([{"lf": LF}], r"pair \(lf, labels\)"),
        ([(LF, LABELS[1:])], "integer labels of its views' size"),
        ([(LF, LABELS + 2)], "contains the labels 3, 4"),
    ],
)
def test_error_names_the_invalid_item(dataset, message):
    with pytest.raises(LFZooError, match=message):
        as_scenes(dataset, list("abc"))
