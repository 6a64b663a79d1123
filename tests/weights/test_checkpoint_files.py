"""`checkpoint_path=` reads what training loops write, and runs no code in it."""

import argparse
import copy
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import create_small_model, get_small_model_options
from torch import nn

import lfzoo
from lfzoo import LFZooError
from lfzoo.classes import URBANLF_CLASSES

NAME = "pspnet_res101"
RUN = Path(__file__).parents[1] / "stored" / "format1" / "run"


@pytest.fixture
def model():
    return create_small_model(
        NAME, class_names=URBANLF_CLASSES[::-1], class_colours=[(9, 9, 9)] * 14
    )


def save_and_load(file_content, tmp_path, **options):
    torch.save(file_content, tmp_path / "file.ckpt")
    return lfzoo.create_model(NAME, checkpoint_path=tmp_path / "file.ckpt", **options)


def assert_same_weights(loaded_model, model):
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "net.", "task.model._orig_mod."]
)
@pytest.mark.parametrize("container_key", [None, "state_dict", "model", "model_state_dict"])
def test_prefixes_and_containers_are_removed(prefix, container_key, tmp_path):
    model = create_small_model(NAME, num_classes=3)
    state = {prefix + key: tensor for key, tensor in model.state_dict().items()}
    content = {container_key: state, "epoch": 3, "loss": torch.ones(())} if container_key else state
    assert_same_weights(save_and_load(content, tmp_path, **get_small_model_options(NAME)), model)


def test_state_dict_preserves_class_names_colours_and_options(model, tmp_path):
    loaded = save_and_load(model.state_dict(), tmp_path)
    assert loaded.get_config() == model.get_config()
    assert_same_weights(loaded, model)
    sky = save_and_load(model.state_dict(), tmp_path, class_names=["sky"])
    assert sky.classifier.weight.equal(model.classifier.weight[:1])


def test_state_dict_of_another_architecture_with_same_shapes_is_rejected(model, tmp_path):
    model.architecture = "pspnet_with_gelu"
    with pytest.raises(LFZooError, match=f"weights of pspnet_with_gelu, not of {NAME}"):
        save_and_load(model.state_dict(), tmp_path)


def test_class_names_apply_by_position_if_file_has_none(model, tmp_path):
    options = {**get_small_model_options(NAME), "class_names": model.class_names}
    assert_same_weights(save_and_load(dict(model.state_dict()), tmp_path, **options), model)


def test_lightning_checkpoint_loads_with_any_hyperparameters(model, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, network, directory, settings):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.segmenter, self.loss = network, nn.CrossEntropyLoss(torch.ones(14))

    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    with pytest.warns(UserWarning, match="already saved"):
        trainer.strategy.connect(Task(model, tmp_path, argparse.Namespace(rate=1)))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = lfzoo.create_model(NAME, checkpoint_path=tmp_path / "last.ckpt")
    assert loaded.get_config() == model.get_config()
    assert_same_weights(loaded, model)


def test_object_in_checkpoint_is_never_constructed(model, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return subprocess.call, (["touch", str(tmp_path / "ran")],)

    content = {"state_dict": model.state_dict(), "hyper_parameters": {"trap": FileCreator()}}
    with pytest.raises(LFZooError, match=r"contains subprocess\.call|contains commands\.call"):
        save_and_load(content, tmp_path)
    assert_same_weights(
        save_and_load({**content, "pytorch-lightning_version": "2"}, tmp_path), model
    )
    assert not (tmp_path / "ran").exists()


def test_two_different_models_in_one_file_are_rejected(model, tmp_path):
    pair = nn.ModuleDict({"student": model, "teacher": copy.deepcopy(model)})
    assert_same_weights(save_and_load(pair.state_dict(), tmp_path), model)
    nn.init.ones_(pair["teacher"].classifier.bias)
    with pytest.raises(
        LFZooError, match=r"different copies of the model, under 'student\.', 'teacher\.'"
    ):
        save_and_load(pair.state_dict(), tmp_path)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_missing_or_unexpected_tensor_is_rejected(prefix, model, tmp_path):
    state = {prefix + key: tensor for key, tensor in model.state_dict().items()}
    with pytest.raises(LFZooError, match=r"1 tensors unexpected \(adapter"):
        save_and_load(
            {**state, f"{prefix}adapter": torch.ones(1)}, tmp_path, **get_small_model_options(NAME)
        )
    del state[f"{prefix}classifier.bias"]
    with pytest.raises(LFZooError, match=r"1 tensors missing \(classifier\.bias"):
        save_and_load(state, tmp_path, **get_small_model_options(NAME))


def test_run_directory_and_checkpoint_load_as_models():
    best = lfzoo.create_model(f"local-dir:{RUN / 'best'}")
    for name in (RUN, str(RUN), f"{RUN}/best/", f"local-dir:{RUN}"):
        assert_same_weights(lfzoo.create_model(name), best)
    stored = torch.load(RUN / "checkpoint.pt", weights_only=True)["model"]
    for last in (
        lfzoo.create_model(NAME, checkpoint_path=RUN / "checkpoint.pt"),
        lfzoo.create_model(RUN / "checkpoint.pt"),
    ):
        assert last.get_config() == best.get_config()
        torch.testing.assert_close(last.state_dict(), stored)
    with pytest.raises(LFZooError, match=f"weights of {NAME}, not of ocr_hr48"):
        lfzoo.create_model("ocr_hr48", checkpoint_path=RUN / "checkpoint.pt")


def test_missing_batch_norm_counters_load_as_zero(model, tmp_path):
    state = {key: tensor for key, tensor in model.state_dict().items() if "num_batches" not in key}
    options = get_small_model_options(NAME)
    assert_same_weights(save_and_load(state, tmp_path, **options), model)
    del state["backbone.net.bn1.running_mean"]
    with pytest.raises(LFZooError, match="1 tensors missing"):
        save_and_load(state, tmp_path, **options)


def test_loading_does_not_advance_random_generator(model, tmp_path):
    rng_state = torch.get_rng_state()
    save_and_load(model.state_dict(), tmp_path)
    assert torch.get_rng_state().equal(rng_state)
