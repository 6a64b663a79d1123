"""The authors' files: from a loopback Hub through the real client, and from a local path."""

import io
import json

import pytest
import torch

import lfzoo
from lfzoo.errors import WeightsError
from lfzoo.weights.tags import TAGS

REPO = "InSAI-Lab/CMNeXt"
REAL, SYN = (f"UrbanLF/cmnext_b4_urbanlf_{subset}_rgblf1.pth" for subset in ("real", "syn"))


@pytest.fixture
def create_state(shared):
    """Returns a function that creates a state dict in the authors' layout, with one value."""

    def fill_state(name, value):
        shapes = json.loads((shared / "parity" / name / "keys.json").read_text())
        return {key: torch.tensor(value).expand(shape) for key, shape in shapes.items()}

    return fill_state


def serialise_checkpoint(checkpoint):
    stream = io.BytesIO()
    torch.save(checkpoint, stream)
    return stream.getvalue()


def has_constant_parameters(module, value):
    return all(parameter.eq(value).all() for parameter in module.parameters())


def test_the_tags_name_the_authors_files_and_their_split():
    names = lfzoo.list_pretrained("cmnext*")
    assert len(names) == 8 and not lfzoo.list_pretrained("oafuser*")
    tag = TAGS["cmnext33_b4.urbanlf_syn"]
    assert (tag.source.repo, tag.scores) == (REPO, {"miou": 80.98})
    assert tag.source.filename == "UrbanLF/cmnext_b4_urbanlf_syn_rgblf33.pth"
    for name in names:
        assert "validation" in TAGS[name].scores_are and "non-commercial" in TAGS[name].licence


def test_pretrained_comes_from_the_hub_and_then_from_the_cache(hub, create_state, monkeypatch):
    files = {REAL: create_state("cmnext1_b4", 1.0), SYN: create_state("cmnext1_b4", 2.0)}
    hub.set_files(REPO, {path: serialise_checkpoint(state) for path, state in files.items()})
    model = lfzoo.create_model("cmnext1_b4", pretrained=True)
    assert (
        has_constant_parameters(model, 1) and model.class_names[6] == "road" and not model.training
    )
    assert has_constant_parameters(lfzoo.create_model("cmnext1_b4.urbanlf_syn", pretrained=True), 2)

    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert has_constant_parameters(
        lfzoo.create_model("cmnext1_b4", pretrained=True, short_side=432), 1
    )
    assert not hub.requests


def test_missing_file_error_lists_the_repository_files(hub):
    hub.set_files(REPO, {"UrbanLF/renamed_rgblf8.pth": b"", "README.md": b""})
    with pytest.raises(WeightsError, match=r"(?s)UrbanLF/renamed_rgblf8\.pth.*checkpoint_path"):
        lfzoo.create_model("cmnext8_b4", pretrained=True)


def test_file_of_another_variant_is_rejected(hub, create_state):
    hub.set_files(REPO, {REAL: serialise_checkpoint(create_state("cmnext8_b4", 1.0))})
    with pytest.raises(WeightsError):
        lfzoo.create_model("cmnext1_b4", pretrained=True)


def test_published_weights_need_the_scramble(hub):
    with pytest.raises(WeightsError, match="its own scramble"):
        lfzoo.create_model("cmnext8_b4", pretrained=True, scramble=False)
    assert not hub.requests


def test_convert_detects_the_tag_from_the_file_name(hub, create_state, run_cli, tmp_path):
    state = create_state("cmnext1_b4", 3.0)
    checkpoint = {"epoch": 400, "model_state_dict": state, "optimizer_state_dict": {"state": {}}}
    file = tmp_path / "unnamed_checkpoint.pth"
    torch.save(checkpoint, file)
    assert has_constant_parameters(lfzoo.create_model("cmnext1_b4", checkpoint_path=file), 3)
    assert "--tag cmnext1_b4.urbanlf_syn" in run_cli("convert", file)[0]

    file = file.rename(tmp_path / "cmnext_b4_urbanlf_syn_rgblf1_checkpoint.pth")
    assert run_cli("convert", file)[0] == 0
    assert has_constant_parameters(lfzoo.create_model("cmnext1_b4.urbanlf_syn", pretrained=True), 3)
    assert not hub.requests


@pytest.mark.parametrize(
    "architecture", ["cmnext8_b4", "cmnext33_b4", "cmnext80_b4", "oafuser9_b0"]
)
def test_error_names_the_architecture_of_a_mismatched_file(architecture, create_state, tmp_path):
    torch.save(create_state(architecture, 1.0), tmp_path / "weights.pth")
    with pytest.raises(WeightsError, match=f"contains the weights of {architecture}"):
        lfzoo.create_model("cmnext1_b4", checkpoint_path=tmp_path / "weights.pth")


@pytest.mark.parametrize(("name", "size"), [("cmnext1_b4", 4), ("oafuser9_b0", 0)])
def test_pretrained_backbone_loads_exactly_the_mits(name, size, hub, create_state):
    mit = {
        key.removeprefix("backbone."): tensor
        for key, tensor in create_state(name, 4.0).items()
        if key.startswith(("backbone.patch_embed", "backbone.block", "backbone.norm"))
    }
    mit |= {"head.weight": torch.zeros(1000, 8), "head.bias": torch.zeros(1000)}
    hub.set_files(REPO, {f"pretrained/segformers/mit_b{size}.pth": serialise_checkpoint(mit)})
    for key, parameter in lfzoo.create_model(name, pretrained_backbone=True).named_parameters():
        assert bool(parameter.eq(4).all()) == key.startswith(("backbone.", "side_backbone.")), key
