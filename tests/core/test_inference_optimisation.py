"""A prepared copy computes what the model does, whatever a user has done to its layers."""

import copy

import pytest
import torch
from helpers import create_plane
from model_suite import assert_probabilities_close, create_calibrated_model
from torch import nn

from lfzoo.core.inference_optimisation import prepare_for_inference
from lfzoo.models.lf_ienet.joins import Join

LF = create_plane(1, (37, 45))
DISPARITY = torch.ones(37, 45)


def assert_predict_matches_forward(model):
    with torch.no_grad():
        expected = model(LF[None], DISPARITY[None], choices=[0])[0].softmax(0)
    actual = model.predict(LF, disparity=DISPARITY, stacks=1, precision="float32").probabilities
    assert_probabilities_close(actual, expected, 0.002)


@pytest.fixture(scope="module")
def original_model():
    return create_calibrated_model("lf_ienet1_hr48")


@pytest.fixture
def model(original_model):
    return copy.deepcopy(original_model)


def test_folds_every_batch_norm_and_preserves_the_original(model):
    layers, state = repr(model.train()), copy.deepcopy(model.state_dict())
    prepared = model.prepared()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in prepared.modules())
    assert not any(module.training for module in prepared.modules())
    assert repr(model) == layers and all(module.training for module in model.implicit.modules())
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert prepared.prepared() is prepared


def test_predict_follows_weights_that_change_between_calls(model):
    assert_predict_matches_forward(model)
    model.join.bn.weight.data.neg_()
    assert_predict_matches_forward(model)


@pytest.mark.parametrize("path", ["join", "implicit.join", "explicit.fuse.0"])
def test_replaced_norm_and_activation_are_run(model, path):
    block = model.get_submodule(path)
    block.bn, block.act = nn.GroupNorm(2, block.conv.out_channels), nn.GELU()
    assert_predict_matches_forward(model)


@pytest.mark.parametrize("path", ["join.bn", "join.conv", "backbone.net.bn1", "implicit.attention"])
def test_hook_receives_and_changes_the_same_values_as_in_forward(model, path):
    outputs = []
    model.get_submodule(path).register_forward_hook(
        lambda _, __, output: outputs.append(output.clone()) or output / 2
    )
    assert_predict_matches_forward(model)
    torch.testing.assert_close(outputs[-1], outputs[len(outputs) // 2 - 1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_join_at_the_smaller_maps_size_is_exact(seed):
    torch.manual_seed(seed)
    large_size, small_size = torch.randint(1, 20, (2, 2)).tolist()
    join = Join(4, 2).eval()
    inputs = torch.randn(1, 4, *large_size), torch.randn(3, 4, *small_size)
    join.bn.running_mean.normal_()
    actual = prepare_for_inference(join)(*inputs)
    torch.testing.assert_close(actual, join(*inputs), atol=1e-5, rtol=0)


@torch.no_grad()
def test_precast_weights_are_used_only_under_their_autocast_dtype():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.Linear(6, 5))
    prepared, x = prepare_for_inference(model, torch.bfloat16), torch.randn(1, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(prepared(x), model(x), atol=0.01, rtol=0)
        prepared[1].precast_weight.zero_()
        assert (prepared(x) == prepared[1].precast_bias).all()
    torch.testing.assert_close(prepared(x), model(x))
    assert [type(layer) for layer in model] == [nn.Conv2d, nn.Linear] and not [*model.buffers()]
