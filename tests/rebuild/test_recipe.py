"""The recipes behind our weights, and the weights themselves."""

import hashlib
import json

import pytest
import torch
from helpers import create_small_model, to_pil_image
from PIL import Image

import lfzoo
from lfzoo import classes
from lfzoo.data import render_street
from lfzoo.rebuild import photos
from lfzoo.rebuild.features import convert_from_float8
from lfzoo.rebuild.losses import compute_partial_label_loss
from lfzoo.rebuild.samples import create_crop_categories
from lfzoo.rebuild.sampling import PhotoSampler
from lfzoo.rebuild.scoring import score_photos
from lfzoo.training import Confusion
from lfzoo.weights.tags import BUNDLED_DIRECTORY, TAGS

SHIPPED_TAGS = lfzoo.list_pretrained("*.street*")


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "photos"
    for subdirectory in ("images", "labels"):
        (root / "my photos" / subdirectory).mkdir(parents=True)
    for seed in range(4):
        scene = render_street(seed, (60, 80), (1, 1))
        to_pil_image(scene.lf[0, 0]).save(root / "my photos" / "images" / f"IMG {seed}.jpg")
        labels = Image.fromarray(scene.labels.byte().numpy())
        labels.save(root / "my photos" / "labels" / f"IMG {seed}.png")
    (root / "train.txt").write_text("".join(f"my photos/IMG {seed}\n" for seed in range(3)))
    (root / "test.txt").write_text("my photos/IMG 3\n")
    return root


def test_rebuild_rejects_a_modified_output_before_training(root, tmp_path, run_cli):
    report_path = tmp_path / "work" / "weights" / "lf_prism_vits.street2.json"
    report_path.parent.mkdir(parents=True)
    report_path.write_text("my notes")
    status, _ = run_cli("rebuild", "lf_prism_vits", "--photos", root, "--work", tmp_path / "work")
    assert report_path.name in status and report_path.read_text() == "my notes"
    assert not list((tmp_path / "work").glob("cache-*"))


@pytest.mark.usefixtures("furniture")
def test_every_size_of_street2_gets_the_same_guide(root, tmp_path, run_cli, monkeypatch):
    def create_model(name, **options):
        backbone = "test_vit2" if "vitl" in name else "test_vit"
        return create_small_model(
            name,
            backbone=backbone,
            patches=100,
            full_size=".street" not in name or "full_size" in options,
        )

    monkeypatch.setattr("lfzoo.rebuild.street2.start.create_model", create_model)
    monkeypatch.setattr("lfzoo.rebuild.street2.score._SIZE", (96, 128))
    options = ("--photos", root, "--work", tmp_path / "work", "--scale", 0.0005)
    guides = []
    for name in ("lf_prism_vitl", "lf_prism_vits"):
        status, output = run_cli("rebuild", name, *options)
        assert status == 0 and set(json.loads(output)["streets"]) == {"9x9", "corners", "centre"}
        content = (tmp_path / "work" / "weights" / f"{name}.street2.safetensors").read_bytes()
        assert json.loads(output)["sha256"] == hashlib.sha256(content).hexdigest()
        guides.append(lfzoo.create_model(tmp_path / "work" / "weights" / name).guide.state_dict())
    torch.testing.assert_close(*guides, atol=0, rtol=0)
    assert not torch.equal(
        guides[0]["nearness"], create_model("lf_prism_vits").guide.nearness.half().float()
    )


@pytest.mark.usefixtures("furniture")
def test_papers_models_learn_through_their_views(root, tmp_path, run_cli, monkeypatch):
    def create_model(name, **_):
        vit = {"backbone": "test_vit", "patches": 100} if "prism" in name else {}
        torch.manual_seed(0)
        return create_small_model(name, **vit)

    monkeypatch.setattr("lfzoo.rebuild.street2.start.create_model", create_model)
    monkeypatch.setattr("lfzoo.rebuild.street2.score._SIZE", (96, 128))
    options = ("--photos", root, "--work", tmp_path / "work", "--scale", 0.0005)
    readers = {"lf_ienet3_vits": "explicit.reducers", "lfrsnet_res50": "features.geometric"}
    for name, reader in readers.items():
        status, output = run_cli("rebuild", name, *options)
        assert status == 0 and set(json.loads(output)["streets"]) == {"9x9", "centre"}
        trained = lfzoo.create_model(tmp_path / "work" / "weights" / name)
        before, after = (
            next(model.get_submodule(reader).parameters()).half()
            for model in (create_model(f"{name}.street2"), trained)
        )
        assert not torch.equal(before, after)


@pytest.mark.parametrize(
    "content",
    [
        b"my photos/IMG 1\nmy photos/caf\xc3\xa9",
        "\ufeffmy photos\\IMG 1 \r\n\r\n\ufeff./my photos/caf\xe9\r\n".encode(),
        "my photos/IMG 1\r\nmy photos/caf\xe9\r\n".encode("utf-16"),
    ],
)
def test_photo_list_accepts_encodings_and_separators(tmp_path, content):
    (tmp_path / "test.txt").write_bytes(content)
    listed = [(photo.source, photo.name) for photo in photos.list_photos(tmp_path, "test")]
    assert listed == [("my photos", "IMG 1"), ("my photos", "caf\xe9")]


@pytest.mark.parametrize("content", [b"", b"IMG 1", b"mine/", b"/a/b", b"../a", b"mine/caf\xe9"])
def test_invalid_photo_list_error_names_the_file(tmp_path, content):
    (tmp_path / "test.txt").write_bytes(content)
    with pytest.raises(lfzoo.LFZooError, match=r"test\.txt.*<source>/<id>"):
        photos.list_photos(tmp_path, "test")


def test_missing_test_photo_is_rejected_before_any_training(root, tmp_path, run_cli):
    (root / "my photos" / "images" / "IMG 3.jpg").unlink()
    status, _ = run_cli("rebuild", "lf_prism_vits", "--photos", root, "--work", tmp_path / "work")
    assert "IMG 3.jpg" in status and not (tmp_path / "work").exists()


@pytest.mark.parametrize(("mode", "value"), [("RGB", (1, 2, 3)), ("L", 14)])
def test_labels_that_are_not_class_indices_are_rejected(tmp_path, mode, value):
    Image.new(mode, (4, 4), value).save(tmp_path / "labels.png")
    with pytest.raises(lfzoo.LFZooError, match="from 0 to 13"):
        photos.read_label_image(tmp_path / "labels.png")


def test_each_label_file_is_read_once_for_all_categories(root, monkeypatch):
    read = []
    reader = photos.read_label_image
    monkeypatch.setattr(photos, "read_label_image", lambda file: read.append(file) or reader(file))
    listed = photos.list_photos(root, "train")
    assert len(create_crop_categories(PhotoSampler.from_photos(listed), [])) == 3
    assert len(read) == len(listed) == 2


def test_validation_shares_no_sequence_with_training(shared):
    training, validation = (
        {(p.source, p.sequence) for p in photos.list_photos(shared / "street", split)}
        for split in ("train", "val")
    )
    assert validation and not training & validation


def test_partial_label_allows_only_some_classes():
    def compute_negative_gradient(label):
        logits = torch.zeros(1, 14, 1, 1, requires_grad=True)
        compute_partial_label_loss(
            logits, torch.full((1, 1, 1), label), torch.full_like(logits, 1 / 14)
        ).backward()
        return -logits.grad.flatten()

    assert compute_negative_gradient(classes.ROAD).argmax() == classes.ROAD
    assert (
        compute_negative_gradient(photos.NO_OBJECT)[classes.PERSON]
        < 0
        < compute_negative_gradient(photos.NO_OBJECT)[classes.ROAD]
    )
    assert compute_negative_gradient(classes.IGNORE).abs().max() < 1e-6


def test_convert_from_float8_is_exact():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = values.float().isfinite()
    assert torch.equal(convert_from_float8(values).float()[finite], values.float()[finite])


def test_shipped_files_stay_under_40_mb():
    assert sum(file.stat().st_size for file in BUNDLED_DIRECTORY.iterdir()) < 40e6


@pytest.mark.parametrize("name", SHIPPED_TAGS)
def test_each_tag_loads_and_segments_a_rendered_street(name):
    scene = render_street(5, (216, 288))
    model = lfzoo.create_model(name, pretrained=True)
    result = model.predict(scene.lf, stacks=1)
    assert (result.labels == scene.labels).float().mean() > 0.6
    exact = model.predict(scene.lf, stacks=1, precision="float32")
    assert (result.labels != exact.labels).float().mean() < 0.005


@pytest.fixture(scope="module")
def prism():
    return lfzoo.create_model("lf_prism_vits", pretrained=True)


def test_bikes_are_bikes_and_the_ground_between_them_is_ground(shared, run_cli, tmp_path):
    assert run_cli("segment", shared / "light_fields" / "epfl_bikes", "--output", tmp_path)[0] == 0
    counts = Image.open(tmp_path / "epfl_bikes" / "labels.png").histogram()
    assert counts[classes.BIKE] > 0.5 * sum(counts)
    assert counts[classes.ROAD] + counts[classes.SIDEWALK] > 0.03 * sum(counts)


def test_lf_prism_is_stable_across_cameras(prism):
    scene = render_street(6, (192, 256))
    lf = scene.lf
    reference = prism.predict(scene.lf)
    offsets = torch.cartesian_prod(*[torch.arange(-4, 5)] * 2)
    shifted = lfzoo.ops.warp(lf.flatten(0, 1)[None] / 255, torch.ones(1, 192, 256), offsets)
    cameras = {
        "7x7": lf[1:8, 1:8],
        "5x5": lf[2:7, 2:7],
        "four times the disparity": lf[::4, ::4],
        "reversed sign": lf.flip(0, 1),
        "another zero plane": shifted.view_as(lf),
    }
    for camera, views in cameras.items():
        assert (prism.predict(views).labels == reference.labels).float().mean() > 0.96, camera

    def compute_edge_miou(result):
        confusion = Confusion(prism.class_names)
        confusion.add(result.labels, scene.labels)
        return confusion.scores()["edge_miou"]

    assert compute_edge_miou(reference) > compute_edge_miou(prism.predict(lf[4:5, 4:5]))


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_TAGS)
def test_recorded_score_is_what_the_shipped_weights_reach(name, shared):
    scores = score_photos(
        lfzoo.create_model(name, pretrained=True), photos.list_photos(shared / "street", "test")
    )
    assert scores["miou"] == pytest.approx(TAGS[name].scores["miou"], abs=0.3)
