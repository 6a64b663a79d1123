"""Winograd's algorithm matches the direct convolution."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lfzoo.core.inference_optimisation import prepare_for_inference
from lfzoo.layers.blocks import ConvNormAct
from lfzoo.layers.winograd import convolve_winograd
from lfzoo.models.lf_ienet.joins import Join


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (5, 3), (14, 23), (43, 7001)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_matches_the_direct_convolution_at_any_size(size, has_bias):
    x = torch.randn(2, 7, *size)  # the largest size needs two chunks of rows
    weight = torch.randn(5, 7, 3, 3) / 8
    bias = torch.randn(5) if has_bias else None
    expected = F.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(convolve_winograd(x, weight, bias), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("input_count", [1, 2])
@torch.no_grad()
def test_prepared_wide_layer_has_the_same_output_with_under_half_the_flops(input_count):
    layer = (ConvNormAct(256, 256, 3) if input_count == 1 else Join(256, 2)).eval()
    layer.bn.running_mean.normal_()
    inputs = torch.randn(input_count, 1, 256, 45, 47)
    prepared = prepare_for_inference(layer)
    with FlopCounterMode(display=False) as direct_counter:
        expected = layer(*inputs)
    with FlopCounterMode(display=False) as winograd_counter:
        actual = prepared(*inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert winograd_counter.get_total_flops() < direct_counter.get_total_flops() / 2


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
)
@torch.no_grad()
def test_prepared_layer_preserves_the_options_of_a_replaced_convolution(options):
    layer = ConvNormAct(256, 256, 3).eval()
    layer.conv = nn.Conv2d(256, 256, 3, padding=1, **options)
    x = torch.randn(1, 256, 6, 7)
    torch.testing.assert_close(prepare_for_inference(layer)(x), layer(x))
