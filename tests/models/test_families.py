"""Sizes, ablations, backbones and compilation, across the families."""

import pytest
import torch
from helpers import create_plane, create_small_model

import lfzoo
from lfzoo import LFZooError
from lfzoo.layers.backbone import create_backbone


@pytest.mark.parametrize(
    ("name", "parameter_millions"),
    [
        ("lf_ienet1_res50", 59.3),
        ("lf_ienet2_res50", 71.0),
        ("lf_ienet3_res50", 82.8),
        ("pspnet_lf_res101", 127.8),
        ("ocr_lf_hr48", 137.4),
    ],
)
def test_has_the_published_number_of_parameters(name, parameter_millions):
    with torch.device("meta"):
        model = lfzoo.create_model(name)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == parameter_millions


@pytest.mark.parametrize(
    ("name", "options", "view_count", "reads_disparity"),
    [
        ("lf_ienet2_res50", {"implicit": False}, 17, True),
        ("lf_ienet2_res50", {"explicit": False}, 17, True),
        ("lf_ienet2_res50", {"mask": False}, 17, True),
        ("lf_ienet2_res50", {"explicit": False, "mask": False}, 17, False),
        ("lf_ienet2_res50", {"implicit": False, "explicit": False}, 1, False),
        ("lfrsnet_res18", {"contextual": False}, 33, False),
        ("lfrsnet_res18", {"geometric": False}, 81, False),
        ("lfrsnet_res18", {"contextual": False, "geometric": False}, 1, False),
        ("lfrsnet_res18", {"grid": 5}, 25, False),
        ("lf_prism_vits", {"light_field": False}, 1, False),
    ],
)
def test_ablation_trains_and_reads_the_expected_inputs(name, options, view_count, reads_disparity):
    model = create_small_model(name, **options)
    lf = create_plane(1)[None]
    model(lf, labels=torch.zeros(1, 48, 64).long()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert len(model.views) == view_count
    with torch.no_grad():
        logits = [model.eval()(lf, torch.full((1, 48, 64), value)) for value in (0.0, 3.0)]
    assert torch.equal(*logits) != reads_disparity
    result = model.predict(lf[0], disparity=torch.zeros(48, 64), precision="float32")
    torch.testing.assert_close(result.probabilities, logits[0][0].softmax(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["lf_ienet2_res50", "lf_prism_vits.street", "ocr_lf_hr48"])
@pytest.mark.parametrize(
    "backbone", ["convnext_atto", "test_efficientnet", "regnetx_002", "test_vit"]
)
def test_accepts_other_timm_backbones(name, backbone):
    model = create_small_model(name, backbone=backbone, freeze_backbone=False)
    model(
        create_plane(1)[None], torch.ones(1, 48, 64), labels=torch.zeros(1, 48, 64).long()
    ).backward()
    assert not [key for key, p in model.named_parameters() if p.grad is None]


@pytest.mark.parametrize(
    ("name", "backbone", "message"),
    [
        ("pspnet_res101", "resnet51", "nearest are .*resnet50"),
        ("pspnet_res101", "swin_tiny_patch4_window7_224", "swin_transformer.*fixed input size"),
    ],
)
def test_rejects_an_unsupported_backbone(name, backbone, message):
    with pytest.raises(LFZooError, match=message):
        create_small_model(name, backbone=backbone)


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "hrnet_w18_small", "convnext_atto", "regnetx_002", "test_vit"]
)
def test_backbone_returns_its_stages(backbone):
    net = create_backbone(backbone)
    stages = net.stages(torch.rand(2, 3, 64, 96))
    assert [x.shape[1] for x in stages] == net.stage_channels
    widths = {"test_resnet": [24, 12, 12, 12], "test_vit": [12, 12, 12]}
    assert [x.shape[3] for x in stages] == widths.get(backbone, [24, 12, 6, 3])


@pytest.mark.parametrize("grid", [(1, 1), (1, 5), (2, 2), (4, 6), (5, 5), (13, 13)])
@pytest.mark.parametrize("name", ["lf_prism_vits", "lf_prism_vits.street"])
def test_lf_prism_accepts_any_grid(name, grid):
    result = create_small_model(name).predict(create_plane(1, grid=grid))
    assert result.labels.shape == (48, 64)
    if grid == (1, 1):
        assert result.disparity is None
    else:
        assert result.disparity.median() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["lf_prism_vits", "lf_ienet1_res50"])
def test_predict_reuses_one_compiled_graph_with_the_same_result(name):
    model = create_small_model(name)
    graphs = []
    options = {"disparity": torch.ones(48, 64), "precision": "float32"}
    expected = model.predict(create_plane(1), **options).probabilities
    model.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        torch.testing.assert_close(
            model.predict(create_plane(1), **options).probabilities, expected
        )
    assert len(graphs) == 1


def test_lf_prism_patch_count_is_saved(tmp_path):
    create_small_model("lf_prism_vits", patches=12).save_pretrained(tmp_path / "model")
    model = lfzoo.create_model(f"local-dir:{tmp_path / 'model'}")
    assert model.forward_features(torch.rand(1, 1, 1, 3, 90, 120)).shape[2:] == (3 * 16, 4 * 16)
    with pytest.raises(lfzoo.LFZooError, match="patches"):
        create_small_model("lf_prism_vits", patches=0)
