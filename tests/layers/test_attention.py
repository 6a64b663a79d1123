"""Single-head attention between feature maps."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile

from lfzoo.layers.attention import Attention


@pytest.mark.parametrize("is_training", [False, True])
def test_attention_is_exact_and_never_allocates_the_score_matrix(is_training):
    queries = torch.randn(1, 8, 50, 60)
    keys = torch.randn(1, 9000, 8)
    values = torch.randn(1, 9000, 16)
    attention = Attention() if is_training else Attention().for_inference()
    with profile(profile_memory=True) as profiler, torch.set_grad_enabled(is_training):
        actual = attention(queries, keys, values)
    assert max(event.cpu_memory_usage for event in profiler.events()) < 3000 * 9000
    expected = (queries.flatten(2).mT[:, ::7] @ keys.mT).softmax(2) @ values
    torch.testing.assert_close(actual.flatten(2).mT[:, ::7], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("value_width", [3, 4, 8, 9])
@pytest.mark.parametrize("is_prepared", [False, True])
@torch.no_grad()
def test_attention_applies_the_key_mask_at_any_value_width(value_width, is_prepared):
    queries = torch.randn(2, 4, 3, 5)
    keys = torch.randn(2, 20, 4)
    values = torch.randn(2, 20, value_width)
    mask = torch.rand(2, 20) < 0.5
    attention = Attention().for_inference() if is_prepared else Attention()
    scores = (queries.flatten(2).mT @ keys.mT).masked_fill(~mask[:, None], -torch.inf)
    actual = attention(queries, keys, values, mask)
    torch.testing.assert_close(actual.flatten(2).mT, scores.softmax(2) @ values)


def test_wide_values_are_split_into_heads_that_the_flash_kernels_accept():
    with profile(record_shapes=True) as profiler, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        Attention()(torch.randn(1, 256, 2, 3), torch.randn(1, 9, 256), torch.randn(1, 9, 512))
    (event,) = [e for e in profiler.events() if e.name == "aten::scaled_dot_product_attention"]
    assert event.input_shapes[:3] == [[1, 2, 6, 256], [1, 2, 9, 256], [1, 2, 9, 256]]


def test_scores_beyond_the_range_of_float16_do_not_overflow():
    queries = torch.full((1, 64, 2, 2), 200.0).half()
    keys = torch.full((1, 5, 64), 200.0).half()
    assert (Attention()(queries, keys, torch.ones(1, 5, 128).half()) == 1).all()
