"""The tests that every model passes. A test file imports them and defines the fixture `name`."""

import copy
import traceback
from functools import cache

import numpy as np
import pytest
import torch
from helpers import create_plane, create_small_model
from torch.utils._python_dispatch import TorchDispatchMode

import lfzoo
from lfzoo.ops import Views

# Limits for `compute_relative_error` under bfloat16 autocast on a CPU, by name prefix. A constant
# output has an error of 1. Each comment is the largest error measured among the family's models.
BFLOAT16_TOLERANCES = {
    "cmnext": 0.045,  # 0.022
    "lf_ienet": 0.5,  # 0.365; this family's `predict` uses float16 instead
    "lf_prism": 0.04,  # 0.018
    "lfrsnet": 0.03,  # 0.015
    "oafuser": 0.04,  # 0.020
    "ocr": 0.25,  # 0.134
    "pspnet": 0.07,  # 0.036
}
DEFAULT_BFLOAT16_TOLERANCE = 0.05


def create_inputs(size=(37, 45)):
    """Return a batch of one light field, its disparity and random labels."""
    return create_plane(1, size)[None], torch.ones(1, *size), torch.randint(14, (1, *size))


def create_calibrated_model(name):
    """Create a small model whose output varies over the image, so that errors are detectable.

    Its batch norms have data statistics, and its logits have mean 0 and standard deviation 2.
    """
    return copy.deepcopy(_calibrate_model(name))


@cache
@torch.no_grad()
def _calibrate_model(name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = create_small_model(name, freeze_backbone=False)
        lf, disparity, _ = create_inputs()
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.momentum = 0.9
        model(torch.cat([lf, create_plane(1, (37, 45), seed=1)[None]]), disparity.expand(2, -1, -1))
    logits = model.eval()(lf, disparity)[0].flatten(1)
    gain = 2 / logits.std(1).mean()
    model.classifier.bias.sub_(logits.mean(1)).mul_(gain)
    model.classifier.weight.mul_(gain)
    return model


def compute_relative_error(actual_probabilities, expected_probabilities):
    """Return the mean error of probabilities `[C, H, W]`, divided by their spatial variation."""
    class_means = expected_probabilities.mean((1, 2), keepdim=True)
    variation = (expected_probabilities - class_means).abs().mean()
    assert variation > 0.01
    return float((actual_probabilities - expected_probabilities).abs().mean() / variation)


def assert_probabilities_close(actual_probabilities, expected_probabilities, max_relative_error):
    assert compute_relative_error(actual_probabilities, expected_probabilities) < max_relative_error


def assert_matches_reference(tensor, reference_array):
    """Compare with an output of the authors' program."""
    np.testing.assert_allclose(tensor.cpu().numpy(), reference_array, atol=2e-4, rtol=0)


def get_bfloat16_tolerance(name):
    prefixes = [prefix for prefix in BFLOAT16_TOLERANCES if name.startswith(prefix)]
    return BFLOAT16_TOLERANCES[max(prefixes, key=len)] if prefixes else DEFAULT_BFLOAT16_TOLERANCE


class RejectHostCopies(TorchDispatchMode):
    """Fails on a tensor made from Python values, or copied between devices.

    `get_constant` is exempt, because on CUDA it uploads each value only once.
    """

    def __torch_dispatch__(self, aten_operator, tensor_types, args=(), kwargs=None):
        output = aten_operator(*args, **(kwargs or {}))
        is_literal = aten_operator is torch.ops.aten.lift_fresh.default
        is_copy = aten_operator is torch.ops.aten._to_copy.default
        if is_literal or (is_copy and output.device != args[0].device):
            assert any(frame.name == "get_constant" for frame in traceback.extract_stack())
        return output


class Network(torch.nn.Module):
    """A model's `compute` for all passes, as a module with tensor inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model.prepared()
        self.request = lfzoo.Request(passes=list(range(len(model.training_views))))

    def forward(self, pixels, disparity):
        views = Views(pixels, self.model.views)
        return torch.stack(self.model.compute(views, disparity, self.request).logits)


@torch.no_grad()
def test_returns_logits_at_any_size_and_predict_matches_forward(name):
    model = create_calibrated_model(name)
    logits = model(create_plane(1, (5, 9))[None])
    assert logits.shape == (1, 14, 5, 9) and logits.isfinite().all()
    lf, disparity, _ = create_inputs()
    logits = model(torch.cat([lf, lf.flip(-3)]) / 255, disparity.expand(2, -1, -1))
    assert logits.shape == (2, 14, 37, 45)
    result = model.predict(lf[0], disparity=disparity[0], precision="float32")
    assert_probabilities_close(result.probabilities, logits[0].softmax(0), 0.002)


def test_trains_on_one_sample_and_every_trainable_parameter_gets_a_gradient(name):
    model = create_small_model(name)
    lf, disparity, labels = create_inputs((48, 56))
    labels[:, :5] = 255
    loss = model(lf, disparity, labels=labels)
    assert loss.ndim == 0 and loss.isfinite()
    loss.backward()
    gradients = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
    assert not [key for key, gradient in gradients.items() if gradient is None]
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    # A narrow ReLU can be inactive, and a zero-initialised norm blocks its branch's gradients.
    assert sum(bool(gradient.any()) for gradient in gradients.values()) > 0.6 * len(gradients)


@torch.no_grad()
def test_saves_loads_and_resets_only_the_classifiers(name, tmp_path):
    model = create_calibrated_model(name)
    lf, disparity, _ = create_inputs()
    model.save_pretrained(tmp_path)
    loaded = lfzoo.create_model(f"local-dir:{tmp_path}")
    assert torch.equal(loaded(lf, disparity), model(lf, disparity))

    resized = lfzoo.create_model(f"local-dir:{tmp_path}", num_classes=3)
    logits, aux = resized(lf, disparity, return_aux=True)
    assert {x.shape for x in (logits, *aux.values())} == {(1, 3, 37, 45)}
    state = resized.state_dict()
    for key, original in model.state_dict().items():
        assert torch.equal(state[key], original) or (len(original), len(state[key])) == (14, 3), key
    assert resized.forward_features(lf, disparity).shape[1] == resized.classifier.in_channels


def test_runs_under_autocast_and_with_float16_weights(name):
    model = create_calibrated_model(name)
    lf, disparity, labels = create_inputs()
    with torch.no_grad():
        expected = model(lf, disparity)[0].softmax(0)
        with torch.autocast("cpu", torch.bfloat16):
            actual = model(lf, disparity)[0].softmax(0)
        assert_probabilities_close(actual, expected, get_bfloat16_tolerance(name))
        if model.lower_precision == "float16":
            with torch.autocast("cpu", torch.float16):
                actual = model(lf, disparity)[0].softmax(0)
            # float16 has three more mantissa bits, so its error is about eight times smaller.
            assert_probabilities_close(actual, expected, get_bfloat16_tolerance(name) / 4)
        half_model = copy.deepcopy(model).half()
        result = half_model.predict(lf[0], disparity=disparity[0], precision="fp32")
        assert_probabilities_close(result.probabilities, expected, 0.1)
    with torch.autocast("cpu", torch.bfloat16):
        model.train()(lf, disparity, labels=labels).backward()
    assert model.classifier.weight.grad.isfinite().all() and model.classifier.weight.grad.any()


@torch.no_grad()
def test_reads_its_views_and_no_others(name):
    model = create_calibrated_model(name)
    lf, disparity, _ = create_inputs()
    expected = model(Views.from_grid(lf).among(model.views), disparity)
    assert torch.equal(model(lf, disparity), expected)
    side_offsets = sorted(set(model.views) - {(0, 0)})
    for du, dv in side_offsets[:1] + side_offsets[-1:]:
        modified = lf.clone()
        modified[0, 4 + du, 4 + dv] = 255 - modified[0, 4 + du, 4 + dv]
        assert not torch.equal(model(modified, disparity), expected), (du, dv)


def test_training_never_reads_a_value_on_the_host(name):
    """The meta device has no values, so reading one raises, as does mixing in a CPU tensor."""
    model = create_calibrated_model(name).to("meta")
    lf, disparity, labels = (tensor.to("meta") for tensor in create_inputs())
    assert model(lf, disparity if model.needs_disparity else None, labels=labels).is_meta


@torch.no_grad()
def test_network_compiles_exports_and_uses_no_host_tensor(name):
    network = Network(create_calibrated_model(name))
    lf, disparity, _ = create_inputs()
    inputs = (Views.from_grid(lf).take(network.model.views), disparity)
    with RejectHostCopies():
        expected = network(*inputs)

    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), expected, atol=2e-3, rtol=0)
    exported = torch.export.export(network, inputs).module()
    torch.testing.assert_close(exported(*inputs), expected, atol=2e-3, rtol=0)

    network = Network(create_calibrated_model(name).to("meta"))
    inputs = [tensor.to("meta") for tensor in inputs]
    with RejectHostCopies():
        network(*inputs)


@pytest.mark.cuda
def test_cuda_matches_the_cpu(name):
    model = create_calibrated_model(name)
    lf, disparity, labels = create_inputs()
    options = {"disparity": disparity[0], "stacks": min(2, len(model.training_views))}
    expected = model.predict(lf[0], precision="float32", **options).probabilities
    model.cuda()
    for precision, tolerance in (("float32", 0.005), ("float16", 0.15)):
        result = model.predict(lf[0], precision=precision, **options)
        assert_probabilities_close(result.probabilities, expected, tolerance)
    result = copy.deepcopy(model).half().predict(lf[0], **options)
    assert_probabilities_close(result.probabilities, expected, 0.15)

    lf, disparity, labels = (tensor.cuda() for tensor in (lf / 255, disparity, labels))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            loss = model.train()(lf, disparity, labels=labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    loss.backward()
    assert loss.isfinite()


@pytest.mark.slow
def test_full_size_model_trains_and_predicts(name):
    model = lfzoo.create_model(name)
    lf, disparity, labels = create_inputs((65, 83))
    model(lf, disparity, labels=labels).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert model.predict(lf[0]).labels.shape == (65, 83)
