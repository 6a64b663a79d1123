import pytest
import safetensors.torch
import timm
import torch
from helpers import create_small_model

from lfzoo.layers.backbone import create_backbone, skip_backbone_initialisation


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", "hrnet_w18_small", "resnetblur18", "test_convnext"]
)
@torch.no_grad()
def test_uninitialised_backbone_equals_original_after_loading(name):
    original = create_backbone(name).eval()
    with skip_backbone_initialisation():
        restored = create_backbone(name).eval()
    restored.load_state_dict(original.state_dict())
    images = torch.rand(1, 3, 32, 48)
    torch.testing.assert_close(restored(images), original(images), atol=0, rtol=0)


def test_skipped_initialisation_samples_no_random_values():
    rng_state = torch.get_rng_state()
    with skip_backbone_initialisation():
        create_backbone("test_vit")
    assert torch.get_rng_state().equal(rng_state)
    create_backbone("test_vit")
    assert not torch.get_rng_state().equal(rng_state)


def test_average_pooled_vit_loads_its_final_norm(tmp_path):
    state = timm.create_model("test_vit2").state_dict()
    state["fc_norm.bias"].normal_()
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    model = create_small_model(
        "lf_prism_vits", backbone="test_vit2", pretrained_backbone=tmp_path / "model.safetensors"
    )
    assert model.backbone.net.norm.bias.equal(state["fc_norm.bias"])


@pytest.mark.parametrize(
    ("name", "family_name"),
    [
        ("deit_tiny_distilled_patch16_224", "deit"),
        ("naflexvit_base_patch16_gap", "naflexvit"),
        ("swin_tiny_patch4_window7_224", "swin_transformer"),
    ],
)
def test_unsupported_family_is_named(name, family_name):
    with torch.device("meta"), pytest.raises(ValueError, match=f"family {family_name}, is not"):
        create_backbone(name)
