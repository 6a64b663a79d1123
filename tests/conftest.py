import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_views
from huggingface_hub import constants

import lfzoo
from lfzoo.cli import main
from lfzoo.data import render_camouflage, render_street
from lfzoo.synthetic.raytraced.furniture import get_furniture_directory

pytest.register_assert_rewrite("model_suite")
lfzoo.list_models()  # before any test copies the registries to restore

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for the tests' own processes

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def stand_in(shared):
    """Maps a parity directory's name to its stand-in weights, in the authors' layout."""
    spec = importlib.util.spec_from_file_location("fill", shared / "parity" / "fill.py")
    fill = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fill)
    return lambda name: {k: torch.from_numpy(v) for k, v in fill.official_state_dict(name).items()}


@pytest.fixture(scope="session")
def street():
    return render_street(seed=1, size=(72, 96))


@pytest.fixture(autouse=True)
def isolate_asset_cache(tmp_path, monkeypatch):
    """Converted weights and disparity are cached per test. Backbones stay shared."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / ".assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / ".assets"))


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Runs a command in this process, and returns its exit status or message, and its output."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["lfzoo", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run_command


@pytest.fixture(scope="session")
def camouflage(tmp_path_factory):
    """A user's directory of small scenes in which only parallax shows the object."""
    root = tmp_path_factory.mktemp("camouflage")
    (root / "classes.txt").write_text("wall\nobject\n")
    for seed in range(16):
        render_camouflage(seed, (48, 48), (5, 5)).save(
            root / ("train" if seed < 12 else "val") / f"s{seed}"
        )
    return root


@pytest.fixture(scope="session")
def urbanlf(tmp_path_factory):
    """Rendered streets in the layout of UrbanLF-Syn."""
    root = tmp_path_factory.mktemp("urbanlf")
    for seed, split in enumerate(["train", "train", "val", "val", "test"]):
        scene, directory = render_street(seed, (48, 64)), root / split / f"Image{seed + 8}"
        write_views(directory, scene.lf)
        np.save(directory / "5_5_disparity_OAVC.npy", scene.disparity + 0.1)
        if split != "test":
            np.save(
                directory / "5_5_label.npy",
                torch.where(scene.labels == 255, 255, scene.labels + 1).byte(),
            )
            np.save(directory / "5_5_disparity.npy", scene.disparity)
    return root


@pytest.fixture(scope="session")
def furniture():
    """Skips a test that needs the 3D models of rendered streets where they cannot load."""
    pytest.importorskip("tinyobjloader", reason="tinyobjloader has no wheel for Python 3.15")
    if not get_furniture_directory().is_dir():
        pytest.skip("needs Debian's sweethome3d-furniture")
