import json

import pytest
import torch
from helpers import create_small_model

import lfzoo


@pytest.fixture
def run_train(camouflage, tmp_path, run_cli):
    def run_command(model_name, *arguments):
        create_small_model(model_name).save_pretrained(tmp_path / "initial")
        paths = ["--data", camouflage, "--output", tmp_path / "run"]
        return run_cli("train", "--model", tmp_path / "initial", *paths, "--steps", 1, *arguments)

    return run_command


def test_options_reach_run_settings_and_crop_is_width_by_height(run_train, tmp_path):
    status, _ = run_train(
        "lf_prism_vits",
        *("--crop", "32x24", "--class-weights", "object=3", "--grid", "5x5", "--centre", "1,2"),
        *("--disparity-range=-3,3", "--set", "clip=2"),
    )
    assert status == 0
    settings = json.loads((tmp_path / "run" / "run.json").read_text())
    expected = {"crop": [24, 32], "centre": [1, 2], "disparity_range": [-3, 3], "clip": 2}
    assert {name: settings[name] for name in expected} == expected
    assert settings["class_weights"] == {"object": 3}


def test_second_run_requires_resume_or_overwrite(run_train):
    assert run_train("pspnet_res101")[0] == 0
    assert "--resume" in run_train("pspnet_res101")[0]
    assert run_train("pspnet_res101", "--resume")[0] == 0
    assert run_train("pspnet_res101", "--overwrite", "--seed", 1)[0] == 0


@pytest.mark.parametrize("repeat_type", ["folds", "seeds"])
def test_repeated_runs_print_mean_score(repeat_type, run_train, tmp_path):
    status, output_text = run_train("pspnet_res101", f"--{repeat_type}", 2)
    summary = json.loads((tmp_path / "run" / f"{repeat_type}.json").read_text())
    assert (status, len(summary[repeat_type])) == (0, 2)
    assert f"mIoU {summary['miou']['mean']:.1f}" in output_text


def test_init_from_loads_source_weights_and_classes(run_train, tmp_path):
    source = create_small_model("pspnet_res101", class_names=["object", "wall"])
    source.save_pretrained(tmp_path / "source")
    assert run_train("pspnet_res101", "--init-from", tmp_path / "source", "--steps", 0)[0] == 0
    actual = lfzoo.create_model(tmp_path / "run").classifier.weight
    assert torch.equal(actual, source.classifier.weight.flip(0))
