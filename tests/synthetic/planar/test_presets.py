"""The small renderer behind the demo and the tests."""

import pytest

import lfzoo
from lfzoo.data import render_camouflage, render_street


def test_seed_determines_the_street():
    scene = render_street(1, (48, 64), (3, 3))
    result = [part.float().mean().item() for part in (scene.lf, scene.labels, scene.disparity)]
    assert result == pytest.approx([131.9934, 5.5635, 0.0871], rel=2e-3)


def test_saving_replaces_an_earlier_scene_and_nothing_else(tmp_path):
    render_camouflage(0, (16, 16), (3, 3)).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    scene = render_camouflage(1, (16, 16), (1, 1))
    scene.save(tmp_path)
    names = {file.name for file in tmp_path.glob("[!.]*")}
    assert names == {"1_1.png", "label.png", "disparity.npy", "notes.txt"}

    (tmp_path / "label.png").write_text("my own labels")
    with pytest.raises(lfzoo.LFZooError, match=r"label\.png"):
        scene.save(tmp_path)
    assert (tmp_path / "label.png").read_text() == "my own labels"
    scene.save(tmp_path, overwrite=True)
    assert (tmp_path / "label.png").read_bytes().startswith(b"\x89PNG")
