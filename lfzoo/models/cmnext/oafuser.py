"""OAFuser (Teng et al., IEEE TAI 2024): two MiT branches, the second with eight side views."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from lfzoo.classes import IGNORE
from lfzoo.core.registry import register_model
from lfzoo.layers.blocks import Classifier
from lfzoo.models.cmnext.decoder import SegFormerDecoder
from lfzoo.models.cmnext.fusion import FeatureFusion
from lfzoo.models.cmnext.layers import Scramble, create_conv, create_linear
from lfzoo.models.cmnext.mit import MixTransformer, get_stage_configs
from lfzoo.models.cmnext.protocol import SHORT_SIDE, OAFuserAuthorsProtocol
from lfzoo.models.cmnext.segformer import SegFormer, SegFormerOptions
from lfzoo.ops.views import CENTRE, RAYS, Views, list_ray_offsets

SIDE_OFFSETS = tuple(offset for ray in RAYS[1::2] for offset in list_ray_offsets(ray, (3, 4)))
"""The two outermost views of each diagonal ray."""
_HEAD_COUNT = 8


def fuse_sub_apertures(centre: Tensor, views: Sequence[Tensor]) -> Tensor:
    """Add each view's features to the centre's, weighted by their difference.

    Args:
        centre: `[B, C, h, w]`.
        views: The side views' features, each of that shape.

    Returns:
        `[B, C, h, w]` in float32, because the terms grow with the cube of the features.
    """
    centre = centre.float()
    return sum((view * (1 - (centre - view).abs()).square() for view in views), centre)


class RowTransformer(nn.Module):
    """A transformer layer in which each row of a feature map is one sequence."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = 2 * channels
        self.expand = create_linear(channels, width, bias=False)
        self.norm = LayerNorm2d(width, eps=1e-5)
        self.query = create_linear(width, width, bias=False)
        self.key = create_linear(width, width, bias=False)
        self.value = create_linear(width, width, bias=False)
        self.output = create_linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            LayerNorm2d(width, eps=1e-5),
            create_linear(width, 2 * width, bias=False),
            nn.ReLU(),
            create_linear(2 * width, width, bias=False),
        )
        self.contract = create_linear(width, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.expand(x)
        normalised = self.norm(x)
        queries, keys, values = (
            y.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
            for y in (self.query(normalised), self.key(normalised), self.value(x))
        )
        attended = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        x = x + self.output(attended.unflatten(0, (-1, x.shape[2])).permute(0, 3, 1, 2))
        return self.contract(x + self.feed_forward(x))


class AngularRectification(nn.Module):
    """The centre angular rectification module (CARM): attention along columns, then rows."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.transformer = RowTransformer(channels)
        self.local = nn.Sequential(
            create_conv(channels, channels, 3, bias=False),
            nn.LeakyReLU(0.2),
            create_conv(channels, channels, 3, bias=False),
            nn.LeakyReLU(0.2),
            create_conv(channels, channels, 3, bias=False),
        )

    def forward(self, centre: Tensor, side_features: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([centre, side_features])
        # A column of the centre and the same column of the side branch form one sequence.
        columns = self.transformer(torch.cat([centre, side_features], dim=2).mT).mT
        x = inputs + self.local(torch.cat(columns.chunk(2, dim=2)))
        x = inputs + self.local(self.transformer(x))
        centre, side_features = x.unflatten(0, (2, -1)).unbind()
        return centre, side_features


def _create_branch(backbone: str, block_index: int, freeze_backbone: bool) -> MixTransformer:
    """Create a MiT whose second stage uses one block's drop rate throughout, as the authors' do."""
    configs = get_stage_configs(backbone)
    drop_rates = configs[1].drop_rates
    drop_rate = drop_rates[min(block_index, len(drop_rates) - 1)]
    configs[1] = replace(configs[1], drop_rates=(drop_rate,) * len(drop_rates))
    return MixTransformer(backbone, configs, eps=1e-6, frozen=freeze_backbone)


class OAFuser(SegFormer):
    """OAFuser. Its options are those of `CMNeXt`; `freeze_backbone` fixes both MiTs."""

    views = (CENTRE, *SIDE_OFFSETS)

    def __init__(
        self,
        backbone: str,
        num_classes: int = 14,
        freeze_backbone: bool = False,
        width: int = 512,
        scramble: bool = True,
        short_side: int | None = SHORT_SIDE,
    ) -> None:
        super().__init__(num_classes, short_side, OAFuserAuthorsProtocol())
        self.backbone = _create_branch(backbone, 0, freeze_backbone)
        self.side_backbone = _create_branch(backbone, 1, freeze_backbone)
        self.scramble = Scramble() if scramble else nn.Identity()
        configs = get_stage_configs(backbone)
        self.rectifications = nn.ModuleList(AngularRectification(c.channels) for c in configs)
        self.fusions = nn.ModuleList(FeatureFusion(c.channels, c.head_count) for c in configs)
        self.decoder = SegFormerDecoder(self.backbone.stage_channels, width, bias=True)
        self.classifier = Classifier(width, num_classes)

    def encode(self, views: Views) -> list[Tensor]:
        # The authors' program reads BGR, and normalises it with the statistics of RGB.
        centre = self.backbone.normalise_images(views.centre.flip(1))
        side_views = views.take(SIDE_OFFSETS).transpose(0, 1).flatten(0, 1)
        side_views = self.backbone.normalise_images(side_views.flip(1))
        features = []
        for index, centre_stage in enumerate(self.backbone.net):
            side_stage = self.side_backbone.net[index]
            centre = centre_stage.embed(centre)
            side_views = side_stage.embed(self.scramble(side_views) if index else side_views)
            view_features = side_views.unflatten(0, (len(SIDE_OFFSETS), -1)).unbind()
            side_features = fuse_sub_apertures(centre, view_features).to(centre.dtype)
            centre, side_features = self.rectifications[index](
                centre_stage.encode(centre), side_stage.encode(side_features)
            )
            features.append(self.fusions[index](centre, side_features))
        return features

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy, averaged over the labelled pixels."""
        total = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none").sum()
        return total / (labels != IGNORE).sum().clamp(min=1)


@register_model
def oafuser9_b0(**options: Unpack[SegFormerOptions]) -> OAFuser:
    """OAFuser on MiT-B0, the size in its authors' released configuration."""
    return partial(OAFuser, backbone="mit_b0")(**options)


@register_model
def oafuser9_b4(**options: Unpack[SegFormerOptions]) -> OAFuser:
    """OAFuser on MiT-B4, the size in its paper."""
    return partial(OAFuser, backbone="mit_b4")(**options)
