"""A family defined only in this file works everywhere, with no edit to the package."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import create_plane, create_small_model, write_views
from model_suite import *  # noqa: F403
from torch import nn

import lfzoo
from lfzoo.core import recipes, registry
from lfzoo.ops.views import to_float
from lfzoo.weights import checkpoints, tags

SIDE_VIEWS = ((0, 1), (2, 0))


def create_branch(inputs, width):
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())


class Negatives(lfzoo.Protocol):
    """The toy authors' bug: they test on negatives."""

    scales = (1.0, 2.0)

    def resize(self, views):
        return views.map(lambda pixels: 1 - to_float(pixels))


class Toy(lfzoo.LightFieldModel):
    """One branch for the centre view, one for an asymmetric pair of others."""

    views = ((0, 0), *SIDE_VIEWS)
    protocols = {"toy_authors": Negatives()}  # noqa: RUF012
    default_recipe = "toy"

    def __init__(self, num_classes=14, width=16, backbone=None, freeze_backbone=False):
        super().__init__(num_classes)
        self.backbone, self.sides = create_branch(3, width), create_branch(6, width)
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def compute(self, views, disparity, request):
        centre = to_float(views.centre)
        changes = (to_float(views.take(SIDE_VIEWS)) - centre[:, None]).flatten(1, 2)
        features = self.backbone(centre) + self.sides(changes)
        return lfzoo.Outputs([self.classifier(features)], features)


FORMAT = lfzoo.CheckpointFormat(
    "Toy",
    convert=lambda state: {key[::-1]: tensor for key, tensor in state.items()},
    recognise=lambda state: "toy" if "thgiew.0.sedis" in state else None,
    unwrap=lambda content: content["backwards"],
)


def save_in_authors_format(model, file):
    torch.save({"backwards": {key[::-1]: t for key, t in model.state_dict().items()}}, file)


@pytest.fixture(autouse=True)
def name():
    registries = (registry._FACTORIES, tags.TAGS, checkpoints.FORMATS, recipes.RECIPES)
    snapshots = [dict(entries) for entries in registries]

    @lfzoo.register_model
    def toy(**options):
        return Toy(**options)

    def compute_loss(logits, labels):
        Toy.losses.append(logits.shape)
        return F.cross_entropy(logits, labels, ignore_index=255)

    Toy.losses = []
    source = lfzoo.HubFile("toy/weights", "toy_streets.pth")
    lfzoo.register_tag(lfzoo.Tag("toy.streets", source, format=FORMAT, licence="Toy terms"))
    lfzoo.register_recipe(
        "toy", lfzoo.Recipe(steps=6, batch_size=3, crop=(24, 32), loss=compute_loss)
    )
    yield "toy"
    for entries, original_entries in zip(registries, snapshots, strict=True):
        entries.clear()
        entries.update(original_entries)


@pytest.fixture
def converted_model(run_cli, tmp_path, monkeypatch):
    """A model whose authors' file was converted by `lfzoo convert`. No download is allowed."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = create_calibrated_model("toy")  # noqa: F405
    save_in_authors_format(model, tmp_path / "authors.pth")
    assert run_cli("convert", tmp_path / "authors.pth")[0] == 0
    return model


def test_convert_caches_weights_for_tag(converted_model):
    loaded = lfzoo.create_model("toy", pretrained=True)
    torch.testing.assert_close(loaded.state_dict(), converted_model.state_dict(), atol=0, rtol=0)


def test_segment_runs_custom_protocol(converted_model, run_cli, tmp_path):
    from PIL import Image
    from torchvision.transforms.functional import pil_to_tensor

    scene, options = write_views(tmp_path / "scene", create_plane(1)), ("--protocol", "toy_authors")
    assert (
        run_cli("segment", scene, "--model", "toy", "--output", tmp_path / "out", *options)[0] == 0
    )
    labels = pil_to_tensor(Image.open(tmp_path / "out" / "scene" / "labels.png"))[0]
    assert (labels == converted_model.predict(255 - create_plane(1)).labels).float().mean() > 0.99
    assert (labels == converted_model.predict(create_plane(1)).labels).float().mean() < 0.5


def test_evaluate_mirrors_asymmetric_views(converted_model, run_cli, urbanlf):
    code, printed = run_cli(
        "evaluate", "--model", "toy", "--data", urbanlf, "--multi-scale", "--json"
    )
    assert code == 0
    scenes = lfzoo.data.open_dataset(urbanlf, "val")
    is_correct = [
        (converted_model.predict(lf, multi_scale=True).labels == labels)[labels != 255]
        for lf, labels in (scenes[index] for index in range(len(scenes)))
    ]
    accuracy = 100 * torch.cat(is_correct).float().mean().item()
    assert json.loads(printed)["acc"] == pytest.approx(accuracy, 1e-3)


def test_train_uses_custom_recipe(run_cli, camouflage, tmp_path):
    assert (
        run_cli("train", "--model", "toy", "--data", camouflage, "--output", tmp_path / "r")[0] == 0
    )
    assert Toy.losses.count((3, 2, 24, 32)) == 6 + 1  # one pass measures the activations
    trained = lfzoo.create_model(str(tmp_path / "r" / "last"))
    assert trained.class_names == ("wall", "object")
    assert (
        trained.sides[1].num_batches_tracked
        == 6
        != create_small_model("toy").sides[1].num_batches_tracked
    )
