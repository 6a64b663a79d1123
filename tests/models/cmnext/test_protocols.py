"""The network's input size in prediction, scoring and training."""

import math
import random
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_plane, create_small_model
from PIL import Image

import lfzoo
from lfzoo.core.recipes import find_recipe
from lfzoo.models.cmnext.protocol import compute_working_size
from lfzoo.models.cmnext.recipes import disturb_centre
from lfzoo.ops import Views
from lfzoo.training import evaluate, train

both_families = pytest.mark.parametrize("name", ["cmnext8_b4", "oafuser9_b0"])


def record_input_sizes(model):
    """Return a list to which the size of each of the network's inputs is appended."""
    sizes = []
    embedding = model.backbone.net[0].embed
    embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(tuple(inputs[0].shape[2:])))
    return sizes


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [
        ((480, 640), (480, 640)),
        ((432, 623), (480, 704)),
        ((623, 432), (704, 480)),
        ((3, 4), (480, 640)),
        ((1, 1), (480, 480)),
        ((6000, 8000), (480, 640)),
        ((1080, 1920), (480, 864)),
        ((100, 200), (480, 960)),
        ((500, 4000), (256, 1824)),
    ],
)
def test_working_size_matches_the_authors_test_size(size, expected_size):
    assert compute_working_size(size, 480) == expected_size


def test_working_area_is_bounded_for_any_image_size():
    rng = random.Random(0)
    for _ in range(2000):
        size = tuple(round(math.exp(rng.uniform(0, 12))) for _ in range(2))
        for short_side in (480, None):
            padded = [max(length, 32) for length in compute_working_size(size, short_side)]
            assert math.prod(padded) < 1.1 * 2 * 480**2, size
    assert compute_working_size((37, 45), None) == (37, 45)


@both_families
@pytest.mark.parametrize("size", [(1, 1), (5, 9), (12, 400), (150, 100)])
def test_predict_runs_once_at_the_working_size_and_returns_the_image_size(name, size):
    model = create_small_model(name, short_side=64)
    input_sizes = record_input_sizes(model)
    result = model.predict(create_plane(0, size), tile=32)
    assert input_sizes == [compute_working_size(size, 64)]
    assert result.labels.shape == result.probabilities.shape[1:] == size


@both_families
def test_the_default_working_size_is_the_published_one(name):
    model = lfzoo.create_model(name, backbone="mit_test", width=8)
    input_sizes = record_input_sizes(model)
    model.predict(create_plane(0, (43, 62)))
    assert input_sizes == [(480, 704)]


def test_resize_recovers_the_pixels_of_an_upsampled_image():
    views = Views.from_grid(create_plane(1, (64, 96), (1, 9))[None])
    protocol = create_small_model("cmnext8_b4", short_side=64).protocol()
    for pixels in (views.pixels, views.pixels / 255):
        large = pixels.repeat_interleave(3, -1).repeat_interleave(3, -2)
        torch.testing.assert_close(protocol.resize(Views(large, views.offsets)).pixels, pixels)


def test_authors_multi_scale_runs_six_scales_with_and_without_mirroring():
    model = create_small_model("cmnext8_b4", short_side=96)
    input_sizes = record_input_sizes(model)
    model.predict(create_plane(0, (48, 64)), protocol="authors", multi_scale=True)
    sizes = [(64, 64), (96, 96), (96, 128), (128, 160), (160, 192), (192, 224)]
    assert sorted(input_sizes) == sorted(sizes * 2)


@both_families
def test_authors_protocols_reject_oversized_images(name):
    with pytest.raises(ValueError, match="got 2000x8; protocol='default'"):
        create_small_model(name).predict(create_plane(0, (8, 2000)), protocol="authors")


@torch.no_grad()
def test_authors_protocol_scores_at_the_working_size_and_counts_absent_classes(urbanlf, tmp_path):
    urbanlf = shutil.copytree(urbanlf, tmp_path / "UrbanLF_Syn")
    for file in urbanlf.glob("val/*/5_5_label.npy"):
        labels = np.load(file)
        np.save(file, np.where(np.isin(labels, (3, 9, 13)), 255, labels))
    model = create_small_model("cmnext8_b4", short_side=80).eval()
    torch.nn.init.normal_(model.classifier.weight, std=10)
    confusion = torch.zeros(14, 14)
    for scene in (urbanlf / "val").iterdir():
        lf = lfzoo.read_light_field(scene)[4].float()
        target = torch.from_numpy(np.load(scene / "5_5_label.npy")).float()[None, None]
        for size in ((80, 107), (96, 128)):
            lf = F.interpolate(lf, size, mode="bilinear").round()
            target = F.interpolate(target, size)
        predicted = model(lf.byte()[None, None]).argmax(1)[None]
        is_labelled = target != 255
        pairs = (target[is_labelled].long() - 1) * 14 + predicted[is_labelled]
        confusion += pairs.bincount(minlength=14 * 14).view(14, 14)
    true_positives = confusion.diag()
    assert (confusion.sum(1) == 0).any()

    scores = evaluate(model, urbanlf, "val", protocol="authors", precision="float32")
    union = confusion.sum(0) + confusion.sum(1) - true_positives
    assert scores["miou"] == pytest.approx(
        100 * (true_positives / union).nan_to_num().mean().item(), rel=2e-3
    )
    recall = (true_positives / confusion.sum(1)).nan_to_num()
    assert scores["macc"] == pytest.approx(100 * recall.mean().item(), rel=2e-3)


@torch.no_grad()
def test_authors_protocol_reads_colour_labels_and_maps_unknown_colours_to_bike(urbanlf, tmp_path):
    real = shutil.copytree(urbanlf, tmp_path / "UrbanLF_Real")
    model = create_small_model("cmnext1_b4", short_side=48)
    model.classifier.bias[0] = 100  # everything is a bike
    colour_labels = np.full((48, 64, 3), model.class_colours[6], np.uint8)
    colour_labels[:, :16] = (1, 2, 3)
    for file in real.glob("*/*/5_5_label.npy"):
        np.save(file.rename(file.with_name("label.npy")), np.full((48, 64), 7, np.uint8))
        Image.fromarray(colour_labels).save(file.with_name("label.png"))
    assert evaluate(model, real, "val")["acc"] == 0
    assert evaluate(model, real, "val", protocol="authors")["acc"] == 25


@both_families
def test_default_recipe_trains_at_the_size_of_predict(name, urbanlf, tmp_path):
    model = create_small_model(name, short_side=80)
    input_sizes = record_input_sizes(model)
    train(model, urbanlf, tmp_path / "run", steps=2)
    model.predict(urbanlf / "val" / "Image10")
    assert len(input_sizes) > 3 and set(input_sizes) == {(96, 128)}


@pytest.mark.parametrize(("name", "recipe"), [("cmnext8_b4", "cmnext"), ("oafuser9_b0", "oafuser")])
def test_the_published_recipes_train(name, recipe, urbanlf, tmp_path):
    model = create_small_model(name, short_side=48)
    before = {key: parameter.clone() for key, parameter in model.named_parameters()}
    train(model, urbanlf, tmp_path / "run", recipe=recipe, steps=3, batch_size=2, crop=(64, 96))
    trained = lfzoo.create_model(tmp_path / "run" / "last")  # `model` has the best step's weights
    weights = {key: p for key, p in trained.named_parameters() if p.ndim > 1}
    fixed = {key for key, weight in weights.items() if torch.equal(weight, before[key])}
    never_updated = {
        key
        for key in weights
        if key.split(".")[2:4] in (["transformer", name] for name in ("query", "key", "value"))
    }
    assert fixed == never_updated and len(fixed) == (12 if recipe == "oafuser" else 0)


def test_learning_rates_match_the_published_schedules():
    recipe = find_recipe("cmnext")
    steps = recipe.in_steps(recipe.steps, 20)
    epoch_steps = 2
    assert steps == 500 * epoch_steps and recipe.crop_size((432, 623)) == (480, 640)
    expected = [
        0.1 + 0.9 * t / (10 * epoch_steps)
        if t < 10 * epoch_steps
        else (1 - (t - 10 * epoch_steps) / (491 * epoch_steps)) ** 0.9
        for t in range(steps)
    ]
    assert recipe.rates(steps) == pytest.approx([6e-5 * multiplier for multiplier in expected])

    recipe = find_recipe("oafuser")
    assert recipe.in_steps(recipe.steps, 172) == 18_000
    expected = [t / 200 if t < 200 else (1 - t / 18_000) ** 0.9 for t in range(18_000)]
    assert recipe.rates(18_000) == pytest.approx([6e-5 * multiplier for multiplier in expected])


def test_disturb_centre_changes_only_the_centre_view():
    views = Views.from_grid(create_plane(1, (8, 8), (1, 3))[None])
    changed = torch.stack(
        [
            (disturb_centre(views, seed).pixels != views.pixels)[0].flatten(1).any(1)
            for seed in range(400)
        ]
    )
    assert changed.float().mean(0).tolist() == [0, pytest.approx(1 - 0.8**2, abs=0.06), 0]
