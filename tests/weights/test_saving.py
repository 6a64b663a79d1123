"""What `save_pretrained` stores and replaces."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import create_small_model

import lfzoo
from lfzoo import LFZooError
from lfzoo.core import registry
from lfzoo.models.lf_prism.model import LFPrism
from lfzoo.weights.state_dict import write_safetensors
from lfzoo.weights.tags import TAGS

STORED = Path(__file__).parents[1] / "stored" / "format1"


@pytest.fixture
def model():
    return create_small_model("pspnet_res101", class_names=["cat", "dog", "kite"])


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_user_file_is_replaced_only_with_overwrite(name, model, tmp_path):
    (tmp_path / name).write_text('{"custom": 1}')
    with pytest.raises(FileExistsError, match=name):
        model.save_pretrained(tmp_path)
    assert read_files(tmp_path) == {name: b'{"custom": 1}'}
    model.save_pretrained(tmp_path, overwrite=True)
    assert lfzoo.create_model(tmp_path).class_names == model.class_names


def test_user_readme_is_preserved(model, tmp_path):
    (tmp_path / "README.md").write_text("custom")
    model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "custom"
    assert lfzoo.create_model(tmp_path).class_names == model.class_names


def test_earlier_card_and_licence_are_replaced(model, tmp_path):
    earlier = create_small_model("pspnet_res101", class_names=["wall", "object"])
    earlier.origin = "lfrsnet_res50.street"
    earlier.save_pretrained(tmp_path)
    assert "non-commercial" in (tmp_path / "README.md").read_text()
    model.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "cat, dog, kite" in card and "wall" not in card and "icen" not in card


def test_model_without_manifest_needs_overwrite(model, tmp_path):
    directory = shutil.copytree(STORED / "run" / "best", tmp_path / "old")
    shutil.copy(STORED / "card.md", directory / "README.md")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save_pretrained(directory)
    model.save_pretrained(directory, overwrite=True)
    assert "kite" in (directory / "README.md").read_text()


def test_embedded_config_applies_if_files_are_from_different_saves(model, tmp_path):
    model.save_pretrained(tmp_path / "a")
    create_small_model("pspnet_res101", class_names=["x", "y", "z"]).save_pretrained(tmp_path / "b")
    shutil.copy(tmp_path / "b" / "config.json", tmp_path / "a")
    assert lfzoo.create_model(tmp_path / "a").class_names == model.class_names


def test_home_directory_is_expanded(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("~/custom")
    assert [entry.name for entry in tmp_path.iterdir()] == ["home"]
    for loaded in (
        lfzoo.create_model("~/custom"),
        lfzoo.create_model("local-dir:~/custom"),
        lfzoo.create_model("pspnet_res101", checkpoint_path="~/custom/model.safetensors"),
    ):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_registered_name_precedes_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("ocr_hr48")
    assert create_small_model("ocr_hr48").architecture == "ocr_hr48"
    assert lfzoo.create_model("./ocr_hr48").architecture == "pspnet_res101"


def test_colours_follow_class_names_and_are_saved(model, tmp_path):
    model.class_colours = [(1, 2, 3), (0, 0, 0), [255, 9, 9]]
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 1
    loaded = lfzoo.create_model(tmp_path, class_names=["Kite", "sky", "cat"])
    assert loaded.class_colours == ((255, 9, 9), (158, 179, 202), (1, 2, 3))
    for invalid_colours in ([(1, 2, 3)], ["red"] * 3, [(0.5, 0, 0)] * 3, [(0, 0, 256)] * 3):
        with pytest.raises(LFZooError, match="3"):
            model.class_colours = invalid_colours


@pytest.mark.parametrize("scene_digests", [None, (), ("0123", "abcd")])
def test_selection_scenes_are_saved_but_not_transferred(scene_digests, model, tmp_path):
    model.selection_scenes = scene_digests
    model.save_pretrained(tmp_path)
    assert lfzoo.create_model(tmp_path).selection_scenes == scene_digests
    other_model = create_small_model("pspnet_res101")
    other_model.init_from(tmp_path)
    assert other_model.selection_scenes is None


def test_saved_model_and_card_list_licence_of_every_pretrained_part(tmp_path):
    model = lfzoo.create_model(
        "lf_prism_vits", backbone="resnet18.a1_in1k", pretrained_backbone=True
    )
    guide_part = model.pretrained_parts()[-1]
    assert guide_part.module is model.guide
    expected = {"timm/resnet18.a1_in1k": "apache-2.0", guide_part.name: guide_part.licence}
    model.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "license: other" in card
    assert all(f"| {name} | {licence} |" in card for name, licence in expected.items())
    assert lfzoo.create_model(tmp_path).licences == expected


def test_licences_follow_weights_through_init_from_and_load_state_dict(model, tmp_path):
    model.licences = {"first": "First terms"}
    model.save_pretrained(tmp_path)
    second_model = create_small_model("pspnet_res101")
    second_model.licences = {"second": "Second terms"}
    second_model.init_from(tmp_path)
    third_model = create_small_model("pspnet_res101")
    third_model.load_state_dict(second_model.state_dict())
    assert third_model.licences == {"first": "First terms", "second": "Second terms"}


def test_tag_lists_its_own_licence_and_that_of_its_backbone():
    model = lfzoo.create_model("lf_prism_vits", pretrained=True)
    assert model.licences[model.origin] == TAGS[model.origin].licence
    assert model.licences["facebook/dinov2-small"] == "apache-2.0"


@pytest.mark.parametrize("architecture", ["lf_prism_vits", "custom_prism"])
def test_config_without_full_size_loads_low_resolution_decoder(architecture, tmp_path, monkeypatch):
    """In lfzoo 0.2, `full_size` was false by default, so a config did not store it."""
    monkeypatch.setattr(registry, "_FACTORIES", dict(registry._FACTORIES))

    @lfzoo.register_model
    def custom_prism(**options):
        return LFPrism(**options)

    options = {"backbone": "test_vit", "width": 16}
    state = LFPrism(**options, num_classes=2, full_size=False).state_dict()
    config = {
        "format_version": 1,
        "architecture": architecture,
        "options": options,
        "class_names": ["a", "b"],
        "origin": None,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_safetensors(state, tmp_path / "model.safetensors", {"lfzoo": json.dumps(config)})
    for model in (
        lfzoo.create_model(tmp_path),
        lfzoo.create_model(architecture, checkpoint_path=tmp_path / "model.safetensors"),
    ):
        assert model.options["full_size"] is False
        torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
