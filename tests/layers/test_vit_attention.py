"""Blockwise attention matches the fused kernel."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import Attention

from lfzoo.layers.vit_attention import BlockwiseAttention, attend_in_blocks


@pytest.mark.parametrize("shape", [(1, 1, 1, 8), (2, 3, 40, 16), (2, 2, 1100, 8)])
def test_blocks_match_the_fused_kernel(shape):
    queries, keys, values = torch.randn(3, *shape) * 2 + 1
    expected = F.scaled_dot_product_attention(queries, keys, values)
    torch.testing.assert_close(attend_in_blocks(queries, keys, values), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": torch.eye(30).bool()}])
@torch.no_grad()
def test_wrapper_matches_the_timm_layer(options):
    layer = Attention(32, 2).bfloat16()
    tokens = torch.randn(2, 30, 32).bfloat16() * 3
    assert BlockwiseAttention.supports_layer(layer)
    actual = BlockwiseAttention(layer)(tokens, **options)
    torch.testing.assert_close(actual, layer(tokens, **options), atol=0.04, rtol=0)


def test_layer_with_qk_norm_is_unsupported():
    assert not BlockwiseAttention.supports_layer(
        Attention(32, 2, qk_norm=True, norm_layer=torch.nn.LayerNorm)
    )
