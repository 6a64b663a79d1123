import numpy as np
import pytest
import torch
from helpers import create_small_model
from torch.optim.lr_scheduler import CosineAnnealingLR

import lfzoo.factory  # noqa: F401  (registers the families' recipes)
from lfzoo.core.recipes import RECIPES, Epochs, Optimiser, Poly, Recipe, find_recipe


def test_lf_ienet_schedule_matches_published_formula():
    learning_rates = RECIPES["lf_ienet_syn"].rates(80)
    assert learning_rates[0] == pytest.approx(0.01)
    assert learning_rates[40] == pytest.approx((0.01 - 1e-5) * 0.5**0.9 + 1e-5)


def test_default_schedule_warms_up_and_decays():
    learning_rates = Recipe().rates(500)
    assert learning_rates[0] == pytest.approx(2e-3 / 25)
    expected = [2e-3 * (1 - step / 500) ** 0.9 for step in range(24, 500)]
    assert learning_rates[24:] == pytest.approx(expected)


def test_decay_can_start_after_warm_up():
    recipe = Recipe(Epochs(500), 8, 1.0, schedule=Poly(0.9, 0, 10 / 500, 0.1, 491 / 500))
    learning_rates = recipe.rates(recipe.in_steps(recipe.steps, scenes=20))
    assert len(learning_rates) == 1000
    assert learning_rates[:21:10] == pytest.approx([0.1, 0.55, 1])
    assert learning_rates[999] == pytest.approx((1 - 979 / 982) ** 0.9)
    assert Epochs(900, drop_last=False).steps(172, 9) == 18_000


def test_schedule_accepts_torch_scheduler():
    learning_rates = Recipe(learning_rate=1.0, schedule=CosineAnnealingLR).rates(4)
    assert learning_rates == pytest.approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_optimiser_groups_parameters_by_learning_rate_and_decay():
    model = create_small_model("pspnet_res101", freeze_backbone=False)
    settings = {
        parameter: (group["lr"], group["weight_decay"])
        for group in Optimiser(fixed=("classifier.b*",))(model, 1.0).param_groups
        for parameter in group["params"]
    }
    assert settings[model.classifier.weight] == (1.0, 0.02)
    assert model.classifier.bias not in settings
    assert {settings[p] for p in model.backbone.parameters()} == {(0.1, 0.02), (0.1, 0.0)}
    sgd = RECIPES["lfrsnet_syn"].optimiser(model, 0.5)
    assert isinstance(sgd, torch.optim.SGD)
    (group,) = sgd.param_groups
    assert (group["lr"], group["weight_decay"], group["momentum"]) == (0.5, 5e-4, 0.9)


def test_fit_crop_limits_crop_to_smallest_scene():
    assert Recipe(crop=(480, 640)).crop_size((432, 700)) == (432, 640)
    assert Recipe(crop=(480, 640), fit_crop=False).crop_size((432, 623)) == (480, 640)


def test_numpy_and_torch_scalars_become_python_numbers():
    recipe = Recipe(Epochs(np.int64(2)), torch.tensor(3), np.float32(0.5), crop=np.array([4, 6]))
    values = (recipe.steps.count, recipe.batch_size, recipe.learning_rate, *recipe.crop)
    assert values == (2, 3, 0.5, 4, 6)
    assert {type(value) for value in values} == {int, float}


def test_errors_name_invalid_value():
    with pytest.raises(ValueError, match=r"one of default, .*lf_ienet_syn.*got 'fast'"):
        find_recipe("fast")
    with pytest.raises(TypeError, match="closest are learning_rate"):
        Recipe().changed(learningrate=1)
    with pytest.raises(ValueError, match="got crop=0"):
        Recipe(crop=(4, 0))
