import ast
import json

import pytest
import torch
from helpers import create_small_model
from huggingface_hub import ModelCard

import lfzoo
from lfzoo import LFZooError
from lfzoo.weights import tags

NAMES = ["Straße", "<b>car</b> | [x](y)", "空"]


def assert_same_model(loaded_model, model):
    assert loaded_model.get_config() == model.get_config()
    assert loaded_model.views == model.views
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.fixture
def model():
    return create_small_model(
        "lf_ienetpp4_res50.urbanlf_syn_big", class_names=NAMES, freeze_backbone=True
    )


def test_pushed_model_loads_exactly_at_each_revision(model, hub, monkeypatch):
    first = model.push_to_hub("lab/model")
    other = create_small_model("pspnet_res101")
    other.push_to_hub("lab/model")
    assert ("GET", f"/lab/model/resolve/{first}/model.safetensors") not in hub.requests
    hub.requests.clear()
    assert_same_model(lfzoo.create_model("hf-hub:lab/model"), other)
    assert_same_model(lfzoo.create_model(f"hf-hub:lab/model@{first}"), model)
    fetched = {path.rpartition("/")[2] for _, path in hub.requests if "/resolve/" in path}
    assert set(hub.get_files("lab/model")) == {*fetched, "README.md", ".lfzoo-model.json"}
    assert fetched == {"config.json", "model.safetensors"}

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert_same_model(lfzoo.create_model("hf-hub:lab/model"), other)
    with pytest.raises(LFZooError, match="HF_HUB_OFFLINE"):
        lfzoo.create_model("lf_prism_vits", pretrained=True)
    assert not hub.requests


@pytest.mark.parametrize(
    ("repo_id", "message"),
    [
        ("lab/missing", "does not exist, or your account"),
        ("lab/private", "is private and you are not logged in"),
        ("lab/gated", "is gated"),
        ("lab/empty@v9", "no such revision"),
        ("lab/empty", "no such file"),
        ("lab/newer", "format version 99.*upgrade"),
        ("lab/foreign", "not written by lfzoo"),
        *((f"lab/status{code}", f"HTTP status {code}") for code in (403, 404, 429, 500, 503)),
        ("not a name", "cannot get config.json"),
    ],
)
def test_download_error_names_its_cause(repo_id, message, hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    configs = {
        "empty": {},
        "newer": {"config.json": b'{"format_version": 99}'},
        "foreign": {"config.json": b"{}"},
    }
    hub.repos = {f"lab/{name}": {"main": ("a" * 40, files)} for name, files in configs.items()}
    with pytest.raises(LFZooError, match=message):
        lfzoo.create_model(f"hf-hub:{repo_id}")


def test_unreachable_hub_is_reported(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.stop_serving()
    with pytest.raises(LFZooError, match="cannot be reached"):
        lfzoo.create_model("hf-hub:lab/model")


def test_saved_model_loads_without_network(model, hub, tmp_path):
    model.backbone.freeze(False)
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(lfzoo.create_model(f"local-dir:{tmp_path / 'saved'}"), model)
    file = tmp_path / "saved" / "model.safetensors"
    assert_same_model(lfzoo.create_model("lf_ienetpp4_res50", checkpoint_path=file), model)
    assert not hub.requests


def test_card_escapes_class_names(model, tmp_path):
    model.save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "lfzoo"
    assert "Straße" in card.text and "<b>" not in card.text and "](" not in card.text


@pytest.mark.parametrize(
    ("config_change", "message"),
    [
        ({"architecture": "os.system"}, "no model named"),
        ({"class_names": ["one"]}, "of another shape"),
        ({"options": {"backbone": "hf-hub:lab/other"}}, "expected one of timm's names"),
        ({"options": {"pretrained": True}}, "does not take"),
    ],
)
def test_edited_config_is_rejected(model, config_change, message, tmp_path):
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | config_change))
    with pytest.raises(LFZooError, match=message):
        lfzoo.create_model(f"local-dir:{tmp_path}")


def test_publish_prints_revisions_that_switch_pretrained_to_hub(request, run_cli, monkeypatch):
    name = "lf_prism_vits.street"
    shipped = lfzoo.create_model(name, pretrained=True)
    hub = request.getfixturevalue("hub")
    with monkeypatch.context() as patch:  # the loopback Hub has no backbones
        patch.setattr("lfzoo.factory.create_model", lambda *_, **__: shipped)
        assert "--include-authors" in run_cli("publish", "--owner", "lab", "lf_ienet4*")[0]
        status, printed = run_cli("publish", "--owner", "lab", "lf_prism_vits.street")
        hub.set_files(f"other/{name}", {"config.json": b"{}"})
        assert "--overwrite" in run_cli("publish", "--owner", "other", name)[0]
        assert run_cli("publish", "--owner", "other", name, "--overwrite")[0] == 0
        del hub.repos[f"other/{name}"]
    assert status == 0
    assert set(hub.repos) == {f"lab/{name}"}
    assert b"non-commercial" in hub.get_files(f"lab/{name}")["README.md"]

    monkeypatch.setattr(tags, "HUB_COPIES", ast.literal_eval(f"{{{printed}}}"))
    assert_same_model(lfzoo.create_model(name, pretrained=True), shipped)
    assert (
        "GET",
        f"/lab/{name}/resolve/{tags.HUB_COPIES[name][1]}/model.safetensors",
    ) in hub.requests


@pytest.mark.parametrize(("name", "is_frozen"), [("lf_prism_vits", False), ("pspnet_res101", True)])
def test_frozen_state_is_saved(name, is_frozen, tmp_path):
    model = create_small_model(name)
    model.backbone.freeze(is_frozen)
    model.save_pretrained(tmp_path)
    assert lfzoo.create_model(f"local-dir:{tmp_path}").backbone.frozen == is_frozen


def test_private_push_to_public_repository_uploads_nothing(model, hub):
    hub.set_files("lab/public", {})
    with pytest.raises(ValueError, match="private=True, but lab/public exists and is public"):
        model.push_to_hub("lab/public", private=True, overwrite=True)
    assert not hub.get_files("lab/public") and not hub.lfs_objects
    for _ in range(2):
        model.push_to_hub("lab/new", private=True)
    assert hub.private_repo_ids == {"lab/new"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("has_manifest", [False, True])
def test_push_replaces_unmanaged_file_only_with_overwrite(name, has_manifest, model, hub):
    files = {name: b"{}"}
    if has_manifest:
        model.push_to_hub("lab/model")
        files = hub.get_files("lab/model") | files
    hub.set_files("lab/model", files)
    with pytest.raises(FileExistsError, match=f"{name}.*overwrite=True"):
        model.push_to_hub("lab/model")
    assert hub.get_files("lab/model") == files
    model.push_to_hub("lab/model", overwrite=True)
    assert_same_model(lfzoo.create_model("hf-hub:lab/model"), model)


def test_push_preserves_user_readme_and_unrelated_files(model, hub):
    user_files = {"README.md": b"# Results", "notes.txt": b"notes"}
    hub.set_files("lab/model", user_files)
    for _ in range(2):
        model.push_to_hub("lab/model")
        assert user_files.items() < hub.get_files("lab/model").items()
