import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_small_model
from PIL import Image
from safetensors.torch import load_file

import lfzoo
from lfzoo.data import render_camouflage
from lfzoo.training import Keep, evaluate, train
from lfzoo.training.run_directory import lock_run_directory

RUN_0_1 = Path(__file__).parents[1] / "stored" / "format1" / "run"


@pytest.fixture
def data_directory(tmp_path):
    for seed, split in enumerate(["train", "train", "val"]):
        render_camouflage(seed, (32, 32), (3, 3)).save(tmp_path / "data" / split / f"s{seed}")
    (tmp_path / "data" / "classes.txt").write_text("wall\nobject\n")
    return tmp_path / "data"


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


def create_model(model_name="pspnet_res101"):
    torch.manual_seed(0)
    options = {"patches": 16} if model_name.startswith("lf_prism") else {}
    return create_small_model(model_name, width=8, **options)


def read_scores(run_directory):
    return json.loads((run_directory / "scores.json").read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_equal_runs(*run_directories):
    assert read_scores(run_directories[0]) == read_scores(run_directories[1])
    for name in ("best", "last"):
        weights = (load_file(path / name / "model.safetensors") for path in run_directories)
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def invert_labels(data_directory):
    for path in data_directory.glob("*/*/label.png"):
        Image.fromarray(1 - np.asarray(Image.open(path))).save(path)


def test_run_killed_before_any_rename_resumes_to_same_result(data_directory, tmp_path, monkeypatch):
    """A copy of the directory, with its temporary files, is what a kill at that time leaves."""
    options = {"steps": 2, "learning_rate": 0.05}
    copy_indices = itertools.count()
    replace = os.replace

    def copy_and_replace(source, target):
        if (tmp_path / "complete") in Path(target).parents:
            shutil.copytree(tmp_path / "complete", tmp_path / "killed" / str(next(copy_indices)))
        replace(source, target)

    def compute_rising_scores(*_):  # so that best/ is replaced
        miou = float(model.classifier.bias.detach().abs().sum())
        return {"acc": 1, "macc": 1, "edge_miou": 1, "iou": {}, "miou": miou}

    monkeypatch.setattr(lfzoo.training.Confusion, "scores", compute_rising_scores)
    model = create_model()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        assert train(model, data_directory, tmp_path / "complete", **options)["step"] == 2
    assert next(copy_indices) > 20
    for killed_directory in (tmp_path / "killed").iterdir():
        had_started = (killed_directory / "run.json").exists()
        model = create_model()
        train(model, data_directory, killed_directory, resume=True, **options)
        assert_equal_runs(killed_directory, tmp_path / "complete")
        assert not (had_started and list(killed_directory.rglob(".*partial-*")))


@pytest.mark.parametrize(
    ("model_name", "options"),
    [
        ("lf_ienet1_res50", {}),
        ("lf_prism_vits", {"keep": Keep(frames=3, reuse=2)}),
        pytest.param("lf_ienet1_res50", {"device": "cuda"}, marks=pytest.mark.cuda),
        pytest.param("lf_prism_vits", {"device": "cuda"}, marks=pytest.mark.cuda),
    ],
)
def test_stopped_run_resumes(model_name, options, data_directory, run_directory, tmp_path):
    options = {"steps": 6, "validate_every": 2, "batch_size": 2, "device": "cpu", **options}
    train(
        create_model(model_name),
        data_directory,
        run_directory,
        on_validation=lambda _, scores: scores["step"] == 4,
        **options,
    )
    model = create_model(model_name)
    train(model, data_directory, run_directory, resume=True, **options)
    assert "Resuming at step 4" in (run_directory / "log.txt").read_text()
    assert model.device.type == options["device"]
    if options["device"] == "cpu":
        train(create_model(model_name), data_directory, tmp_path / "uninterrupted", **options)
        assert_equal_runs(run_directory, tmp_path / "uninterrupted")
    else:  # CUDA kernels are not deterministic, and the first float16 steps may be skipped
        checkpoint = torch.load(run_directory / "checkpoint.pt", "cpu", weights_only=True)
        assert max(int(state["step"]) for state in checkpoint["optimiser"]["state"].values()) > 2
        initial_weight = create_model(model_name).classifier.weight[:2]
        assert not torch.equal(checkpoint["model"]["classifier.weight"], initial_weight)


def test_existing_run_requires_resume_or_overwrite(data_directory, run_directory, tmp_path):
    train(create_model(), data_directory, run_directory, steps=2)
    (run_directory / "notes.txt").write_text("a user's file")
    expected_files = read_files(run_directory)
    with pytest.raises(FileExistsError, match=r"resume=True \(--resume\)"):
        train(create_model(), data_directory, run_directory, steps=2)
    with pytest.raises(ValueError, match="mutually exclusive"):
        train(create_model(), data_directory, run_directory, resume=True, overwrite=True)
    assert read_files(run_directory) == expected_files

    for directory in (run_directory, tmp_path / "new"):
        train(create_model(), data_directory, directory, steps=1, seed=1, overwrite=True)
    assert_equal_runs(run_directory, tmp_path / "new")
    assert (run_directory / "notes.txt").read_text() == "a user's file"


def test_more_steps_extend_finished_run(data_directory, run_directory, tmp_path):
    def resume_run(data_directory=data_directory, **options):
        return train(create_model(), data_directory, run_directory, resume=True, **options)

    best_scores = resume_run(steps=2)
    assert resume_run(shutil.copytree(data_directory, tmp_path / "moved"), steps=2) == best_scores
    resume_run(steps=3)
    assert [scores["step"] for scores in read_scores(run_directory)["history"]] == [0, 1, 2, 3]
    for changes, name in (({"steps": 2}, "steps"), ({"steps": 4, "seed": 1}, "seed")):
        with pytest.raises(ValueError, match=f"differs in {name};"):
            resume_run(**changes)
    (run_directory / "checkpoint.pt").unlink()
    shutil.rmtree(run_directory / "last")
    with pytest.raises(FileNotFoundError, match=r"no checkpoint\.pt to resume from"):
        resume_run(steps=3)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("file_name", ["run.json", "scores.json"])
def test_unrelated_directory_is_unchanged(file_name, resume, data_directory, run_directory):
    run_directory.mkdir()
    (run_directory / file_name).write_text('{"status": "complete"}')
    expected_files = read_files(run_directory)
    with pytest.raises(lfzoo.LFZooError, match="output directory"):
        train(create_model(), data_directory, run_directory, steps=1, resume=resume)
    assert read_files(run_directory) == expected_files


def test_locked_directory_is_rejected(data_directory, run_directory):
    with lock_run_directory(run_directory), pytest.raises(RuntimeError, match="another process"):
        train(create_model(), data_directory, run_directory, steps=1)


@pytest.mark.parametrize("changed_input", ["labels", "view"])
def test_changed_data_prevents_resuming(changed_input, data_directory, run_directory):
    train(create_model(), data_directory, run_directory, steps=1)
    if changed_input == "labels":
        invert_labels(data_directory)
    else:
        shutil.copy(data_directory / "train/s0/2_2.png", data_directory / "val/s2/2_2.png")
    with pytest.raises(ValueError, match="differs in labels_or_views"):
        train(create_model(), data_directory, run_directory, steps=1, resume=True)


def test_resuming_on_torch_dataset_rescores_best_model(run_directory):
    scene = render_camouflage(0, (32, 32), (3, 3))
    pairs = [(scene.lf, scene.labels)]
    inverted_pairs = [(scene.lf, 1 - scene.labels)]
    options = {"steps": 2, "class_names": ["wall", "object"], "resume": True}
    old_scores = train(create_model(), (pairs, pairs), run_directory, **options)
    new_scores = train(create_model(), (pairs, inverted_pairs), run_directory, **options)
    expected = evaluate(lfzoo.create_model(run_directory), inverted_pairs)
    assert old_scores["miou"] != new_scores["miou"] == expected["miou"]


def test_run_of_0_1_extends_and_is_rescored(camouflage, run_directory, tmp_path):
    shutil.copytree(RUN_0_1, run_directory)
    data_directory = shutil.copytree(camouflage, tmp_path / "data")

    def resume_run(**options):
        model = lfzoo.create_model(run_directory)
        return train(model, data_directory, run_directory, steps=3, resume=True, **options)

    invert_labels(data_directory)  # 0.1 stored no digest of the labels
    stored_scores = torch.load(run_directory / "checkpoint.pt", weights_only=True)["best"]
    scores = resume_run()
    expected = evaluate(lfzoo.create_model(run_directory), data_directory)
    assert stored_scores["miou"] != scores["miou"] == expected["miou"]
    with pytest.raises(ValueError, match="differs in learning_rate"):
        resume_run(learning_rate=1)


@pytest.mark.parametrize("failing_step", [0, 1])
def test_run_resumes_with_accumulate_after_out_of_memory(
    failing_step, data_directory, run_directory
):
    validated_steps = []

    def compute_loss(logits, labels):
        if len(logits) > 2 and validated_steps[-1] >= failing_step:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits.square().mean()

    def record_step(model, scores):
        validated_steps.append(scores["step"])

    options = {"steps": 2, "loss": compute_loss, "on_validation": record_step}
    with pytest.raises(RuntimeError, match=r"on 4 samples at once; add --resume --accumulate 2"):
        train(create_model(), data_directory, run_directory, **options)
    train(create_model(), data_directory, run_directory, resume=True, accumulate=2, **options)
    assert validated_steps == [0, 1, 2]


def test_run_resumes_after_disk_full_error(data_directory, run_directory):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model = create_model()
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * weight_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match=r"checkpoint\.pt: the disk is full"):
            train(model, data_directory, run_directory, steps=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(create_model(), data_directory, run_directory, steps=1, resume=True)
    assert (run_directory / "last").is_dir()
