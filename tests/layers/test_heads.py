"""The context modules."""

import pytest
import torch
import torch.nn.functional as F

from lfzoo.layers.heads import compute_adaptive_mean


@pytest.mark.parametrize("size", [(7, 5), (2, 13), (12, 18)])
def test_adaptive_mean_matches_adaptive_pooling(size):
    features = torch.randn(2, 3, *size)
    for bin_count in (1, 2, 3, 6):
        expected = F.adaptive_avg_pool2d(features, bin_count)
        torch.testing.assert_close(compute_adaptive_mean(features, bin_count), expected)
