import ast
import socket
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import create_plane, create_small_model, get_small_model_options, run_python

import lfzoo
from lfzoo import LFZooError
from lfzoo.core import registry


def test_lists_architectures_and_tags():
    assert lfzoo.list_models("lf_prism_vit[bs]") == ["lf_prism_vitb", "lf_prism_vits"]
    assert "pspnet_res101" in set(lfzoo.list_models()) - set(lfzoo.list_models(pretrained=True))
    assert lfzoo.list_pretrained("lf_ienet3_hr48") == [
        "lf_ienet3_hr48.urbanlf_real",
        "lf_ienet3_hr48.urbanlf_syn",
    ]


def test_tag_sets_options_without_weights_or_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("touched the network"))
    assert len(create_small_model("lf_ienetpp3_hr48").estimator.offsets) == 17
    assert create_small_model("lf_ienetpp3_hr48.urbanlf_syn_big").estimator.candidates[0] == -7


def test_bare_name_without_weights_builds_paper_architecture():
    def count_million_parameters(name):
        with torch.device("meta"):
            return sum(p.numel() for p in lfzoo.create_model(name).parameters()) / 1e6

    assert count_million_parameters("lfrsnet_res50") == pytest.approx(48.0, abs=0.1)
    assert count_million_parameters("lfrsnet_res50.street") == pytest.approx(25.6, abs=0.1)
    paper = lfzoo.create_model("lfrsnet_res50", backbone="test_resnet", grid=3)
    assert (paper.backbone.frozen, paper.backbone.stride) == (False, 8)
    assert create_small_model("lf_prism_vitb").options["patches"] == 2400
    assert create_small_model("lf_ienetpp3_res101").options["setting"] == "syn_small"


@pytest.mark.parametrize("name", ["lfrsnet_res50", "lf_prism_vits", "lf_prism_vitb"])
def test_variant_weights_load_under_bare_name(name, tmp_path):
    model = lfzoo.create_model(f"{name}.street", backbone="test_resnet")
    model.save_pretrained(tmp_path)
    torch.save(dict(model.state_dict()), tmp_path / "plain.pth")
    for file in ("model.safetensors", "plain.pth"):
        loaded = lfzoo.create_model(name, checkpoint_path=tmp_path / file, backbone="test_resnet")
        assert loaded.get_config() == model.get_config()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lf_ienet3_hr84", {}, "nearest are lf_ienet3_hr48"),
        ("lf_ienet3_hr48.syn", {}, "nearest are lf_ienet3_hr48.urbanlf_syn"),
        ("lf_prism_vits", {"widht": 3}, "widht"),
        ("lf_prism_vits", {"num_classes": 0}, "255"),
        ("lf_prism_vits", {"class_names": ["a", "a"]}, "repeated"),
        ("lf_prism_vits", {"class_names": ["a"], "num_classes": 2}, "pass only one of them"),
        ("pspnet_res101", {"pretrained": True}, "has no pretrained weights"),
        ("lf_prism_vits", {"pretrained": True, "backbone": "test_vit"}, "its own backbone"),
        (
            "lf_prism_vits",
            {"pretrained": True, "checkpoint_path": "a.pth"},
            "pass only one of them",
        ),
        ("lf_prism_vits", {"checkpoint_path": "nowhere.pth"}, "nowhere.pth is not a file"),
        ("lf_prism_vits", {"num_classes": 2.5}, "num_classes must be an integer"),
        (None, {}, "name must be a string or a path"),
        ("local-dir:nowhere", {}, "config.json does not exist"),
    ],
)
def test_invalid_arguments_are_reported(name, options, message):
    with pytest.raises(LFZooError, match=message):
        lfzoo.create_model(name, **options)


def test_custom_model_is_registered_saved_and_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_FACTORIES", dict(registry._FACTORIES))

    @lfzoo.register_model
    def my_model(**options):
        return lfzoo.create_model(
            "lfrsnet_res18", **get_small_model_options("lfrsnet"), grid=3, **options
        )

    lfzoo.create_model("my_model", num_classes=5).save_pretrained(tmp_path)
    assert lfzoo.create_model(f"local-dir:{tmp_path}")(create_plane(1)[None]).shape[1] == 5


def test_pretrained_backbone_equals_timm_weights():
    model = lfzoo.create_model(
        "lf_ienet1_res50", backbone="resnet18.a1_in1k", width=16, pretrained_backbone=True
    )
    timm_model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    torch.testing.assert_close(model.backbone.net.state_dict(), timm_model.state_dict())


def test_numpy_and_torch_scalars_are_saved_as_numbers(tmp_path):
    model = create_small_model("pspnet_res101", num_classes=np.int64(3), width=torch.tensor(8))
    model.set_classes(torch.tensor(2))
    model.save_pretrained(tmp_path)
    assert lfzoo.create_model(tmp_path).get_config() == model.get_config()


def test_cached_pretrained_model_needs_no_network(monkeypatch):
    expected_state = lfzoo.create_model("lf_prism_vits", pretrained=True).state_dict()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("download"))
    model = lfzoo.create_model("lf_prism_vits", pretrained=True)
    torch.testing.assert_close(model.state_dict(), expected_state, atol=0, rtol=0)


def test_lazy_imports_equal_imports_that_static_tools_read():
    module = ast.parse(Path(lfzoo.__file__).read_text())
    block = next(node for node in module.body if isinstance(node, ast.If))
    imports = {node.module: tuple(alias.name for alias in node.names) for node in block.body}
    assert imports == {"lfzoo": lfzoo._LAZY_SUBPACKAGES, **lfzoo._LAZY_IMPORTS}
    assert {name for names in imports.values() for name in names} == set(lfzoo.__all__) - {
        "LFZooError"
    }


def test_command_line_imports_without_torch():
    result = run_python("-c", "import sys, lfzoo.cli; sys.exit('torch' in sys.modules)")
    assert result.returncode == 0, result.stderr
