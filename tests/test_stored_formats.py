"""What users stored with a release must open in every later one. Never regenerate tests/stored.

`format1/` was written by lfzoo 0.1 and `release_0_2/` by lfzoo 0.2.0.
"""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import create_plane

import lfzoo
from lfzoo.core.loading import build_model
from lfzoo.training import RECIPES, Epochs, Keep, Optimiser, train
from lfzoo.training.settings import describe_recipe, migrate_settings

RELEASE_0_1 = Path(__file__).parent / "stored" / "format1"
RELEASE_0_2 = Path(__file__).parent / "stored" / "release_0_2"
LAYOUTS_0_1 = json.loads((RELEASE_0_1 / "layouts.json").read_text())
LAYOUTS_0_2 = json.loads((RELEASE_0_2 / "layouts.json").read_text())
RUN_OPTIONS_0_2 = {
    "cached": {
        "optimiser": Optimiser(classifier_share=20, fixed=("painter.*", "semantics.*")),
        "keep": Keep(frames=3, reuse=2, dropout={"features": 0.25}),
        "augmentation": {"colour": RECIPES["cmnext"].augmentation["colour"]},
    },
    "crops": {
        "recipe": "lf_ienet_syn",
        "crop": 32,
        "loss": torch.nn.CrossEntropyLoss(label_smoothing=0.1),
    },
}


def compute_digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def compute_tensor_digest(model):
    state = model.state_dict()
    return compute_digest(sorted((key, list(tensor.shape)) for key, tensor in state.items()))


@pytest.fixture
def runs_0_2(tmp_path):
    """A directory with `data/`, and two runs that were stopped at step 2 of 4."""
    with tarfile.open(RELEASE_0_2 / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_layouts_of_0_1_are_among_those_of_0_2():
    for name, tensor_digest in LAYOUTS_0_1.items():
        # In 0.1 these names built the `.street` tag's layout.
        suffix = ".street" if name.startswith(("lfrsnet_res50", "lf_prism")) else ""
        assert LAYOUTS_0_2[name + suffix]["tensors"] == tensor_digest


@pytest.mark.parametrize(
    "name",
    {json.dumps(layout): name for name, layout in LAYOUTS_0_2.items()}.values(),  # distinct ones
)
def test_stored_options_build_the_released_layout(name):
    layout = LAYOUTS_0_2[name]
    with torch.device("meta"):
        if "." in name:
            model = lfzoo.create_model(name)
        else:
            model = build_model(layout["architecture"], layout["options"])
    assert compute_tensor_digest(model) == layout["tensors"]
    # The optimiser state in a checkpoint is indexed by this order.
    assert compute_digest([key for key, _ in model.named_parameters()]) == layout["parameter_order"]


def test_model_of_0_1_returns_its_stored_logits():
    model = lfzoo.create_model(f"local-dir:{RELEASE_0_1 / 'run' / 'best'}")
    assert model.class_names == ("wall", "object")
    expected = torch.tensor(json.loads((RELEASE_0_1 / "logits.json").read_text()))
    actual = model(create_plane(1)[None])[0, :, ::16, ::16]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_saved_model_retains_its_colours(tmp_path):
    shutil.copy(RELEASE_0_1 / "run" / "best" / "model.safetensors", tmp_path)
    shutil.copy(RELEASE_0_1 / "config_with_colours.json", tmp_path / "config.json")
    assert lfzoo.create_model(tmp_path).class_colours == ((0, 0, 0), (250, 50, 83))


def test_run_of_0_1_resumes(camouflage, tmp_path):
    run_directory = shutil.copytree(RELEASE_0_1 / "run", tmp_path / "run")
    train(lfzoo.create_model(run_directory), camouflage, run_directory, steps=2, resume=True)
    checkpoint = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    assert checkpoint["step"] == 2
    assert {int(state["step"]) for state in checkpoint["optimiser"]["state"].values()} == {2}


@pytest.mark.parametrize("run_name", RUN_OPTIONS_0_2)
def test_run_of_0_2_loads_and_resumes(run_name, runs_0_2):
    run_directory = runs_0_2 / run_name
    stored_history = json.loads((run_directory / "scores.json").read_text())["history"]
    checkpoint = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    model = lfzoo.create_model(run_directory / "last")
    torch.testing.assert_close(model.state_dict(), checkpoint["model"], atol=0, rtol=0)

    options = {"resume": True, "batch_size": 2, "validate_every": Epochs(1)}
    options |= RUN_OPTIONS_0_2[run_name]
    for epoch_count, expected_steps in ((2, [0, 2, 4]), (3, [0, 2, 4, 6])):
        train(model, runs_0_2 / "data", run_directory, steps=Epochs(epoch_count), **options)
        history = json.loads((run_directory / "scores.json").read_text())["history"]
        assert history[:2] == stored_history
        assert [scores["step"] for scores in history] == expected_steps
    with pytest.raises(ValueError, match="differs in optimiser;"):
        changes = {"steps": Epochs(3), "optimiser": Optimiser(weight_decay=0.5)}
        train(model, runs_0_2 / "data", run_directory, **options | changes)


def test_registered_recipes_match_their_migrated_settings_of_0_2():
    for name, stored_settings in json.loads((RELEASE_0_2 / "recipes.json").read_text()).items():
        actual = {"format_version": 1, "migrated_from": "0.2", **describe_recipe(RECIPES[name])}
        assert actual == migrate_settings(stored_settings), name
