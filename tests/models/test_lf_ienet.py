"""Behaviour specific to LF-IENet and LF-IENet++."""

import pytest
import torch
from helpers import create_plane, create_small_model

from lfzoo.ops import Views


def record_batch_sizes(module):
    batch_sizes = []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


@pytest.mark.parametrize(
    ("is_training", "expected_sizes"), [(False, [1, 24]), (True, [1, 1, 1, 1])]
)
@torch.no_grad()
def test_backbone_batches_the_reference_views_only_in_eval_mode(is_training, expected_sizes):
    model = create_small_model("lf_ienet3_res50").train(is_training)
    batch_sizes = record_batch_sizes(model.backbone)
    model(create_plane(1)[None], torch.ones(1, 48, 64))
    assert batch_sizes == expected_sizes


@torch.no_grad()
def test_lf_ienetpp_output_is_finite_with_an_empty_mask():
    model = create_small_model("lf_ienetpp4_res50").eval()
    model.mask_threshold = 1e9
    assert model(create_plane(0)[None]).isfinite().all()


@torch.no_grad()
def test_choices_selects_a_stack_for_each_sample():
    model = create_small_model("lf_ienet2_res50").eval()
    lf = torch.stack([create_plane(1), create_plane(-1, seed=1)])
    disparity = torch.ones(2, 48, 64)
    logits = model(lf, disparity, choices=[2, 5])
    for index, stack_index in enumerate([2, 5]):
        views = Views.from_grid(lf[index, None]).among(model.training_views[stack_index])
        torch.testing.assert_close(logits[index], model(views, disparity[:1])[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [("lf_ienet3_res50", {"references": 5}), ("lf_ienetpp4_res50", {"setting": "syn"})],
)
def test_invalid_option_raises_value_error(name, options):
    ((key, value),) = options.items()
    with pytest.raises(ValueError, match=f"{key}={value!r}"):
        create_small_model(name, **options)
