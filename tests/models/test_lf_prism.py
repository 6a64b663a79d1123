"""LF-Prism's plane sweep, guide and cues, on scenes with known answers."""

import pytest
import torch
from helpers import create_plane, create_small_model

import lfzoo
from lfzoo.models.lf_prism import matching
from lfzoo.models.lf_prism.cues import compute_geometry_cues
from lfzoo.models.lf_prism.guide import Guide, LayerCompositor
from lfzoo.models.lf_prism.model import LFPrism
from lfzoo.ops import Views
from lfzoo.ops.views import list_star_offsets
from lfzoo.weights.tags import TAGS

SIZE = (64, 80)
INTERIOR = (..., slice(16, -16), slice(16, -16))


def select_views(lf, offsets=None):
    return Views.from_grid(lf[None]).among(offsets or list_star_offsets([1, 2, 3, 4]))


def find_best_planes(views, surface_disparity):
    circle = matching.build_circle(views, torch.full((1, *SIZE), surface_disparity), SIZE)
    costs = matching.compute_matching_costs(circle)[0][INTERIOR].mean((1, 2))
    count = len(matching.PLANES)
    view_costs, pair_costs = costs[:count], costs[count + 1 : 2 * count + 1]
    return [matching.PLANES[view_costs.argmin()], matching.PLANES[pair_costs.argmin()]]


@pytest.mark.parametrize("surface_disparity", [0.25, 1.0, 1.125, 2.0])
@pytest.mark.parametrize(
    "offsets", [None, [(0, 0), (4, 4), (-4, 4), (4, -4), (-4, -4)], [(0, 0), (0, -4)]]
)
def test_true_plane_has_the_lowest_cost(surface_disparity, offsets):
    views = select_views(create_plane(1, SIZE), offsets)
    assert find_best_planes(views, surface_disparity) == [4 * (1 - surface_disparity)] * 2


def test_dark_and_black_views_do_not_change_the_best_plane():
    lf = create_plane(1, SIZE)
    lf[0, 0], lf[4, 8], lf[0, 4] = 0, lf[4, 8] // 2, lf[0, 4] // 2
    assert matching.build_circle(select_views(lf), torch.ones(1, *SIZE), SIZE).usable.sum() == 7
    assert find_best_planes(select_views(lf), 0.5) == [2, 2]


def test_each_scene_of_a_batch_gets_nearer_views_for_a_larger_disparity_step():
    disparity = torch.zeros(3, *SIZE)
    disparity[..., 40:] = torch.tensor([1.0, 4.0, 12.0])[:, None, None]
    lf = torch.stack([create_plane(1, SIZE, seed=seed) for seed in range(3)])
    circle = matching.build_circle(Views.from_grid(lf), disparity, SIZE)
    assert circle.radius.flatten().tolist() == [4, 2, 1]
    assert torch.equal(circle.pixels[:, 1], lf[[0, 1, 2], 4, [8, 6, 5]])


def test_costs_do_not_depend_on_the_strip_height(monkeypatch):
    circle = matching.build_circle(select_views(create_plane(1, SIZE)), torch.ones(1, *SIZE), SIZE)
    expected = matching.compute_matching_costs(circle)
    monkeypatch.setattr(matching, "_CPU_STRIP_HEIGHT", SIZE[0])
    torch.testing.assert_close(matching.compute_matching_costs(circle), expected)


def test_pixel_mixes_the_cells_around_it():
    maps = Guide()(torch.rand(1, 3, 40, 48), torch.zeros(1, matching.COST_CHANNELS, 40, 48))
    layers = torch.zeros(1, 2, 5, 6)
    layers[..., 3:] = 1
    mixture = LayerCompositor(4, 1)(layers, maps["weights"], maps["detail"] * 0)[0, 0]
    assert (mixture[:, :16] == 0).all() and (mixture[:, 32:] > 0.999).all()
    assert mixture[:, 24].mean() > 0.5 > mixture[:, 23].mean() > 0


@pytest.mark.parametrize(
    ("size", "expected_size"), [((240, 320), (240, 320)), ((37, 45), (80, 96))]
)
def test_guide_runs_at_the_images_size_where_possible(size, expected_size):
    model = create_small_model("lf_prism_vits", patches=300)
    assert model.forward_features(torch.rand(1, 1, 1, 3, *size)).shape[2:] == expected_size


def test_constructor_builds_the_same_layers_as_create_model():
    expected = create_small_model("lf_prism_vits").state_dict().keys()
    assert LFPrism("test_vit", width=16).state_dict().keys() == expected
    assert "guide.nearness" in expected


def test_pretrained_backbone_includes_the_guide_of_every_street2_tag():
    guide = lfzoo.create_model("lf_prism_vits", pretrained_backbone=True, num_classes=3).guide
    assert not any(parameter.requires_grad for parameter in guide.parameters())
    for name in lfzoo.list_pretrained("lf_prism*.street2"):
        state = TAGS[name].source.read().state
        for key, tensor in guide.state_dict().items():
            assert torch.equal(tensor, state[f"guide.{key}"].float())


@pytest.mark.parametrize("backbone", ["convnext_atto", "test_vit"])
def test_gradients_reach_an_unfrozen_guide_and_backbone(backbone):
    model = create_small_model(
        "lf_prism_vits", backbone=backbone, freeze_backbone=False, freeze_guide=False
    )
    model(create_plane(1)[None], labels=torch.zeros(1, 48, 64).long()).backward()
    names = {name for name, parameter in model.named_parameters() if parameter.grad is None}
    assert names == {"guide.planes.weight", "guide.planes.bias"}
    assert not any(model.get_parameter(name).requires_grad for name in names)


def test_cues_are_invariant_to_the_sign_of_disparity(street):
    cues = compute_geometry_cues(select_views(street.lf), street.disparity[None])
    reversed_cues = compute_geometry_cues(
        select_views(street.lf.flip(0, 1)), -street.disparity[None]
    )
    reversed_cues[:, 0] *= -1
    assert (cues - reversed_cues).abs().mean() < 1e-3 < cues[:, 2:].std()
