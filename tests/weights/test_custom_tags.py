"""A family outside the package registers its own tags, format and pretrained parts."""

import io
import sys

import huggingface_hub
import pytest
import torch
from torch import nn

import lfzoo
from lfzoo import CheckpointFormat, HubFile, LFZooError, LocalFile, Tag
from lfzoo.core import registry
from lfzoo.weights import checkpoints, tags
from lfzoo.weights import hub as hub_client
from lfzoo.weights.pretrained import get_cache_path

REPO = "lab/twin"


class Twin(lfzoo.LightFieldModel):
    build_count = 0

    def __init__(self, num_classes=14, gain=1):
        super().__init__(num_classes)
        Twin.build_count += 1
        self.left, self.right = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1)
        self.classifier = nn.Conv2d(4, num_classes, 1)
        self.gain = gain

    def pretrained_parts(self):
        source = HubFile(REPO, "pretrained/branch.pth")
        return [
            lfzoo.PretrainedPart(branch, source, licence="Branch terms")
            for branch in (self.left, self.right)
        ]


FORMAT = CheckpointFormat(
    "Twin",
    convert=lambda state: {key.removeprefix("twin/"): t for key, t in state.items()},
    recognise=lambda state: "twin" if "twin/left.weight" in state else None,
    unwrap=lambda content: content["payload"]["tensors"],
)


def encode_content(file_content):
    buffer = io.BytesIO()
    torch.save(file_content, buffer)
    return buffer.getvalue()


def encode_in_authors_format(model):
    state = {f"twin/{key}": tensor for key, tensor in model.state_dict().items()}
    return encode_content({"payload": {"tensors": state}})


@pytest.fixture(autouse=True)
def family(monkeypatch):
    registries = (registry._FACTORIES, tags.TAGS, checkpoints.FORMATS)
    snapshots = [dict(entries) for entries in registries]
    monkeypatch.setattr(sys, "path", list(sys.path))

    @lfzoo.register_model
    def twin(**options):
        return Twin(**options)

    for subset in ("real", "syn"):
        source = HubFile(REPO, f"files/twin_{subset}_lf8.pth")
        fields = {"licence": "Twin terms", "split": "validation", "scores": {"miou": 12.5}}
        lfzoo.register_tag(
            Tag(f"twin.{subset}", source, format=FORMAT, fixed_options=("gain",), **fields)
        )
    yield
    for entries, original_entries in zip(registries, snapshots, strict=True):
        entries.clear()
        entries.update(original_entries)


def assert_loads(model, *args, **options):
    loaded = lfzoo.create_model(*args, **options)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    return loaded


def test_hub_file_is_downloaded_once_and_model_is_built_once(hub, monkeypatch):
    model = Twin()
    hub.set_files(REPO, {"files/twin_real_lf8.pth": encode_in_authors_format(model)})
    Twin.build_count = 0
    assert assert_loads(model, "twin", pretrained=True).origin == "twin.real"
    assert Twin.build_count == 1
    hub.requests.clear()
    assert_loads(model, "twin", pretrained=True)
    assert not hub.requests

    hub_client.find_cached_file(REPO, "files/twin_real_lf8.pth").write_bytes(b"damaged")
    assert_loads(model, "twin", pretrained=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_loads(model, "twin.real", pretrained=True)
    with pytest.raises(LFZooError, match="HF_HUB_OFFLINE"):
        lfzoo.create_model("twin.syn", pretrained=True)
    with pytest.raises(LFZooError, match="only for its own gain"):
        lfzoo.create_model("twin", pretrained=True, gain=2)


def test_missing_file_error_lists_alternatives_with_working_hint(hub):
    model = Twin()
    hub.set_files(
        REPO,
        {
            "a/other.pth": b"",
            "README.md": b"",
            "files/renamed.pth": encode_in_authors_format(model),
        },
    )
    with pytest.raises(LFZooError, match=r"contains files/renamed\.pth, a/other\.pth\.") as raised:
        lfzoo.create_model("twin", pretrained=True)
    assert f'huggingface_hub.hf_hub_download("{REPO}", "files/renamed.pth")' in str(raised.value)
    file = huggingface_hub.hf_hub_download(REPO, "files/renamed.pth")
    assert_loads(model, "twin", checkpoint_path=file)


def test_every_pretrained_part_is_loaded_strictly(hub):
    branch = nn.Conv2d(3, 4, 1).state_dict()
    hub.set_files(
        REPO, {"pretrained/branch.pth": encode_content({**branch, "head.bias": torch.ones(9)})}
    )
    model = lfzoo.create_model("twin", pretrained_backbone=True)
    for part in (model.left, model.right):
        torch.testing.assert_close(part.state_dict(), branch)
    assert model.licences == {"left": "Branch terms", "right": "Branch terms"}
    model.left = nn.Sequential(model.left)
    with pytest.raises(LFZooError, match="2 tensors missing"):
        model.load_pretrained_parts()


def test_pretrained_part_loads_from_local_file(hub, tmp_path):
    hub.set_files(REPO, {"README.md": b""})
    with pytest.raises(LFZooError, match="pass its path as pretrained_backbone="):
        lfzoo.create_model("twin", pretrained_backbone=True)
    branch = nn.Conv2d(3, 4, 1).state_dict()
    torch.save(branch, tmp_path / "branch.pth")
    model = lfzoo.create_model("twin", pretrained_backbone=tmp_path / "branch.pth")
    torch.testing.assert_close(model.right.state_dict(), branch)


def test_convert_infers_tag_from_file_name(hub, run_cli, tmp_path):
    model = Twin()
    for name in ("twin_syn_lf8 (1).pth", "twin_syn_lf80.pth"):
        (tmp_path / name).write_bytes(encode_in_authors_format(model))
    assert (
        "--tag twin.real or --tag twin.syn" in run_cli("convert", tmp_path / "twin_syn_lf80.pth")[0]
    )
    assert (
        "is not real" in run_cli("convert", tmp_path / "twin_syn_lf8 (1).pth", "--tag", "real")[0]
    )
    assert run_cli("convert", tmp_path / "twin_syn_lf8 (1).pth")[0] == 0
    assert_loads(model, "twin.syn", pretrained=True)
    assert not hub.requests

    get_cache_path(tags.TAGS["twin.syn"]).write_bytes(b"edited")
    assert "--overwrite" in run_cli("convert", tmp_path / "twin_syn_lf8 (1).pth")[0]
    assert run_cli("convert", tmp_path / "twin_syn_lf8 (1).pth", "--overwrite")[0] == 0
    assert_loads(model, "twin.syn", pretrained=True)


def test_local_file_or_saved_model_is_valid_source(tmp_path):
    model = lfzoo.create_model("twin", class_names=["a", "b"], gain=3)
    model.save_pretrained(tmp_path / "saved")
    torch.save(dict(model.state_dict()), tmp_path / "plain.pth")
    lfzoo.register_tag(Tag("twin.saved", LocalFile(tmp_path / "saved")))
    lfzoo.register_tag(Tag("twin.plain", LocalFile(tmp_path / "plain.pth"), classes=["x", "y"]))
    lfzoo.register_tag(Tag("twin.wrong", LocalFile(tmp_path / "plain.pth"), classes=["x"]))
    loaded = assert_loads(model, "twin.saved", pretrained=True)
    assert (loaded.class_names, loaded.gain) == (("a", "b"), 3)
    assert assert_loads(model, "twin.plain", pretrained=True).class_names == ("x", "y")
    with pytest.raises(LFZooError, match="names 1 classes, but its file has 2"):
        lfzoo.create_model("twin.wrong", pretrained=True)

    @lfzoo.register_model
    def wrapped(**options):
        return lfzoo.create_model("twin.saved", pretrained=True, **options)

    only_b = lfzoo.create_model("wrapped", class_names=["b"])
    assert only_b.classifier.weight.equal(model.classifier.weight[1:])


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (Tag("twin", LocalFile("a.pth")), r"architecture\.tag"),
        (Tag("twin.v1", "a.pth"), "LocalFile"),
        (Tag("twinn.v1", LocalFile("a.pth")), "nearest are twin"),
        (Tag("lf_prism_vits.street", LocalFile("a.pth")), "already names other weights"),
    ],
)
def test_invalid_tag_is_rejected(tag, message):
    with pytest.raises(LFZooError, match=message):
        lfzoo.register_tag(tag)


def test_list_groups_by_provenance_and_shows_terms(run_cli):
    sections = {text.split(":")[0]: text for text in run_cli("list")[1].split("\n\n")}

    def get_heading(name):
        (heading,) = [heading for heading, text in sections.items() if f"\n{name} " in text]
        return heading

    assert get_heading("twin.real").endswith("validation split")
    assert get_heading("lf_ienet3_hr48.urbanlf_real").endswith("test split")
    assert get_heading("lf_prism_vits.street") == "Measured by lfzoo"
    assert f"Twin terms; from https://huggingface.co/{REPO}" in sections[get_heading("twin.syn")]


MODULE = """import lfzoo
@lfzoo.register_model
def {0}(**options):
    return lfzoo.create_model("twin", **options)
"""


def test_command_imports_user_module(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "far").mkdir()
    for file in ("near_nets.py", "far/far_nets.py"):
        (tmp_path / file).write_text(MODULE.format((tmp_path / file).stem))
    assert "near_nets" in run_cli("list", "--import", "near_nets")[1]
    assert "far_nets" in run_cli("--import", "far/far_nets.py", "list")[1]
    assert "--import no_nets failed" in run_cli("list", "--import", "no_nets")[0]
    for command in lfzoo.cli.app.registered_commands:
        assert "--import MODULE" in run_cli(command.name, "--help")[1]


def test_entry_points_are_loaded_and_broken_one_is_logged(tmp_path, monkeypatch, caplog):
    (tmp_path / "plugin_nets.py").write_text(MODULE.format("plugin_net"))
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[lfzoo.models]\na = absent_nets\nb = plugin_nets\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_entry_points_loaded", False)
    assert isinstance(lfzoo.create_model("plugin_net"), Twin)
    assert "absent_nets" in caplog.text
