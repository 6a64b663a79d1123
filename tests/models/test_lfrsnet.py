"""Behaviour specific to LFRSNet."""

import pytest
import torch
from helpers import create_plane, create_small_model


@torch.no_grad()
def test_initial_input_of_layer_1_is_close_to_the_stem_output():
    model = create_small_model("lfrsnet_res18", width=32)
    lf = create_plane(1)[None]
    layer_inputs = []
    model.backbone.net.layer1.register_forward_pre_hook(lambda _, args: layer_inputs.extend(args))
    model(lf)
    stem_output = model.backbone.forward_stem(lf[:, 4, 4])
    assert (layer_inputs[0] - stem_output).norm() < 0.25 * stem_output.norm()


def test_frozen_backbone_stays_frozen_until_unfrozen():
    model = create_small_model("lfrsnet_res50.street").train()
    expected = {key: tensor.clone() for key, tensor in model.backbone.state_dict().items()}
    model(create_plane(1)[None])
    torch.testing.assert_close(model.backbone.state_dict(), expected)
    assert not any(p.requires_grad for p in model.backbone.parameters())
    model.backbone.freeze(False)
    assert model.backbone.net.bn1.training and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(("key", "value"), [("grid", 4), ("stride", 4), ("backbone", "test_vit")])
def test_invalid_option_raises_value_error(key, value):
    with pytest.raises(ValueError, match=f"{key}={value!r}"):
        create_small_model("lfrsnet_res18", **{key: value})
