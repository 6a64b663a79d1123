"""LFRSNet: a contextual and a geometric light-field feature, added to the stem of a PSPNet.

The paper specifies no widths and has no public code. docs/lfrsnet.md lists the choices made here.
"""

from functools import partial
from typing import Unpack

import torch
from torch import Tensor, nn

from lfzoo.core.base import CommonOptions, LightFieldModel, Outputs, Request
from lfzoo.core.registry import register_model
from lfzoo.errors import LFZooValueError
from lfzoo.layers.backbone import RESNET101, ResNetBackbone, create_backbone
from lfzoo.layers.blocks import Classifier
from lfzoo.layers.heads import PyramidPooling
from lfzoo.models.lfrsnet.features import ContextualFeature, GeometricFeature, GroupAttention
from lfzoo.ops.image import disable_autocast
from lfzoo.ops.views import CENTRE, RAYS, Views


class LFRSNet(LightFieldModel):
    """LFRSNet. The last two options are the ablations of the paper's table 3.

    Args:
        backbone: The name of a timm ResNet.
        num_classes: The number of classes.
        freeze_backbone: Whether the backbone's weights and statistics are fixed.
        width: The channels for each view and each ray.
        head_width: The channels of the pyramid pooling.
        stride: The backbone's output stride: 8, 16 or 32.
        grid: The number of views along each axis: odd, from 3 to 17.
        contextual: Whether to use the contextual feature.
        geometric: Whether to use the geometric feature.
    """

    backbone: ResNetBackbone
    lower_precision = "float16"

    def __init__(
        self,
        backbone: str,
        num_classes: int = 14,
        freeze_backbone: bool = False,
        width: int = 32,
        head_width: int = 512,
        stride: int = 8,
        grid: int = 9,
        contextual: bool = True,
        geometric: bool = True,
    ) -> None:
        super().__init__(num_classes)
        if grid not in range(3, 18, 2):
            raise LFZooValueError(f"grid must be an odd integer from 3 to 17, got grid={grid!r}")
        if stride not in (8, 16, 32):
            raise LFZooValueError(f"stride must be 8, 16 or 32, got stride={stride!r}")
        resnet = create_backbone(backbone, stride=stride, frozen=freeze_backbone)
        if not isinstance(resnet, ResNetBackbone):
            raise LFZooValueError(
                "backbone must be a ResNet, because LFRSNet adds its features to a ResNet's stem, "
                f"got backbone={backbone!r}"
            )
        self.backbone = resnet

        features: dict[str, ContextualFeature | GeometricFeature] = {}
        if contextual:
            features["contextual"] = ContextualFeature(grid, width)
        if geometric:
            features["geometric"] = GeometricFeature(grid, width)
        self.features = nn.ModuleDict(features)
        offsets = {offset for feature in features.values() for offset in feature.offsets}
        self.views = tuple(sorted({CENTRE, *offsets}))

        self.attention = nn.ModuleDict()
        group_counts = {"contextual": grid * grid - 1, "geometric": len(RAYS)}
        for name in features:
            self.attention[name] = _create_feature_attention(
                group_counts[name], width, resnet.stem_channels
            )
        self.attention["stem"] = _create_stem_attention(resnet.stem_channels)
        self.pooling = PyramidPooling(resnet.channels, head_width)
        self.classifier = Classifier(head_width, num_classes)

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        with disable_autocast(views.pixels):  # rounding this early would change 1% of the labels
            joined = self.attention["stem"](self.backbone.forward_stem(views.centre))
        for name, feature in self.features.items():
            joined = joined + self.attention[name](feature(views))
        features = self.pooling(self.backbone.forward_layers(joined)[-1])
        return Outputs([self.classifier(features)], features)


@torch.no_grad()
def _create_feature_attention(group_count: int, width: int, out_channels: int) -> GroupAttention:
    """Create attention whose initial output is small, but passes gradients to its feature."""
    attention = GroupAttention(group_count * width, group_count, out_channels)
    attention.join.weight.mul_(0.2)
    return attention


@torch.no_grad()
def _create_stem_attention(channels: int) -> GroupAttention:
    """Create attention that starts as the identity, which the pretrained layer 1 expects."""
    attention = GroupAttention(channels, channels, channels)
    for parameter in attention.weights.parameters():
        parameter.zero_()
    nn.init.dirac_(attention.join.weight).mul_(2)  # compensates for sigmoid(0) = 0.5
    return attention


class LFRSNetOptions(CommonOptions, total=False):
    """The options of LFRSNet's factories."""

    head_width: int
    stride: int
    grid: int
    contextual: bool
    geometric: bool


@register_model
def lfrsnet_res101(**options: Unpack[LFRSNetOptions]) -> LFRSNet:
    """LFRSNet as published, on ResNet-101."""
    return partial(LFRSNet, backbone=RESNET101)(**options)


@register_model
def lfrsnet_res50(**options: Unpack[LFRSNetOptions]) -> LFRSNet:
    """LFRSNet on ResNet-50."""
    return partial(LFRSNet, backbone="resnet50.a1_in1k")(**options)


@register_model
def lfrsnet_res18(**options: Unpack[LFRSNetOptions]) -> LFRSNet:
    """LFRSNet on ResNet-18, with a narrower head."""
    return partial(LFRSNet, backbone="resnet18.a1_in1k", head_width=128)(**options)
