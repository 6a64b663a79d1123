import functools
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from lfzoo.ops.disparity.learned import WEIGHTS_PATH, get_network
from lfzoo.rebuild.disparity import batches, recipe
from lfzoo.rebuild.disparity.streets import STREET_OFFSETS, WINDOW_SIZE


def write_blank_street(directory, street_count):
    directory.mkdir(parents=True, exist_ok=True)
    pixels = torch.zeros(1, len(STREET_OFFSETS), 3, *WINDOW_SIZE, dtype=torch.uint8)
    tensors = {"pixels": pixels, "disparity": torch.zeros(1, *WINDOW_SIZE)}
    save_file(tensors, directory / "0.safetensors")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_rebuild_trains_weights_with_the_shipped_layout(tmp_path, monkeypatch, device):
    monkeypatch.setattr(recipe, "render_streets", write_blank_street)
    train_on_tiny_batches = functools.partial(recipe.train_network, batch_shapes=[(1, 24)])
    monkeypatch.setattr(recipe, "train_network", train_on_tiny_batches)
    scale = 1.5 / recipe.STEP_COUNT
    actual = load_file(recipe.rebuild_disparity_weights(tmp_path, scale, device))
    expected = load_file(WEIGHTS_PATH)
    assert {k: (v.shape, v.dtype) for k, v in actual.items()} == {
        k: (v.shape, v.dtype) for k, v in expected.items()
    }
    with recipe.fork_seeded_rng(0):
        initial = recipe.DisparityNetwork().state_dict()
    assert not any(torch.equal(actual[name], initial[name].half()) for name in initial)


def test_loss_is_lowest_for_the_true_disparity():
    torch.manual_seed(0)
    device = torch.device("cpu")
    views, disparity = batches.render_batch(Random(0), STREET_OFFSETS, 2, 48, device)
    predictions = list(get_network(device)(views, views.offsets, 0, final_pass_count=1))
    losses = [recipe.compute_loss(predictions, disparity + error) for error in (0, -0.3, 0.3)]
    assert losses[0] < min(losses[1:])
