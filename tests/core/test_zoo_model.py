"""Classes by name, `init_from`, and models that were edited."""

import copy
import pickle

import pytest
import torch
from helpers import create_plane, create_small_model
from torch import nn

import lfzoo
from lfzoo import LFZooError
from lfzoo.classes import URBANLF_CLASSES, match_names
from lfzoo.core import registry
from lfzoo.layers.backbone import create_backbone
from lfzoo.models.lf_prism.model import LFPrism

LF = create_plane(1, (32, 48))[None]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_FACTORIES", dict(registry._FACTORIES))


class MinimalModel(lfzoo.LightFieldModel):
    def __init__(self, num_classes=14, second_head=False):
        super().__init__(num_classes)
        self.backbone = nn.Sequential(nn.Conv2d(3, 14, 3), nn.ReLU())
        self.classifier = nn.Conv2d(14, num_classes, 1)
        if second_head:
            self.heads = nn.ModuleList([nn.Linear(14, num_classes)])

    def compute(self, views, disparity, request):
        return lfzoo.Outputs([self.classifier(self.backbone(views.centre.float() / 255))])


@pytest.mark.parametrize("name", ["lf_prism_vits", "lf_ienet1_res50", "lf_ienetpp4_res50"])
@torch.no_grad()
def test_existing_names_retain_rows_in_every_classifier(name):
    model = create_small_model(name).eval()
    before = [(layer.weight.clone(), layer.bias.normal_().clone()) for layer in model.classifiers()]
    assert len(before) > 1
    model.set_classes(["sky", "kite", "Traffic_Sign", "bike"])
    for layer, (weight, bias) in zip(model.classifiers(), before, strict=True):
        assert layer.weight[[0, 2, 3]].equal(weight[[13, 8, 0]])
        assert layer.bias[[0, 2, 3]].equal(bias[[13, 8, 0]])
        assert layer.bias[1] == 0 and 0 < layer.weight[1].abs().max() < 0.1
    keys_with_14_rows = [key for key, t in model.state_dict().items() if t.shape[:1] == (14,)]
    assert [key for key in keys_with_14_rows if not key.startswith("guide.planes")] == []
    model.check_saveable()


@torch.no_grad()
def test_reversed_names_reverse_pretrained_logits():
    default_model = lfzoo.create_model("lf_prism_vits", pretrained=True)
    reversed_model = lfzoo.create_model(
        "lf_prism_vits", pretrained=True, class_names=URBANLF_CLASSES[::-1]
    )
    torch.testing.assert_close(reversed_model(LF).flip(1), default_model(LF))


def test_equal_count_of_new_names_only_renames():
    model = MinimalModel()
    weight = model.classifier.weight.clone()
    model.set_classes([f"Klasse {index}" for index in range(14)])
    assert model.classifier.weight.equal(weight) and model.class_names[3] == "Klasse 3"


def test_spelling_variants_match_only_if_unambiguous():
    assert match_names(["Car", "car", "BUS", "tram"], ["car", "bus", "Tram", "TRAM"]) == [
        None, 0, 1, None
    ]  # fmt: skip


def test_minimal_model_changes_classes_saves_and_loads(tmp_path):
    lfzoo.register_model(MinimalModel)
    model = lfzoo.create_model("MinimalModel")
    model.set_classes(3)
    model.save_pretrained(tmp_path)
    assert model(LF).shape[1] == 3
    torch.testing.assert_close(lfzoo.create_model(tmp_path)(LF), model(LF))
    with pytest.raises(LFZooError, match="no pretrained parts"):
        lfzoo.create_model("MinimalModel", pretrained_backbone=True)


def test_unlisted_classifier_is_rejected():
    class Listed(MinimalModel):
        def classifiers(self):
            return [self.classifier, *self.heads]

    headless = MinimalModel()
    del headless.classifier
    for model, cause in (
        (MinimalModel(second_head=True), r"heads\.0 has 14"),
        (headless, "no layer"),
    ):
        with pytest.raises(LFZooError, match=rf"{cause}.*classifiers\(\)"):
            model.set_classes(3)
        assert model.num_classes == 14
    model = Listed(second_head=True)
    model.set_classes(3)
    assert model.heads[0](torch.zeros(14)).shape == (3,)


def test_frozen_state_is_saved_if_factory_lacks_option(tmp_path):
    @lfzoo.register_model
    def with_timm(num_classes=14):
        model = MinimalModel(num_classes)
        model.backbone = create_backbone("test_resnet")
        return model

    model = lfzoo.create_model("with_timm")
    model.backbone.freeze()
    model.save_pretrained(tmp_path)
    loaded = lfzoo.create_model(tmp_path)
    assert loaded.backbone.frozen and loaded.get_config() == model.get_config()


EDITS = {
    r"backbone\.net\.act1 was ReLU and is now GELU": lambda model: setattr(
        model.backbone.net, "act1", nn.GELU()
    ),
    "adapter was absent and is now Linear": lambda model: setattr(
        model, "adapter", nn.Linear(2, 2)
    ),
    r"inner_head was \w+ and is now absent": lambda model: delattr(model, "inner_head"),
    "classifier was Classifier": lambda model: setattr(model, "classifier", nn.Conv2d(16, 3, 1)),
    r"classifier\.bias was \[14\] and is now \[1\]": lambda model: setattr(
        model.classifier, "bias", nn.Parameter(torch.zeros(1))
    ),
}


@pytest.mark.parametrize("message", EDITS)
def test_edited_layout_is_rejected_with_path(message, tmp_path):
    model = create_small_model("pspnet_res101")
    EDITS[message](model)
    with pytest.raises(LFZooError, match=f"{message}.*register_model"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_class_names_that_mismatch_classifier_are_not_saved():
    model = create_small_model("pspnet_res101")
    model.class_names = ("a", "b")
    with pytest.raises(LFZooError, match="only with set_classes"):
        model.check_saveable()


def test_set_classes_does_not_hide_edit():
    model = create_small_model("pspnet_res101")
    model.backbone.net.act1 = nn.GELU()
    model.set_classes(3)
    with pytest.raises(LFZooError, match="act1 was ReLU"):
        model.check_saveable()


def test_registered_factory_makes_edit_saveable(tmp_path):
    def replace_activation(model):
        model.backbone.net.act1 = nn.Tanh()
        return model

    @lfzoo.register_model
    def edited(**options):
        return replace_activation(create_small_model("pspnet_res101", **options))

    old, new = (
        replace_activation(create_small_model("pspnet_res101")).eval(),
        lfzoo.create_model("edited"),
    )
    new.load_state_dict(old.state_dict())
    new.save_pretrained(tmp_path)
    torch.testing.assert_close(lfzoo.create_model(tmp_path)(LF), old(LF))


@pytest.mark.parametrize("name", ["pspnet_res101", "lf_prism_vits", "lf_ienet1_hr48"])
def test_training_and_conversion_are_not_edits(name, tmp_path):
    model = create_small_model(name)
    model(LF, labels=torch.zeros(1, 32, 48, dtype=torch.long)).backward()
    model.predict(LF[0])
    model.backbone.freeze(not model.backbone.frozen)
    model.classifier.register_forward_hook(print)
    model.note = "custom"
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).bfloat16()
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert lfzoo.create_model(tmp_path).architecture == name
    with pytest.raises(LFZooError, match="prepared for inference"):
        model.prepared().check_saveable()


class CustomPrism(LFPrism):
    def __init__(self, **options):
        super().__init__("vit_small_patch14_dinov2", full_size=False, **options)
        self.adapter = nn.Conv2d(32, 32, 1)


def test_unregistered_subclass_initialises_from_tag(tmp_path):
    model, published = CustomPrism(), lfzoo.create_model("lf_prism_vits.street", pretrained=True)
    model.set_classes(["kite", "sky", "road"])
    kite = model.classifier.weight[0].clone()
    report = model.init_from("lf_prism_vits.street")
    assert (report.new, report.reshaped, report.unused) == (
        ("adapter.weight", "adapter.bias"),
        (),
        (),
    )
    assert "new: 2 tensors, in adapter\nnew classes: kite" in str(report)
    assert model.classifier.weight.equal(
        torch.cat([kite[None], published.classifier.weight[[13, 6]]])
    )
    torch.testing.assert_close(model.semantics.state_dict(), published.semantics.state_dict())
    torch.testing.assert_close(model.backbone.state_dict(), published.backbone.state_dict())
    assert model.origin == "lf_prism_vits.street"
    with pytest.raises(
        LFZooError, match=r"CustomPrism did not come from create_model.*register_model"
    ):
        model.save_pretrained(tmp_path)


def test_init_from_reports_mismatches_and_raises_if_nothing_matches(tmp_path):
    source, wider = (
        create_small_model("pspnet_res101"),
        create_small_model("ocr_hr48", backbone="test_resnet", width=8),
    )
    torch.save({"state_dict": nn.ModuleDict({"net": source}).state_dict()}, tmp_path / "a.ckpt")
    report = wider.init_from(tmp_path / "a.ckpt")
    assert report.reshaped == ("classifier.weight",)
    assert {key.split(".")[0] for key in report.unused} == {"pooling", "inner_head"}
    assert {key.split(".")[0] for key in report.new} == {"regions", "context"}
    torch.testing.assert_close(wider.backbone.state_dict(), source.backbone.state_dict())
    torch.save({"fc.weight": torch.ones(1)}, tmp_path / "b.pth")
    with pytest.raises(LFZooError, match="no weight of"):
        wider.init_from(tmp_path / "b.pth")


def test_init_from_can_adopt_source_classes(tmp_path):
    source = create_small_model("pspnet_res101", class_names=["wall", "kite"])
    source.save_pretrained(tmp_path)
    model = create_small_model("pspnet_res101")
    assert model.init_from(tmp_path, adopt_classes=True).new_classes == ()
    assert model.class_names == source.class_names
    torch.testing.assert_close(model.state_dict(), source.state_dict())
