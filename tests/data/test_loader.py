"""Datasets in a user's own loop: torch's DataLoader with its default collate."""

import pytest
import torch
from helpers import create_plane, create_small_model, write_views
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from lfzoo import LFZooError
from lfzoo.data import Augmentation, open_dataset
from lfzoo.data.transforms import flip_sample
from lfzoo.ops import Views

FLIPS = Augmentation((24, 24), (1, 1), (-2, -1), colour=False)
ASYMMETRIC_OFFSETS = [(0, 0), (0, 1), (1, 0)]


def write_planes(root, grid=(3, 3), size=(32, 40)):
    """Four equal scenes at disparity 1, labelled by the centre view's red."""
    (root / "classes.txt").write_text("dark\nbright\n")
    lf = create_plane(1, size, grid)
    labels = Image.fromarray((lf[grid[0] // 2, grid[1] // 2, 0] > 128).byte().numpy())
    for index in range(4):
        labels.save(write_views(root / "train" / f"s{index}", lf) / "label.png")
    return root


def assert_consistent_geometry(lf, labels):
    views = Views.from_grid(lf)
    assert torch.equal(labels, (views.centre[:, 0] > 128).long())
    for (du, dv), view in zip(views.offsets, views.pixels.unbind(1), strict=True):
        aligned_view = view.roll((du, dv), (-2, -1))
        assert torch.equal(aligned_view[..., 2:-2, 2:-2], views.centre[..., 2:-2, 2:-2])


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_batches_are_consistent_and_differ_by_worker_and_epoch(start_method, tmp_path):
    scenes = open_dataset(
        write_planes(tmp_path), "train", views=ASYMMETRIC_OFFSETS, transform=FLIPS
    )
    workers = {"num_workers": 2} if start_method == "fork" else {"num_workers": 1}
    loader = DataLoader(
        scenes,
        2,
        multiprocessing_context=start_method,
        persistent_workers=start_method == "spawn",
        **workers,
    )
    batches = [batch for _ in range(3) for batch in loader]
    for lf, labels in batches:
        assert lf.offsets == tuple(ASYMMETRIC_OFFSETS) and lf.pixels.shape == (2, 3, 3, 24, 24)
        assert_consistent_geometry(lf, labels)
    assert len({lf.pixels.numpy().tobytes() for lf, _ in batches}) == 6


@pytest.mark.parametrize(("grid", "variant_count"), [((3, 3), 4), ((1, 2), 2), ((4, 4), 1)])
def test_flips_preserve_all_views_and_the_sign_of_disparity(grid, variant_count, tmp_path):
    full_size_flips = Augmentation((32, 40), (1, 1), (-2, -1), colour=False)
    scenes = open_dataset(write_planes(tmp_path, grid), "train", transform=full_size_flips)
    lf, labels = default_collate([scenes[0] for _ in range(24)])
    assert lf.shape[1:3] == grid and len(lf.unique(dim=0)) == variant_count
    assert_consistent_geometry(lf, labels)


def test_custom_transform_can_flip(tmp_path):
    root = write_planes(tmp_path)
    lf, labels = open_dataset(
        root, views=ASYMMETRIC_OFFSETS, transform=lambda s: flip_sample(s, -1)
    )[0]
    assert torch.equal(labels.flip(-1), open_dataset(root)[0][1])
    assert_consistent_geometry(lf, labels[None])
    with pytest.raises(LFZooError, match=r"must return a lfzoo\.data\.Sample"):
        open_dataset(root, transform=lambda s: s.views)[0]


def test_collate_rejects_different_sizes():
    with pytest.raises(LFZooError, match=r"one size.*Augmentation"):
        default_collate([Views.from_grid(create_plane(0, (8, n), (1, 1))[None]) for n in (8, 9)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_custom_training_loop_computes_gradients(device, tmp_path):
    model = create_small_model("lf_prism_vits", num_classes=2).to(device).train()
    scenes = open_dataset(write_planes(tmp_path), "train", views=model.views, transform=FLIPS)
    lf, labels = next(iter(DataLoader(scenes, 4, pin_memory=device == "cuda")))
    assert lf.to(device).device.type == device and len(lf) == 4
    model(lf.to(device), labels=labels.to(device)).backward()
    assert any(p.grad is not None and p.grad.any() for p in model.parameters())


@pytest.mark.filterwarnings("error:Trying to infer")
def test_lightning_moves_and_counts_a_batch(tmp_path):
    pytest.importorskip("lightning")
    from lightning.fabric.utilities import move_data_to_device
    from lightning.pytorch.utilities.data import extract_batch_size

    batch = next(
        iter(DataLoader(open_dataset(write_planes(tmp_path), views=ASYMMETRIC_OFFSETS), 4))
    )
    assert extract_batch_size(batch) == 4
    lf, labels = move_data_to_device(batch, "meta")
    assert lf.pixels.is_meta and labels.is_meta and lf.offsets == tuple(ASYMMETRIC_OFFSETS)
