import pytest
import torch

from lfzoo.training.feature_cache import FeatureCache


def create_cache(directory):
    computed_indices = []

    def compute_features(index):
        computed_indices.append(index)
        values = torch.arange(6.0 * (index + 1)).view(2, -1)
        return {"values": values, "transposed": values.T, "small": values.to(torch.float8_e4m3fn)}

    return FeatureCache(compute_features, directory), computed_indices


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_cache_computes_each_entry_once(is_on_disk, tmp_path):
    cache, computed_indices = create_cache(tmp_path / "features" if is_on_disk else None)
    cache.fill(range(2))
    for index in (1, 3, 3):
        expected = torch.arange(6.0 * (index + 1)).view(2, -1)
        assert torch.equal(cache[index]["transposed"], expected.T)
        assert cache[index]["small"].dtype == torch.float8_e4m3fn
    assert computed_indices == [0, 1, 3]


def test_directory_outlives_the_cache(tmp_path):
    create_cache(tmp_path)[0].fill(range(2))
    cache, computed_indices = create_cache(tmp_path)
    cache.fill(range(3))
    assert computed_indices == [2]


def test_evicted_entries_are_recomputed():
    cache, computed_indices = create_cache(None)
    cache.fill(range(3))
    cache.evict_below(1)
    cache.fill(range(3))
    assert computed_indices == [0, 1, 2, 0]
