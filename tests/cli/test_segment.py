import numpy as np
import pytest
import torch
from helpers import create_plane, create_small_model, write_views
from PIL import Image


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segment") / "model"
    model = create_small_model("lf_prism_vits")
    model.classifier.weight.data *= 100  # otherwise all scenes are equally uncertain
    model.save_pretrained(directory)
    return directory


@pytest.fixture
def run_segment(run_cli, model_directory, tmp_path):
    options = ("--model", model_directory, "--output", tmp_path / "out")
    return lambda *args: run_cli("segment", *options, *args)


def list_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


def test_writes_every_output_for_the_selected_centre(run_segment, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_views(tmp_path / "pair", create_plane(3, (64, 96), (1, 2)))
    options = "--centre 0,0 --disparity-range 1,5 --all-views --confidence --disparity-values"
    options += " --point-cloud --animation --no-legend --output ~/results"
    assert run_segment("~/pair", *options.split())[0] == 0
    directory = tmp_path / "results" / "pair"
    assert set(list_names(directory)) == {
        *("labels.png", "overlay.png", "disparity.png", "disparity.npy", "points.ply"),
        *("confidence.png", "confidence.npy", "sweep.gif", "view_labels"),
    }
    assert np.median(np.load(directory / "disparity.npy")) == pytest.approx(3, abs=0.2)
    left_labels = Image.open(directory / "view_labels" / "1_1.png")
    assert np.array_equal(Image.open(directory / "labels.png"), left_labels)
    assert Image.open(directory / "overlay.png").size == (96, 64)


def test_continues_after_a_failed_scene_and_disambiguates_names(run_segment, tmp_path):
    for path in ("a/scene", "b/broken", "c/scene"):
        write_views(tmp_path / "in" / path, create_plane(1, grid=(3, 3)))
    (tmp_path / "in" / "b" / "broken" / "1_2.png").unlink()
    message, _ = run_segment(tmp_path / "in")
    assert "1 of 3 scenes failed" in message and "1_2.png is missing" in message
    assert list_names(tmp_path / "out") == ["a_scene", "c_scene"]
    assert list_names(tmp_path / "out/a_scene") == ["disparity.png", "labels.png", "overlay.png"]


def test_preserves_user_files_unless_overwrite_and_skips_its_results(run_segment, tmp_path):
    for name in "ab":
        write_views(tmp_path / name, create_plane(1, grid=(3, 3)))
    user_file = tmp_path / "out" / "b" / "labels.png"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")
    for _ in range(2):
        message, _ = run_segment(tmp_path, "--all-views")
        assert "1 of 2 scenes failed" in message and "--overwrite" in message
    assert [file.parent.name for file in tmp_path.glob("out/*/overlay.png")] == ["a"]
    assert user_file.read_text() == "user data"
    assert run_segment(tmp_path / "b", "--overwrite")[0] == 0
    assert Image.open(user_file).size == (64, 48)


def test_ranks_scenes_by_uncertainty(run_segment, tmp_path):
    photos = [create_plane(0, grid=(1, 1), seed=seed) // (1 + 3 * seed) for seed in range(3)]
    write_views(tmp_path / "in", torch.cat(photos, dim=1), "IMG_{}{}.jpg".format)
    status, output = run_segment(tmp_path / "in", "--grid", "1x1", "--confidence")
    assert status == 0 and list_names(tmp_path / "out") == ["IMG_00", "IMG_01", "IMG_02"]
    expected = sorted(
        ((1 - np.load(file).mean(), file.parent.name) for file in tmp_path.rglob("confidence.npy")),
        reverse=True,
    )
    ranking = [line.split() for line in output.splitlines()[-3:]]
    assert [name for _, name in ranking] == [name for _, name in expected]
    assert [float(x) for x, _ in ranking] == pytest.approx([x for x, _ in expected], abs=1e-3)


def test_option_reaches_the_model(run_segment, tmp_path):
    scene = write_views(tmp_path / "scene", create_plane(1, grid=(3, 3)))
    assert run_segment(scene, "--option", "light_field=false")[0] == 0
    assert list_names(tmp_path / "out" / "scene") == ["labels.png", "overlay.png"]


def test_never_writes_among_the_views(run_segment, tmp_path):
    scene = write_views(tmp_path / "out" / "scene", create_plane(1, grid=(3, 3)))
    assert "--output" in run_segment(scene)[0]
    assert not (scene / "labels.png").exists()
