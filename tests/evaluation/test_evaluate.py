import csv
import shutil
import zipfile

import numpy as np
import pytest
import torch
from helpers import create_plane, create_small_model, write_views
from oracle import NAMES, Oracle, write_scenes
from PIL import Image

from lfzoo.classes import URBANLF_CLASSES
from lfzoo.core.protocols import Protocol
from lfzoo.data import Augmentation, open_dataset
from lfzoo.evaluation.metrics import compute_edge_mask
from lfzoo.evaluation.selection import compute_scene_digests
from lfzoo.training import Confusion, evaluate


def test_metrics_come_from_one_matrix_and_omit_absent_classes():
    confusion = Confusion("abcd")
    confusion.add(torch.tensor([[0, 0, 0, 1, 3]]), torch.tensor([[0, 0, 0, 0, 255]]))
    confusion.add(torch.tensor([[1, 2]]), torch.tensor([[1, 1]]))
    scores = confusion.scores()
    assert scores["iou"] == pytest.approx({"a": 75, "b": 100 / 3, "c": 0, "d": None})
    assert scores["acc"] == pytest.approx(400 / 6)
    assert scores["macc"] == pytest.approx((75 + 50) / 2)
    assert scores["miou"] == pytest.approx((75 + 100 / 3) / 3)
    assert scores["edge_miou"] is None
    assert scores["pixel_coverage"] == pytest.approx(6 / 7)


def test_edges_lie_between_labelled_classes():
    labels = torch.tensor([[0] * 6 + [1] * 8 + [255] * 2])
    assert compute_edge_mask(labels)[0].nonzero().flatten().tolist() == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("seed", range(5))
def test_edge_mask_equals_a_brute_force_search(seed):
    generator = np.random.default_rng(seed)
    labels = generator.choice([0, 1, 254, 255], (4, 4)).repeat(3, 0).repeat(5, 1)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(labels, 3, "edge"), (7, 7))
    expected = [[len(set(window.flat) - {255}) > 1 for window in row] for row in windows]
    assert compute_edge_mask(torch.from_numpy(labels)).tolist() == expected


def test_batch_is_counted_and_invalid_labels_are_rejected():
    confusion, labels = Confusion("ab"), torch.tensor([[[0, 1]], [[1, 1]]])
    assert confusion.add(torch.ones_like(labels), labels) == 75 / 2
    with pytest.raises(ValueError, match="from 0 to 1"):
        confusion.add(labels, labels + 1)


@pytest.mark.parametrize(
    ("source", "file"), [("truth", "5_5_disparity.npy"), ("authors", "5_5_disparity_OAVC.npy")]
)
def test_stored_disparity_reaches_the_model(source, file, urbanlf):
    model = create_small_model("lf_ienet1_res50")
    inputs = []
    model.refinement.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    evaluate(model, urbanlf, disparity=source)
    assert np.array_equal(inputs[0][0, 0], np.load(urbanlf / "val" / "Image10" / file))


def test_classes_are_matched_by_name_in_any_order(tmp_path):
    data = open_dataset(write_scenes(tmp_path), "val")
    for names in (NAMES, NAMES[::-1], ["Sky", "kite", "road", "car"]):
        assert evaluate(Oracle(names), data)["iou"] == dict.fromkeys(NAMES, 100)


def test_predicting_a_class_that_the_data_lacks_is_an_error(tmp_path):
    scores = evaluate(Oracle(["road", "sky", "bus", "car"], {"car": "bus"}), write_scenes(tmp_path))
    assert scores["iou"] == {"road": 100, "sky": 100, "car": 0} and scores["acc"] == 75


def test_class_that_the_model_lacks_is_excluded_and_reported(tmp_path):
    scores = evaluate(Oracle(["sky", "road"], {"car": "road"}), write_scenes(tmp_path))
    assert (scores["iou"], scores["classes_left_out"]) == ({"road": 100, "sky": 100}, ["car"])


@pytest.mark.parametrize(
    ("class_map", "expected_names"),
    [
        ({"bus": "car", "van": "car"}, NAMES),
        ({"car": ["bus", "van"]}, NAMES),
        ({"*": "car"}, NAMES),
        ({"car": None}, ["road", "sky"]),
        ({"ground": ["road", "car", "bus"]}, ["ground", "sky"]),
    ],
)
def test_class_map_merges_classes_of_the_model_and_the_data(class_map, expected_names, tmp_path):
    model = Oracle(["van", "bus", "sky", "road"], {"car": "bus"})
    scores = evaluate(model, write_scenes(tmp_path), class_map=class_map)
    assert scores["iou"] == dict.fromkeys(expected_names, 100)


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        (None, "are not the data's 3: it lacks car.*--map"),
        ({"buss": "car"}, "names 'buss'.*nearest are bus"),
        ({"bus": "cars"}, "maps to 'cars'"),
    ],
)
def test_classes_that_do_not_match_are_rejected(class_map, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        evaluate(Oracle(["road", "sky", "bus"]), write_scenes(tmp_path), class_map=class_map)


def test_random_dataset_is_scored_against_the_labels_of_the_same_sample(tmp_path):
    augmentation = Augmentation((16, 16), (1, 1), colour=False)
    data = open_dataset(write_scenes(tmp_path), "val", transform=augmentation)
    for dataset in (data, torch.utils.data.ConcatDataset([data] * 3), list(data)):
        assert evaluate(Oracle(NAMES), dataset)["acc"] == 100


def test_protocol_defines_what_is_scored_and_how_empty_classes_count(tmp_path):
    class TopHalf(Protocol):
        empty_classes_count = True

        def scored(self, result, target):
            return result.labels[:16], target[:16]

    model = Oracle(NAMES)
    model.protocols = {"top": TopHalf()}
    scores = evaluate(model, write_scenes(tmp_path), protocol="top")
    assert scores["iou"] == {"road": 0, "sky": 100, "car": 0}
    assert scores["miou"] == scores["macc"] == pytest.approx(100 / 3)


def test_report_has_an_error_map_for_each_scene_and_ranks_the_scenes(tmp_path):
    root = write_scenes(tmp_path / "data")
    labels = np.load(root / "val/s1/label.npy")
    labels[:4] = 0
    labels[4:6] = 255
    np.save(root / "val/s1/label.npy", labels)
    (root / "val/s1").rename(root / "val/=1+1")
    report = tmp_path / "report"
    scores = evaluate(Oracle(NAMES[::-1]), root, report=report, worst=np.int64(1))
    expected_miou = (100 * 256 / 384 + 100 * 320 / 448 + 100) / 3
    assert scores["worst"] == {"=1+1": pytest.approx(expected_miou)}
    assert scores["pixel_coverage"] == 1 - 2 / 64
    with (report / "scenes.csv").open(newline="") as stream:
        assert [row["Scene"] for row in csv.DictReader(stream)] == ["'=1+1", "s0"]
    assert np.array_equal(Image.open(report / "worst/=1+1/truth.png"), labels)
    for name, expected_signs in [("s0", [0] * 32), ("=1+1", [1] * 4 + [-1] * 2 + [0] * 26)]:
        pixels = np.array(Image.open(report / f"errors/{name}.png").convert("RGB"), int)
        assert (expected_signs == np.sign(pixels[..., 0] - pixels[..., 2]).T).all()


def test_report_and_submission_replace_user_files_only_with_overwrite(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root, report = write_scenes(tmp_path / "data"), tmp_path / "report"
    evaluate(Oracle(NAMES), root, report="~/report", worst=2)
    (report / "notes.txt").write_text("user")
    evaluate(Oracle(NAMES), root, report=report, worst=1)
    assert len(list((report / "worst").iterdir())) == 1 and (report / "notes.txt").exists()
    (report / "confusion.png").write_text("user")
    targets = {"report": report, "submission": report / "notes.txt"}
    for name, path in targets.items():
        with pytest.raises(FileExistsError, match="nothing was replaced"):
            evaluate(Oracle(NAMES), root, **{name: path})
    evaluate(Oracle(NAMES), root, overwrite=True, **targets)
    assert zipfile.is_zipfile(report / "notes.txt")
    assert Image.open(report / "confusion.png").format == "PNG"


def test_scores_state_whether_the_scenes_selected_the_checkpoint(tmp_path):
    dataset = open_dataset(write_scenes(tmp_path), "val")
    model = Oracle(NAMES)
    assert evaluate(model, dataset)["split_selected_checkpoint"] is None
    model.selection_scenes = compute_scene_digests(dataset.subset([0]))
    assert evaluate(model, list(dataset))["split_selected_checkpoint"] is True
    assert evaluate(model, dataset.subset([1]))["split_selected_checkpoint"] is False


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"worst": -1}, ValueError, "worst=-1"),
        ({"class_map": ["car"]}, TypeError, "class_map must be a dict"),
        ({"class_map": {"car": 1}}, TypeError, "'car': 1"),
        ({"model": "lf_prism_vits"}, TypeError, "create_model"),
    ],
)
def test_invalid_arguments_are_named(options, error_type, message, tmp_path):
    with pytest.raises(error_type, match=message):
        evaluate(**{"model": Oracle(NAMES), "data": write_scenes(tmp_path), **options})


def test_submission_uses_the_class_order_of_the_data(urbanlf, tmp_path):
    model = create_small_model("pspnet_res101")
    evaluate(model, urbanlf, "test", submission=tmp_path / "a.zip")
    model.set_classes(URBANLF_CLASSES[::-1])
    evaluate(model, urbanlf, "test", submission=tmp_path / "b.zip")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()
    shutil.copy(tmp_path / "a.zip", tmp_path / "copy.zip")
    with pytest.raises(FileExistsError, match="copy"):
        evaluate(model, urbanlf, "test", submission=tmp_path / "copy.zip")


def test_every_view_that_has_labels_is_scored(tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    lf = create_plane(2, (48, 64), (3, 3))
    labels = (lf[:, :, 0] > 128).long()
    lf[:, :, 0] = labels * 100
    directory = write_views(tmp_path / "val" / "a", lf)
    np.save(directory / "2_2_label.npy", labels[1, 1])
    with pytest.raises(ValueError, match="labels for one view"):
        evaluate(Oracle(NAMES), tmp_path, all_views=True)
    for u, v in [(0, 0), (0, 2), (1, 0)]:
        np.save(directory / f"{u + 1}_{v + 1}_label.npy", labels[u, v])
    views = evaluate(Oracle(NAMES), tmp_path, all_views=True)["all_views"]
    unwarped_miou = Confusion(NAMES).add(labels[1, 1], labels[0, 0])
    assert (
        views["views"] == 4 and 100 > views["miou"] > views["corner_miou"] > 95 > unwarped_miou + 10
    )


def test_scores_do_not_depend_on_the_default_dtype(urbanlf, tmp_path):
    model = create_small_model("lf_prism_vits").eval()
    expected = evaluate(model, urbanlf)["miou"]
    torch.set_default_dtype(torch.float64)
    try:
        actual = evaluate(model, urbanlf, report=tmp_path)["miou"]
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual == pytest.approx(expected, abs=0.5)
