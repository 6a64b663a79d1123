import json
import zipfile

import numpy as np
import pytest
import torch
from helpers import create_small_model
from oracle import NAMES, write_scenes

from lfzoo.data import UrbanLF


@pytest.mark.parametrize(
    "options",
    [[], ["--multi-scale", "--protocol", "authors", "--disparity", "authors", "--stacks", 2]],
)
def test_json_is_the_only_standard_output(options, urbanlf, run_cli, tmp_path):
    create_small_model("lf_ienet1_res50").save_pretrained(tmp_path / "model")
    source, report = f"local-dir:{tmp_path / 'model'}", tmp_path / "report"
    arguments = ["--model", source, "--data", urbanlf, "--json", "--report", report, "--worst", 1]
    status, output = run_cli("evaluate", *arguments, *options)
    scores = json.loads(output)
    assert status == 0 and len(scores["iou"]) == 14
    assert all(0 <= scores[name] <= 100 for name in ("acc", "macc", "miou", "edge_miou"))
    assert (scores["model"], scores["split"], scores["scenes"]) == (source, "val", 2)
    assert (report / "confusion.png").exists()
    assert [path.parent.name for path in report.rglob("truth.png")] == list(scores["worst"])


def test_unlabelled_split_writes_the_submission(urbanlf, run_cli, tmp_path, monkeypatch):
    model = create_small_model("lf_prism_vits")
    model.save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    command = ["evaluate", "--model", "local-dir:model", "--data", urbanlf, "--split", "test"]
    assert run_cli(*command, "--device", "cpu")[0] == 0
    with zipfile.ZipFile("submission.zip") as archive:
        assert archive.namelist() == ["Image12/label.npy"]
        labels = np.load(archive.open("Image12/label.npy"))
    assert labels.dtype == np.uint8
    assert np.array_equal(labels, model.predict(UrbanLF(urbanlf, "test")[0][0]).labels + 1)
    assert "exists already" in run_cli(*command)[0]
    assert run_cli(*command, "--overwrite")[0] == 0


def test_text_output_lists_the_coverage_and_the_worst_scenes(run_cli, tmp_path):
    path = tmp_path / "model"
    create_small_model("pspnet_res101", class_names=["road", "sky", "bus"]).save_pretrained(path)
    command = ["evaluate", "--data", write_scenes(tmp_path / "data"), "--model", path]
    options = ["--map", "bus=car", "--disparity-range", "-1,2", "--output", tmp_path / "out"]
    status, output = run_cli(*command, *options)
    assert status == 0 and output.startswith(f"{path} on the val split of")
    assert "cover 100% of the pixels" in output and output.count("worst scene s") == 2
    assert {path.name for path in (tmp_path / "out/errors").iterdir()} == {"s0.png", "s1.png"}
    assert "lfzoo compare" in run_cli(*command, "--model", "other")[0]


def test_option_builds_the_model_of_a_bare_state_dict(run_cli, tmp_path):
    model = create_small_model("pspnet_res101", class_names=NAMES)
    torch.save(dict(model.state_dict()), tmp_path / "state.pt")
    command = ["evaluate", "--data", write_scenes(tmp_path / "data"), "--model", "pspnet_res101"]
    options = ["--option", "backbone=test_resnet", "--option", "width=16"]
    status, output = run_cli(*command, "--checkpoint", tmp_path / "state.pt", *options)
    assert status == 0 and "miou" in output
