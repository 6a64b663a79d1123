import json

import pytest
import torch
import torch.nn.functional as F
from helpers import create_plane, create_small_model

import lfzoo
from lfzoo.core import Request
from lfzoo.data import render_camouflage
from lfzoo.training import evaluate, train
from lfzoo.training.adapter_fit import (
    compute_adapter_logits,
    compute_class_penalties,
    estimate_class_mixture,
    solve_logistic_regression,
)
from lfzoo.training.stroke_propagation import propagate_probabilities

CLASS_NAMES = ["wall", "object"]


def create_pretrained_model(model_name="lf_prism_vits", **options):
    """A small random model that `train` treats as pretrained."""
    torch.manual_seed(0)
    if model_name == "lf_prism_vits":
        options["patches"] = 16
    model = create_small_model(model_name, **options).eval()
    model.origin = "lf_prism_vits.street2"
    return model


def reduce_to_strokes(labels):
    strokes = torch.full_like(labels, 255)
    strokes[8::16] = labels[8::16]
    return strokes


@pytest.fixture(scope="module")
def pairs():
    scenes = [render_camouflage(seed, (48, 48), (5, 5)) for seed in range(6)]
    return [(scene.lf, scene.labels) for scene in scenes]


def test_mixture_merges_source_classes_and_infers_unlabelled_ones():
    source_labels = torch.tensor([0, 1, 2]).repeat(100)
    logits = 8 * F.one_hot(source_labels, 5) + torch.randn(300, 5)
    logits[:, 3] = logits[:, 2] - 6  # never predicted, but correlated with class 2
    labels = (source_labels == 2).long()
    mixture = estimate_class_mixture(logits, labels, torch.full([300], 1 / 300), [None, None, 4])
    assert mixture.argmax(0).tolist() == [0, 0, 1, 1, 2]
    assert mixture[[0, 0, 1], [0, 1, 2]].min() > 0.99
    torch.testing.assert_close(mixture.sum(0), torch.ones(5))


def test_penalty_is_high_only_for_classes_that_are_predicted():
    labels = torch.arange(8).repeat(5)
    logits = 10.0 * F.one_hot(labels)
    assert compute_class_penalties(logits, labels).min() > 1e-2
    logits[labels == 7] = 0
    penalties = compute_class_penalties(logits, labels)
    assert penalties[7] < 1e-6 < 1e-3 < penalties[:7].min()


def test_solver_reaches_optimum_of_ill_conditioned_problem():
    latent = torch.randn(500, 4)
    inputs = latent * torch.tensor([30, 1, 1, 0.1])
    labels = (latent[:, 1:] + torch.randn(500, 3)).argmax(1)
    offsets = torch.randn(500, 3)
    penalties = torch.tensor([1e-2, 1e-3, 1e-4])
    weight = solve_logistic_regression(inputs, offsets, labels, torch.full([500], 2e-3), penalties)
    weight.requires_grad_()
    loss = F.cross_entropy(offsets + inputs @ weight, labels)
    (loss + (penalties * weight.square()).sum() / 2).backward()
    assert (weight.grad / inputs.std(0)[:, None]).abs().max() < 1e-3


def test_propagation_corrects_surface_and_stops_at_depth_edge():
    probabilities = torch.tensor([[0.9, 0.1]] * 90 + [[0.1, 0.9]] * 10)
    probabilities[0] = torch.tensor([0.3, 0.7])
    features = torch.ones(100, 4)  # the two surfaces have the same appearance
    disparity = torch.tensor([[0.0]] * 90 + [[2.0]] * 10)
    labels = propagate_probabilities(probabilities, features, disparity)
    assert labels.tolist() == [0] * 90 + [1] * 10
    assert not (propagate_probabilities(probabilities, features, 0 * disparity) == 1).any()


@torch.no_grad()
def test_adapter_represents_union_exactly_and_its_sampler_matches_decode():
    model = create_pretrained_model(num_classes=3)
    views = model.select_views(create_plane(1, (32, 48))[None])
    source_probabilities = model.decode(model.encode(views, None), Request()).logits[0].softmax(1)
    model.add_adapter()
    model.set_classes(["first", "others"])
    maps = model.encode(views, None)

    logits = model.decode(maps, Request()).logits[0][0]
    pixel_positions = torch.cartesian_prod(*map(torch.arange, logits.shape[1:]))
    positions = (pixel_positions + 0.5) / torch.tensor(logits.shape[1:])
    inputs = model.create_adapter_sampler(maps)(positions)
    actual = compute_adapter_logits(model.class_adapter, inputs)
    torch.testing.assert_close(actual, logits.flatten(1).T, atol=1e-5, rtol=0)

    for parameter in model.class_adapter.parameters():
        parameter.zero_()
    model.class_adapter.mixer.weight[..., 0, 0] = torch.tensor([[1.0, 0, 0], [0, 1, 1]]).log()
    probabilities = model.decode(maps, Request()).logits[0].softmax(1)
    torch.testing.assert_close(probabilities[:, 1], source_probabilities[:, 1:].sum(1))


def test_strokes_teach_camouflage_without_gradient_steps(pairs, tmp_path):
    stroke_pairs = [(lf, reduce_to_strokes(labels)) for lf, labels in pairs[:4]]
    model = create_pretrained_model()
    initial_state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    scores = train(model, (stroke_pairs, None), tmp_path, class_names=CLASS_NAMES)
    assert scores["step"] == 0
    saved_model = lfzoo.create_model(tmp_path)
    torch.testing.assert_close(saved_model.state_dict(), model.state_dict())
    assert all(torch.equal(saved_model.state_dict()[key], x) for key, x in initial_state.items())
    # Predicting the object in the middle scores about 55.
    assert evaluate(saved_model, pairs[4:])["miou"] > 65


def test_default_gradient_steps_require_dense_validation_labels(pairs, tmp_path):
    for validation_pairs, expected_step_count in ((None, 0), (pairs[2:3], 100)):
        options = {"class_names": CLASS_NAMES, "overwrite": True, "on_validation": lambda *_: True}
        train(create_pretrained_model(), (pairs[:2], validation_pairs), tmp_path, **options)
        assert json.loads((tmp_path / "run.json").read_text())["steps"] == expected_step_count


def test_adapted_run_resumes_exactly_and_can_be_adapted_again(pairs, tmp_path):
    def train_model(run_name, **options):
        options |= {"class_names": CLASS_NAMES, "steps": 2, "validate_every": 1, "batch_size": 1}
        train(create_pretrained_model(), (pairs[:2], pairs[2:3]), tmp_path / run_name, **options)

    train_model("complete")
    train_model("resumed", on_validation=lambda model, scores: scores["step"] == 1)
    train_model("resumed", resume=True)
    expected, model = (lfzoo.create_model(tmp_path / x / "last") for x in ("complete", "resumed"))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)

    for class_names in (CLASS_NAMES, ["far", "near", "unused"]):
        options = {"class_names": class_names, "steps": 0, "overwrite": True}
        scores = train(model, (pairs[:2], pairs[:2]), tmp_path / "again", **options)
        assert scores["miou"] > 70
        assert lfzoo.create_model(tmp_path / "again").class_names == tuple(class_names)


def test_model_without_adapter_starts_from_rows_under_its_labels(pairs, tmp_path):
    model = create_pretrained_model("pspnet_res101", class_names=["sky", "road", "wall"])
    with torch.no_grad():
        model.classifier.bias.copy_(torch.tensor([0.0, 30, 1]))
    initial_weight = model.classifier.weight.clone()
    train(model, (pairs, None), tmp_path, class_names=CLASS_NAMES, steps=0)
    torch.testing.assert_close(model.classifier.weight, initial_weight[[2, 1]])
    assert model.classifier.bias.tolist() == pytest.approx([1, 30])


def test_initialise_classes_can_be_disabled(pairs, tmp_path):
    model = create_pretrained_model()
    options = {"class_names": CLASS_NAMES, "steps": 0, "initialise_classes": False}
    train(model, (pairs, None), tmp_path, **options)
    assert model.class_adapter is None
    assert json.loads((tmp_path / "run.json").read_text())["learning_rate"] == 1e-3
