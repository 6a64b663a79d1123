import json
import random
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import create_small_model, run_python
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import Dataset

import lfzoo
from lfzoo import LFZooError
from lfzoo.core.recipes import PAPERS_SGD
from lfzoo.data import Augmentation, open_dataset, render_camouflage
from lfzoo.data.transforms import crop_sample
from lfzoo.training import RECIPES, Epochs, compare, cross_validate, evaluate, train, train_seeds


def create_model(model_name="pspnet_res101", **options):
    torch.manual_seed(0)
    return create_small_model(model_name, **options)


def read_history(run_directory):
    return json.loads((run_directory / "scores.json").read_text())["history"]


def render_pairs(seeds):
    scenes = (render_camouflage(seed, (32, 32), (3, 3)) for seed in seeds)
    return [(scene.lf, scene.labels) for scene in scenes]


def compute_degrading_loss(logits, labels):
    return -logits.log_softmax(1)[:, 1].mean()


def create_wall_predictor():
    """`compute_degrading_loss` lowers this model's score."""
    model = create_model(class_names=["wall", "object"])
    with torch.no_grad():
        model.classifier.bias[0] += 0.1
    return model


@pytest.mark.parametrize(
    ("model_name", "options", "uses_parallax"),
    [
        ("lf_prism_vits", {}, True),
        ("lfrsnet_res18", {"grid": 3, "width": 16, "head_width": 16}, True),
        ("pspnet_res101", {}, False),
    ],
)
def test_only_light_field_models_learn_camouflage(
    model_name, options, uses_parallax, camouflage, tmp_path
):
    changes = {"steps": 150, "learning_rate": 1e-2, "validate_every": 50}
    scores = train(create_model(model_name, **options), camouflage, tmp_path, **changes)
    saved_model = lfzoo.create_model(tmp_path / "best")
    assert saved_model.class_names == ("wall", "object")
    assert evaluate(saved_model, camouflage)["miou"] == pytest.approx(scores["miou"], abs=0.01)
    # Predicting the object in the middle scores about 55.
    assert (scores["miou"] > 62) == uses_parallax


def test_run_writes_models_scores_and_logs(camouflage, tmp_path, capsys):
    data_directory = shutil.copytree(camouflage, tmp_path / "data")
    (data_directory / "classes.txt").write_text("wall 1 2 3\nobject #ff0080\n")
    (data_directory / "train" / "s0" / "label.png").unlink()
    run_directory = tmp_path / "run"
    best_scores = train(create_model(), data_directory, run_directory, steps=4, validate_every=2)

    history = read_history(run_directory)
    assert [scores["step"] for scores in history] == [0, 2, 4]
    assert best_scores == max(history, key=lambda scores: scores["miou"])
    last_model = lfzoo.create_model(run_directory / "last")
    checkpoint = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    torch.testing.assert_close(last_model.state_dict(), checkpoint["model"])
    assert last_model.class_colours == ((1, 2, 3), (255, 0, 128))
    for text in ((run_directory / "log.txt").read_text(), capsys.readouterr().err):
        assert text.index("11 scenes") < text.index("%") < text.index("Step 0") < text.index("p 4")
    events = EventAccumulator(str(run_directory / "log")).Reload()
    assert len(events.Scalars("train/loss")) == 4
    assert events.Scalars("iou/wall")[-1].value == pytest.approx(history[-1]["iou"]["wall"])
    assert events.Images(events.Tags()["images"][0])[0].width == 3 * 48


def test_model_object_and_best_directory_have_best_weights(camouflage, tmp_path):
    model = create_wall_predictor()
    initial_miou = evaluate(model, camouflage)["miou"]
    options = {"steps": 5, "loss": compute_degrading_loss, "learning_rate": 0.3}
    scores = train(model, camouflage, tmp_path, **options)
    assert (scores["step"], scores["miou"]) == (0, initial_miou)
    assert read_history(tmp_path)[-1]["iou"]["wall"] == 0
    for best_model in (model, lfzoo.create_model(tmp_path)):
        actual = evaluate(best_model, camouflage)
        assert (actual["miou"], actual["split_selected_checkpoint"]) == (initial_miou, True)
    assert evaluate(model, camouflage, "train")["split_selected_checkpoint"] is False
    last_model = lfzoo.create_model(tmp_path / "last")
    assert evaluate(last_model, camouflage)["split_selected_checkpoint"] is False


def test_sparse_validation_labels_select_no_checkpoint(tmp_path, capsys):
    pairs = render_pairs(range(3))
    lf, labels = pairs[0]
    strokes = torch.full_like(labels, 255)
    strokes[0] = 0
    options = {"steps": 5, "loss": compute_degrading_loss, "learning_rate": 0.3, "patience": 1}
    scores = train(create_wall_predictor(), (pairs, [(lf, strokes)]), tmp_path, **options)
    assert read_history(tmp_path)[0]["miou"] > scores["miou"]
    assert (scores["step"], scores["split_selected_checkpoint"]) == (5, False)
    assert scores["pixel_coverage"] == 1 / 32
    assert "Only 3.1% of the validation pixels" in capsys.readouterr().err


@pytest.mark.parametrize("scene_names", [["scene4"], ["scene3", "scene4"], ["s1", "s2", "s3"]])
def test_few_scenes_all_train_without_validation(scene_names, tmp_path, capsys):
    data_directory = tmp_path / "data"
    for seed, name in enumerate(scene_names):
        parent = data_directory / "train" if len(scene_names) == 3 else data_directory
        render_camouflage(seed, (32, 32), (3, 3)).save(parent / name)
    (data_directory / "classes.txt").write_text("wall\nobject\n")
    model = create_model()
    scores = train(model, data_directory, tmp_path / "run", steps=2)
    assert (scores["miou"], scores["step"]) == (None, 2)
    log_text = capsys.readouterr().err
    assert f"Training: {len(scene_names)} scene" in log_text
    assert "Validation: none" in log_text
    saved_model = lfzoo.create_model(tmp_path / "run")
    torch.testing.assert_close(saved_model.state_dict(), model.state_dict())


def test_classifier_rows_follow_class_names(camouflage, tmp_path):
    model = create_model(class_names=["sky", "object", "wall"], class_colours=[(1, 1, 1)] * 3)
    initial_weight = model.classifier.weight.clone()
    train(model, camouflage, tmp_path, on_validation=lambda *_: True)
    assert torch.equal(model.classifier.weight, initial_weight[[2, 1]])
    assert lfzoo.create_model(tmp_path).class_colours == ((1, 1, 1),) * 2


def test_patience_stops_run_also_after_resuming(camouflage, tmp_path):
    validated_steps = []
    for _ in range(2):
        train(
            create_wall_predictor(),
            camouflage,
            tmp_path,
            resume=True,
            steps=50,
            validate_every=1,
            patience=2,
            loss=compute_degrading_loss,
            learning_rate=3,
            on_validation=lambda model, scores: validated_steps.append(scores["step"]),
        )
        assert validated_steps == [0, 1, 2]


@pytest.mark.parametrize("convert_step", [int, np.float64, torch.tensor])
def test_true_from_callback_stops_run(convert_step, camouflage, tmp_path):
    def request_stop(model, scores):
        return convert_step(scores["step"]) >= 1

    train(create_model(), camouflage, tmp_path, steps=3, on_validation=request_stop)
    assert read_history(tmp_path)[-1]["step"] == 1


def test_train_preserves_global_rng_and_grad_mode_and_accepts_numpy_scalars(camouflage, tmp_path):
    model = create_model()
    expected_state = torch.get_rng_state()
    with torch.no_grad():
        train(model, camouflage, tmp_path, steps=np.int64(1), seed=torch.tensor(1))
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), expected_state)
    assert json.loads((tmp_path / "run.json").read_text())["seed"] == 1


def test_pretrained_backbone_accepts_path(camouflage, tmp_path):
    backbone_state = timm.create_model("test_resnet").state_dict()
    save_file(backbone_state, tmp_path / "backbone.safetensors")
    train(
        "pspnet_res101",
        camouflage,
        tmp_path / "run",
        pretrained_backbone=tmp_path / "backbone.safetensors",
        options={"backbone": "test_resnet", "width": 8},
        on_validation=lambda *_: True,
    )
    first_weight = next(lfzoo.create_model(tmp_path / "run").backbone.parameters())
    assert torch.equal(first_weight, backbone_state["conv1.0.weight"])


@pytest.mark.parametrize("class_weights", [{"wall": 0}, [0, 1]])
def test_class_weight_of_zero_suppresses_class(class_weights, camouflage, tmp_path):
    options = {"steps": 10, "learning_rate": 0.1, "class_weights": class_weights}
    train(create_model(), camouflage, tmp_path, **options)
    assert read_history(tmp_path)[-1]["iou"]["wall"] == 0


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(label_smoothing=0.1), F.cross_entropy])
def test_torch_loss_ignores_unknown_pixels(loss, tmp_path):
    pairs = render_pairs(range(5))
    for _, labels in pairs[:3]:
        labels.fill_(255)
    pairs[3][1][0] = 255
    model = create_model(num_classes=2)
    train(model, (pairs[:4], pairs[4:]), tmp_path, steps=4, batch_size=1, loss=loss)
    events = EventAccumulator(str(tmp_path / "log")).Reload().Scalars("train/loss")
    assert sorted(event.value > 0 for event in events) == [False, False, False, True]


class RandomShiftDataset(Dataset):
    """Shifts a scene on each access, so labels match only the views returned with them."""

    def __init__(self, seeds):
        self.pairs = render_pairs(seeds)

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        lf, labels = self.pairs[index]
        lf = lf.clone()
        lf[:, :, 0] = labels * 255
        shift = random.randrange(32)
        return lf.roll(shift, -1), labels.roll(shift, -1)


@pytest.mark.parametrize("model_name", ["lf_ienet1_res50", "lf_prism_vits"])
def test_train_accepts_torch_datasets_and_transform(model_name, tmp_path):
    alignments = []

    def transform_sample(sample):
        alignments.append(torch.equal(sample.views.centre[0, 0] > 0, sample.labels > 0))
        return crop_sample(sample, 0, 0, 24, 32)

    splits = (RandomShiftDataset(range(3)), RandomShiftDataset([3]))
    options = {"steps": 2, "class_names": ["a", "b"], "transform": transform_sample}
    scores = train(create_model(model_name), splits, tmp_path, **options)
    assert list(scores["iou"]) == ["a", "b"]
    assert len(alignments) >= 8
    assert all(alignments)


def test_dataset_transform_replaces_augmentation(camouflage, tmp_path):
    label_shapes = set()

    def compute_loss(logits, labels):
        label_shapes.add(tuple(labels.shape))
        return logits.square().mean()

    training_set = open_dataset(camouflage, "train", transform=Augmentation((24, 40)))
    splits = (training_set, open_dataset(camouflage, "val"))
    train(create_model(), splits, tmp_path, steps=1, loss=compute_loss)
    assert label_shapes == {(4, 24, 40)}


def test_validation_class_missing_from_training_set_is_rejected(camouflage, tmp_path):
    renamed_set = open_dataset(camouflage, "val").with_classes(["wall", "box"], {"object": "box"})
    with pytest.raises(ValueError, match="training set lacks: box"):
        train(create_model(), (open_dataset(camouflage, "train"), renamed_set), tmp_path)


def test_accumulation_workers_and_checkpointing_preserve_result(camouflage, tmp_path):
    def train_weights(run_name, **options):
        model = create_model("lf_prism_vits", patches=16)  # it has no batch statistics
        changes = {"recipe": "default", "optimiser": PAPERS_SGD, "learning_rate": 0.1, "steps": 2}
        train(model, camouflage, tmp_path / run_name, **changes, **options)
        return lfzoo.create_model(tmp_path / run_name / "last").state_dict()

    actual = train_weights("accumulated", accumulate=2, workers=2, checkpoint_activations=True)
    assert "Checkpointing" in (tmp_path / "accumulated" / "log.txt").read_text()
    torch.testing.assert_close(actual, train_weights("default"), atol=1e-5, rtol=0)


def test_script_needs_no_main_guard_with_spawn_start_method(camouflage, tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, lfzoo\n"
        "multiprocessing.set_start_method('spawn')\n"
        "model = lfzoo.create_model('pspnet_res101', backbone='test_resnet', width=8)\n"
        f"lfzoo.training.train(model, {str(camouflage)!r}, 'run', steps=2, workers=2)\n"
    )
    process = run_python("script.py", cwd=tmp_path)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("unfreeze", [False, True])
def test_frozen_backbone_trains_only_with_unfreeze(unfreeze, camouflage, tmp_path):
    model = create_model("lf_prism_vits", patches=16)
    initial_state = {key: tensor.clone() for key, tensor in model.backbone.state_dict().items()}
    train(model, camouflage, tmp_path, steps=1, precision="bfloat16", unfreeze=unfreeze)
    backbone = lfzoo.create_model(tmp_path / "last").backbone
    is_unchanged = all(torch.equal(x, initial_state[k]) for k, x in backbone.state_dict().items())
    assert is_unchanged == backbone.frozen == (not unfreeze)


@pytest.mark.parametrize(
    ("model_name", "recipe"),
    [("lf_ienetpp4_res50", "lf_ienet_real"), ("lfrsnet_res18", "lfrsnet_syn")],
)
def test_published_recipe_applies_sgd_update(model_name, recipe, urbanlf, tmp_path):
    model = create_model(model_name)
    initial_weight = model.classifier.weight.detach().clone()
    gradients = []
    model.classifier.weight.register_hook(gradients.append)
    scores = train(model, urbanlf, tmp_path, steps=1, recipe=recipe, crop=56, batch_size=2)
    update = initial_weight - lfzoo.create_model(tmp_path / "last").classifier.weight
    expected_update = 0.01 * (gradients[0] + 5e-4 * initial_weight)
    torch.testing.assert_close(update, expected_update, atol=1e-8, rtol=1e-3)
    expected = evaluate(lfzoo.create_model(tmp_path), urbanlf, protocol=RECIPES[recipe].protocol)
    assert scores["iou"] == pytest.approx(expected["iou"])


def test_steps_and_validation_interval_accept_epochs(camouflage, tmp_path):
    changes = {"steps": Epochs(3), "validate_every": Epochs(1), "validate_from": 0.5}
    train(create_model(), camouflage, tmp_path, batch_size=5, crop=(16, 24), **changes)
    assert [scores["step"] for scores in read_history(tmp_path)] == [0, 4, 6]


def test_each_scene_validates_in_one_fold(camouflage, tmp_path):
    model = create_model(class_names=["wall", "object"])
    initial_weight = model.classifier.weight.clone()
    summary = cross_validate(model, camouflage, tmp_path, 3, steps=2)
    assert torch.equal(model.classifier.weight, initial_weight)
    scenes = open_dataset(camouflage, "train+val")
    fold_mious = []
    for fold_index in range(3):
        last_model = lfzoo.create_model(tmp_path / f"fold{fold_index + 1}" / "last")
        fold_mious.append(evaluate(last_model, scenes.subset(range(fold_index, 16, 3)))["miou"])
    assert summary["miou"]["mean"] == pytest.approx(sum(fold_mious) / 3)
    assert "Training: 10 scenes" in (tmp_path / "fold1" / "log.txt").read_text()

    with pytest.raises(FileExistsError, match="resume=True"):
        cross_validate(model, camouflage, tmp_path, 3, steps=2)
    assert cross_validate(model, camouflage, tmp_path, 3, steps=2, resume=True) == summary
    with pytest.raises(ValueError, match="differs in folds"):
        cross_validate(model, camouflage, tmp_path, 2, steps=2, resume=True)
    with pytest.raises(TypeError, match=r"folds=2\.0"):
        cross_validate(model, camouflage, tmp_path / "other", 2.0)


def test_compare_averages_runs_of_train_seeds(camouflage, tmp_path):
    train_seeds(create_model(), camouflage, tmp_path, 1, steps=1)
    summary = train_seeds(create_model(), camouflage, tmp_path, 2, steps=1, resume=True)
    mious = [scores["miou"] for scores in summary["seeds"]]
    assert mious[0] != mious[1]
    assert summary["miou"]["mean"] == pytest.approx(sum(mious) / 2)
    (row,) = compare([tmp_path], camouflage, split="val")["rows"].values()
    assert [scores["miou"] for scores in row] == pytest.approx(mious)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logits, labels: logits.mean() * torch.nan, "loss is nan at step 1"),
        (nn.CrossEntropyLoss(reduction="none"), r"scalar tensor, got the shape \[4, 48, 48\]"),
    ],
)
def test_invalid_loss_value_stops_run(loss, message, camouflage, tmp_path):
    with pytest.raises(LFZooError, match=message):
        train(create_model(), camouflage, tmp_path, loss=loss)
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["step"] == 0


@pytest.mark.parametrize(
    ("model_name", "options", "message"),
    [
        ("lfrsnet_res18", {}, "9x9"),
        ("pspnet_res101", {"recipe": "fast"}, "recipe must be one of"),
        ("pspnet_res101", {"recipe": "lf_prism"}, "pass recipe='default'"),
        ("pspnet_res101", {"steps": -1}, "got steps=-1"),
        ("pspnet_res101", {"steps": 1.5}, "steps must be an integer"),
        ("pspnet_res101", {"step": 1}, "closest are steps"),
        ("pspnet_res101", {"precision": "half"}, "precision"),
        ("pspnet_res101", {"accumulate": 3}, "divisible by accumulate=3"),
        ("pspnet_res101", {"seed": None}, "got seed=None"),
        ("pspnet_res101", {"workers": -1}, "got workers=-1"),
        ("pspnet_res101", {"optimiser": torch.optim.SGD}, r"Optimiser\(torch.optim.SGD\)"),
        ("pspnet_res101", {"schedule": "cosine"}, "schedule must be"),
        ("pspnet_res101", {"loss": "dice"}, "loss must be"),
        ("pspnet_res101", {"augmentation": {"color": True}}, "closest are colour"),
        ("pspnet_res101", {"class_weights": [1]}, "or 2 non-negative numbers"),
        ("pspnet_res101", {"class_weights": {"wal": 1}}, "closest are wall"),
        ("lf_ienet1_res50", {"disparity": "authors"}, "disparity_OAVC.npy"),
    ],
)
def test_invalid_argument_raises_before_writing(model_name, options, message, camouflage, tmp_path):
    with pytest.raises(LFZooError, match=message):
        train(create_model(model_name), camouflage, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_untrainable_or_unsaveable_model_raises_before_writing(camouflage, tmp_path):
    edited_model = create_model("lf_prism_vits", patches=16)
    edited_model.semantics.layers[2].mlp[2] = nn.GELU()
    for model, message in (
        (create_model().prepared(), "prepared for inference"),
        (create_model().requires_grad_(False), "no trainable parameter"),
        (nn.DataParallel(create_model()), "got DataParallel"),
        (edited_model, r"semantics\.layers\.2\.mlp\.2"),
    ):
        with pytest.raises(LFZooError, match=message):
            train(model, camouflage, tmp_path / "run")
    assert not (tmp_path / "run").exists()
