import pytest
import torch
import torch.nn.functional as F
from helpers import create_plane

from lfzoo import LFZooError
from lfzoo.data import Augmentation, Sample, render_camouflage
from lfzoo.ops import Views, warp
from lfzoo.ops.image import blur_3x3


def compute_warp_error(views, disparity, mask):
    pixels = views.pixels / 255
    warped = warp(pixels, disparity[None], views.offsets)
    return (warped - pixels[:, views.offsets.index((0, 0)), None])[..., mask].abs().mean()


def find_interior_pixels(labels, margin):
    """Return the pixels that are more than `margin` from any edge or border."""
    padded = F.pad(labels[None].float(), [margin] * 4, value=255)
    highest, lowest = (sign * F.max_pool2d(sign * padded, 2 * margin + 1, 1)[0] for sign in (1, -1))
    return (highest == lowest) & (labels != 255)


def augment_plane(seed, **options):
    lf = create_plane(2, (72, 88), (3, 3), seed)
    sample = Sample(
        Views.from_grid(lf[None]), (lf[1, 1, 0] > 128).long(), torch.full((72, 88), 2.0)
    )
    return Augmentation((64, 80), (0.5, 2.0), (-2, -1), **options)(sample, seed)


@pytest.mark.parametrize("seed", range(30))
def test_warping_by_the_augmented_disparity_reproduces_the_centre_view(seed):
    sample = augment_plane(seed)
    assert sample.labels.shape == sample.views.size == (64, 80)
    mask = find_interior_pixels(sample.labels.where(sample.labels == 255, 0), 6)
    error = compute_warp_error(sample.views, sample.disparity, mask)
    assert error < 0.3 * compute_warp_error(sample.views, sample.disparity * 0, mask)


@pytest.mark.parametrize("seed", range(10))
def test_labels_stay_aligned_with_the_image(seed):
    sample = augment_plane(seed, colour=False)
    is_labelled = sample.labels != 255
    assert ((sample.views.centre[0, 0] > 128) == sample.labels)[is_labelled].float().mean() > 0.9


def test_flip_reverses_the_grid_only_with_flip_grid():
    flipped, unchanged = (
        {augment_plane(seed, flip_grid=flip_grid).views.offsets for seed in range(20)}
        for flip_grid in (True, False)
    )
    assert (len(flipped), len(unchanged)) == (4, 1)


def find_changed_views(seed, **options):
    """For each of three equal views, whether it differs from the original, and from the first."""
    views = Views.from_grid(create_plane(0, (16, 16), (1, 3))[None])
    augmentation = Augmentation((16, 16), (1, 1), (), **options)
    pixels = augmentation(Sample(views, torch.zeros(16, 16, dtype=torch.long)), seed).views.pixels[
        0
    ]
    return [(pixels != other).flatten(1).any(1).tolist() for other in (views.pixels[0], pixels[0])]


def test_colour_change_is_identical_in_all_views_or_custom():
    def clear_one_view(views, seed):
        return views.map(lambda pixels: pixels.index_fill(1, torch.tensor(seed), 0))

    assert find_changed_views(1) == [[True] * 3, [False] * 3]
    assert find_changed_views(1, colour=clear_one_view)[0] == [False, True, False]


def test_scale_step_short_side_and_centred_padding():
    sample = Sample(
        Views.from_grid(create_plane(0, (10, 20), (1, 1))[None]), torch.zeros(10, 20).long()
    )
    augment = Augmentation(
        (40, 80), (0.5, 1.5), short_side=20, scale_step=0.5, pad_colour=(0, 0, 0), pad_centred=True
    )
    boxes = set()
    for result in (augment(sample, seed) for seed in range(20)):
        is_labelled = (result.labels == 0).nonzero()
        boxes.add((*is_labelled[0].tolist(), *is_labelled[-1].tolist()))
        assert not result.views.pixels[..., result.labels == 255].any()
    assert boxes == {(15, 30, 24, 49), (10, 20, 29, 59), (5, 10, 34, 69)}


@pytest.mark.parametrize(
    "options", [{"size": 448}, {"scales": (2, 1)}, {"flip_axes": (0,)}, {"colour": "all"}]
)
def test_error_names_the_invalid_option(options):
    with pytest.raises(LFZooError, match=f"{next(iter(options))} must be"):
        Augmentation(**{"size": (8, 8), **options})


@pytest.mark.parametrize("seed", range(3))
def test_simulated_disparity_matches_the_views(seed, street):
    for scene in (street, render_camouflage(seed)):
        # Blurred, since resampling would otherwise dominate the error in these sharp scenes.
        views = Views.from_grid(scene.lf[None]).map(
            lambda pixels: blur_3x3(pixels[0].float(), 0.25)[None]
        )
        mask = find_interior_pixels(scene.labels, 4)
        assert compute_warp_error(views, scene.disparity, mask) < 0.7 * compute_warp_error(
            views, -scene.disparity, mask
        )
