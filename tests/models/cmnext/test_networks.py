"""What the parity tests miss: eps, initialisation, the loss's cases, inference optimisations."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import create_plane, create_small_model
from timm.layers import DropPath
from torch import nn

import lfzoo
from lfzoo.models.cmnext.decoder import FoldedDecoder
from lfzoo.models.cmnext.fusion import FeatureFusion
from lfzoo.models.cmnext.hub import BatchedHub
from lfzoo.models.cmnext.layers import ChunkedFeedForward, MixFeedForward, Scramble
from lfzoo.models.cmnext.loss import compute_hard_pixel_loss
from lfzoo.models.cmnext.mixer import compute_window_mean
from lfzoo.models.cmnext.oafuser import fuse_sub_apertures

both_families = pytest.mark.parametrize("name", ["cmnext8_b4", "oafuser9_b0"])


def create_meta_model(name, **options):
    with torch.device("meta"):
        return lfzoo.create_model(name, **options)


@torch.no_grad()
def create_perturbed_model(name, **options):
    """Create a small model in which no bias is 0 and no norm is the identity."""
    model = create_small_model(name, **options).eval()
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not key.endswith("running_var"):
            tensor += torch.randn_like(tensor) * (0.3 if tensor.ndim == 1 else 0.1)
    return model


# For each layer norm's path pattern: its eps, and its count with MiT-B4's 41 blocks.
MIT_FIXED_EPS_NORMS = {"#.embed.#": (1e-5, 4), "#.blocks.#.attention.shrink.#": (1e-5, 38)}
MIT_BLOCK_NORMS = {"#.blocks.#.norm#": 82, "#.norm": 4}


def list_mit_norms(prefix, eps):
    norms = {
        **MIT_FIXED_EPS_NORMS,
        **{pattern: (eps, count) for pattern, count in MIT_BLOCK_NORMS.items()},
    }
    return {f"{prefix}.net.{pattern}": value for pattern, value in norms.items()}


LAYER_NORMS = {
    "cmnext8_b4": {
        **list_mit_norms("backbone", 1e-5),
        "hubs.#.queries.#.norm": (1e-6, 32),
        "side_stages.#.norm": (1e-6, 4),
        "side_stages.#.fuse.centre.norm": (1e-5, 4),
        "side_stages.#.fuse.side.norm": (1e-5, 4),
    },
    "oafuser9_b4": {
        **list_mit_norms("backbone", 1e-6),
        **list_mit_norms("side_backbone", 1e-6),
        "rectifications.#.transformer.norm": (1e-5, 4),
        "rectifications.#.transformer.feed_forward.#": (1e-5, 4),
        "fusions.#.centre.norm": (1e-5, 4),
        "fusions.#.side.norm": (1e-5, 4),
    },
}


@pytest.mark.parametrize("name", LAYER_NORMS)
def test_every_norm_has_the_authors_eps(name):
    actual = {}
    for path, module in create_meta_model(name).named_modules():
        if isinstance(module, nn.LayerNorm):
            actual.setdefault(re.sub(r"\d+", "#", path), []).append(module.eps)
        elif isinstance(module, nn.BatchNorm2d):
            assert (module.eps, module.momentum) == (1e-5, 0.1)
    assert actual == {pattern: [eps] * count for pattern, (eps, count) in LAYER_NORMS[name].items()}


def test_stochastic_depth_increases_along_each_branch():
    def get_drop_rates(module):
        return [m.drop_prob for m in module.modules() if isinstance(m, DropPath)]

    drop_rates = torch.linspace(0, 0.1, 41).tolist()
    cmnext = create_meta_model("cmnext8_b4")
    assert (
        get_drop_rates(cmnext.backbone)
        == get_drop_rates(cmnext.side_stages)
        == pytest.approx(drop_rates)
    )
    drop_rates = torch.linspace(0, 0.1, 8).tolist()
    oafuser = create_meta_model("oafuser9_b0")
    for branch, stage2_rate in (
        (oafuser.backbone, drop_rates[2]),
        (oafuser.side_backbone, drop_rates[3]),
    ):
        assert get_drop_rates(branch) == pytest.approx(
            [*drop_rates[:2], stage2_rate, stage2_rate, *drop_rates[4:]]
        )


def test_initialisation_matches_the_authors():
    stage = lfzoo.create_model("cmnext8_b4", backbone="mit_b0").side_stages[2]
    mixer = stage.mixers[0]
    assert stage.fuse.centre.expand.weight.std().item() == pytest.approx(0.02, rel=0.05)
    for layer in (mixer.pooling.local, mixer.feed_forward.expand, mixer.feed_forward.mix):
        fan_out = layer.out_channels * layer.kernel_size[0] ** 2
        assert layer.weight.std().item() == pytest.approx(math.sqrt(2 / fan_out), rel=0.05)
        assert not layer.bias.any()
    assert mixer.pooling_scale.eq(0.01).all() and mixer.feed_forward_scale.eq(0.01).all()


@pytest.mark.parametrize(
    ("size", "parameter_millions"), [(0, 3.3), (1, 13.2), (2, 24.2), (3, 44.1), (5, 81.4)]
)
def test_mit_variants_have_the_published_parameter_counts(size, parameter_millions):
    backbone = create_meta_model("cmnext1_b4", backbone=f"mit_b{size}").backbone
    assert round(sum(p.numel() for p in backbone.parameters()) / 1e6, 1) == parameter_millions
    stages = backbone.to("meta").stages(torch.empty(1, 3, 64, 64, device="meta"))
    assert [features.shape[1] for features in stages] == backbone.stage_channels


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backbone": "resnet18"}, "mit_b0"), ({"short_side": 0}, "short_side=0")],
)
def test_invalid_option_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        create_small_model("cmnext8_b4", **options)


def test_scramble_matches_its_index_formula():
    features = torch.randn(2, 5, 3, 4).contiguous(memory_format=torch.channels_last)
    c, y, x = torch.meshgrid(*map(torch.arange, (5, 3, 4)), indexing="ij")
    m = (y * 4 + x) * 5 + c
    assert torch.equal(Scramble()(features), features[:, m // 12, m % 12 // 4, m % 4])


@pytest.mark.parametrize("scramble", [True, False])
@torch.no_grad()
def test_hub_features_are_local_only_without_scramble(scramble):
    first, second = create_perturbed_model("cmnext8_b4", scramble=scramble).hubs[:2]

    def run_hubs(images):
        side_features, views = first(list(images), None)
        return second(views, side_features)[0][..., :4]

    images = torch.rand(8, 1, 3, 32, 96)
    is_local = torch.allclose(run_hubs(images), run_hubs(images[..., :64]), atol=1e-4)
    assert is_local != scramble


@both_families
@torch.no_grad()
def test_scramble_option_is_saved(name, tmp_path):
    model = create_perturbed_model(name, scramble=False)
    lf = create_plane(1)[None]
    model.save_pretrained(tmp_path)
    assert torch.equal(lfzoo.create_model(tmp_path)(lf), model(lf))
    scrambled = create_small_model(name).eval()
    scrambled.load_state_dict(model.state_dict())
    assert not torch.allclose(scrambled(lf), model(lf), atol=1e-3)


@pytest.mark.parametrize("size", [(1, 1), (4, 9), (13, 12)])
def test_window_mean_excludes_the_padding(size):
    features = torch.randn(2, 3, *size)
    for pool_size in (3, 7, 11):
        expected = F.avg_pool2d(features, pool_size, 1, pool_size // 2, count_include_pad=False)
        torch.testing.assert_close(compute_window_mean(features, pool_size), expected)


@pytest.mark.parametrize("logit_margin", [0, 8, 30])
@pytest.mark.parametrize("ignored_fraction", [0.0, 0.6])
def test_loss_averages_the_hard_pixels_or_the_top_sixteenth(logit_margin, ignored_fraction):
    labels = torch.randint(14, (2, 20, 30))
    logits = torch.randn(2, 14, 20, 30) * 2 + logit_margin * F.one_hot(labels).permute(0, 3, 1, 2)
    labels[torch.rand(labels.shape) < ignored_fraction] = 255
    losses = F.cross_entropy(logits, labels, ignore_index=255, reduction="none").flatten()
    hard = losses[losses > -math.log(0.7)]
    min_count = int((labels != 255).sum()) // 16
    assert (len(hard) < min_count) == (logit_margin == 30)
    expected = losses.topk(min_count).values.mean() if len(hard) < min_count else hard.mean()
    torch.testing.assert_close(compute_hard_pixel_loss(logits, labels), expected, atol=0, rtol=1e-5)


@both_families
def test_loss_is_zero_without_labels(name):
    loss = create_small_model(name)(create_plane(1)[None], labels=torch.full((1, 48, 64), 255))
    loss.backward()
    assert loss == 0


@pytest.mark.parametrize("name", ["cmnext1_b4", "cmnext33_b4", "oafuser9_b0"])
@pytest.mark.parametrize("scramble", [True, False])
@torch.no_grad()
def test_prepared_model_matches_the_original(name, scramble):
    # Large enough for the hubs to process 32 views in chunks of unequal size.
    model = create_perturbed_model(name, scramble=scramble)
    lf = torch.randint(256, (2, 9, 9, 3, 115, 131), dtype=torch.uint8)
    prepared = model.prepared()
    expected_types = {FoldedDecoder, ChunkedFeedForward}
    if name == "cmnext33_b4":
        expected_types.add(BatchedHub)
    assert expected_types <= {type(module) for module in prepared.modules()}
    torch.testing.assert_close(prepared(lf), model(lf), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "path", ["hubs.1.embed", "decoder.projections.0", "side_stages.0.mixers.0.feed_forward.expand"]
)
@torch.no_grad()
def test_prepared_model_runs_a_replaced_layer(path):
    model = create_perturbed_model("cmnext8_b4")
    lf = create_plane(1)[None]
    model.set_submodule(path, nn.Sequential(model.get_submodule(path), nn.Tanh()))
    torch.testing.assert_close(model.prepared()(lf), model(lf), atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_chunked_feed_forward_matches_the_original():
    layer = MixFeedForward(4, 2048)
    features = torch.randn(2, 4, 37, 45)
    nn.init.normal_(layer.expand.bias)
    chunked = layer.for_inference()
    heights = []
    expected = layer(features)
    layer.mix.register_forward_hook(lambda _, inputs, output: heights.append(output.shape[2]))
    torch.testing.assert_close(chunked(features), expected)
    assert len(heights) > 2


@torch.no_grad()
def test_sums_beyond_the_range_of_float16_stay_finite():
    fusion = FeatureFusion(8, 1).eval()
    features = torch.rand(1, 8, 120, 160) + 1
    for path in (fusion.centre, fusion.side):
        nn.init.uniform_(path.expand.weight)
        nn.init.uniform_(path.key_value.weight)
    with torch.autocast("cpu", torch.float16):
        assert fusion(features, features).isfinite().all()
    large = torch.full((1, 1, 1, 1), 30, dtype=torch.float16)
    assert fuse_sub_apertures(-large, [large] * 8).item() == 8 * 30 * 59**2 - 30


@both_families
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_trains_in_16_bits_on_one_tiny_image(name, dtype):
    model = create_small_model(name)
    with torch.autocast("cpu", dtype):
        loss = model(create_plane(1, (20, 32))[None], labels=torch.randint(14, (1, 20, 32)))
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@both_families
def test_freeze_backbone_freezes_exactly_the_pretrained_modules(name):
    model = create_small_model(name, freeze_backbone=True).train()
    parts = [part.module for part in model.pretrained_parts()]
    assert len(parts) == (2 if "oafuser" in name else 1)
    frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
    assert frozen == {parameter for part in parts for parameter in part.parameters()}
    assert not any(module.training for part in parts for module in part.modules())
