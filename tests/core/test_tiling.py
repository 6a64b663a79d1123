import numpy as np
import pytest
import torch

from lfzoo.core.tiling import list_blended_tiles, list_sliding_windows


@pytest.mark.parametrize("seed", range(20))
def test_tile_weights_sum_to_one_and_decay_at_inner_edges(seed):
    rng = np.random.default_rng(seed)
    size, tile_size = tuple(rng.integers(1, 400, 2).tolist()), int(rng.integers(64, 200))
    total = torch.zeros(size)
    for window, row_weights, column_weights in list_blended_tiles(size, tile_size, None):
        weight = row_weights[:, None] * column_weights
        assert max(weight.shape) <= tile_size
        assert window[2].start == 0 or weight[:, 0].max() < 0.05
        total[window] += weight
    torch.testing.assert_close(total, torch.ones(size))


def test_sliding_windows_match_those_of_lf_ienets_authors():
    assert [w[2].start for w in list_sliding_windows((480, 640), 480, 100)] == [0, 100, 160]
    assert [w[2].start for w in list_sliding_windows((432, 623), 432, 100)] == [0, 100, 191]
