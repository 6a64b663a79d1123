"""PSPNet and OCR on the centre view, and their light-field variants PSPNet-LF and OCR-LF.

The variants are reconstructed from a short description. docs/lfrsnet.md lists the choices.
"""

from functools import partial
from typing import Unpack

import torch
from torch import Tensor, nn

from lfzoo.core.base import CommonOptions, LightFieldModel, Outputs, Request
from lfzoo.core.registry import register_model
from lfzoo.layers.angular import build_epi_input
from lfzoo.layers.backbone import HRNET48, RESNET101, ResNetBackbone, create_backbone
from lfzoo.layers.blocks import Classifier, ConvNormAct, create_auxiliary_head, create_channel_gate
from lfzoo.layers.heads import ObjectContext, PyramidPooling
from lfzoo.ops.views import RAYS, Views, list_ray_offsets, list_star_offsets

_EPI_LINES = [list_ray_offsets(ray, range(-4, 5)) for ray in RAYS[:4]]
_EPI_WIDTH = 16


class EpiStream(nn.Module):
    """Encodes the four lines of views through the centre, and fuses them with its features."""

    def __init__(self, backbone: str, gate_ratio: float) -> None:
        super().__init__()
        self.directions = nn.ModuleList(
            ConvNormAct(3 * len(line), _EPI_WIDTH, 3) for line in _EPI_LINES
        )
        self.encoder = create_backbone(backbone, inputs=len(_EPI_LINES) * _EPI_WIDTH)
        channels = self.encoder.channels
        self.gates = nn.ModuleList(
            create_channel_gate(channels, round(channels * gate_ratio)) for _ in range(2)
        )

    def forward(self, views: Views, centre: Tensor) -> Tensor:
        lines = [
            conv(build_epi_input(views, line))
            for conv, line in zip(self.directions, _EPI_LINES, strict=True)
        ]
        epi = self.encoder(torch.cat(lines, dim=1))
        centre_weights = self.gates[0](centre.mean((2, 3), keepdim=True))
        epi_weights = self.gates[1](epi.mean((2, 3), keepdim=True))
        return centre * centre_weights + epi * epi_weights


class _Baseline(LightFieldModel):
    """A backbone, an optional EPI stream and a head.

    Args:
        backbone: The name of a timm model.
        num_classes: The number of classes.
        freeze_backbone: Whether the centre view's backbone is fixed.
        width: The channels of the head.
        gate_share: The hidden channels of the EPI stream's gates, as a multiple of the backbone's
            channels. With None, the model has no EPI stream and reads only the centre view.
    """

    lower_precision = "float16"

    def __init__(
        self,
        backbone: str,
        num_classes: int = 14,
        freeze_backbone: bool = False,
        width: int = 512,
        gate_share: float | None = None,
    ) -> None:
        super().__init__(num_classes)
        self.backbone = create_backbone(backbone, frozen=freeze_backbone)
        self.epi = EpiStream(backbone, gate_share) if gate_share else None
        self.views = tuple(list_star_offsets(range(1, 5) if self.epi else []))
        self.build_head(width, num_classes)

    def build_head(self, width: int, num_classes: int) -> None:
        raise NotImplementedError


class PSPNet(_Baseline):
    """PSPNet, with an auxiliary head on a ResNet's layer 3."""

    def build_head(self, width: int, num_classes: int) -> None:
        is_resnet = isinstance(self.backbone, ResNetBackbone)
        inner_channels = self.backbone.stage_channels[-2] if is_resnet else self.backbone.channels
        self.pooling = PyramidPooling(self.backbone.channels, width)
        self.classifier = Classifier(width, num_classes)
        self.inner_head = create_auxiliary_head(inner_channels, width // 2, num_classes)

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        if isinstance(self.backbone, ResNetBackbone):
            *_, inner_features, features = self.backbone.stages(views.centre)
        else:
            inner_features = features = self.backbone(views.centre)
        if self.epi:
            features = self.epi(views, features)
        features = self.pooling(features)
        aux = {"inner": self.inner_head(inner_features)} if request.aux else {}
        return Outputs([self.classifier(features)], features, aux)


class OCR(_Baseline):
    """OCR (object-contextual representations), with an auxiliary loss on its class regions."""

    def build_head(self, width: int, num_classes: int) -> None:
        channels = self.backbone.channels
        self.regions = nn.Sequential(
            ConvNormAct(channels, channels, 1), Classifier(channels, num_classes, dropout=0)
        )
        self.context = ObjectContext(channels, width)
        self.classifier = Classifier(width, num_classes, dropout=0)

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        features = self.backbone(views.centre)
        if self.epi:
            features = self.epi(views, features)
        regions = self.regions(features)
        features = self.context(features, regions)
        return Outputs([self.classifier(features)], features, {"regions": regions})


@register_model
def pspnet_res101(**options: Unpack[CommonOptions]) -> PSPNet:
    """PSPNet on the centre view alone."""
    return partial(PSPNet, backbone=RESNET101)(**options)


@register_model
def pspnet_lf_res101(**options: Unpack[CommonOptions]) -> PSPNet:
    """PSPNet-LF, with gates sized to match the published 127.8 M parameters."""
    return partial(PSPNet, gate_share=1.03, backbone=RESNET101)(**options)


@register_model
def ocr_hr48(**options: Unpack[CommonOptions]) -> OCR:
    """OCR on the centre view alone."""
    return partial(OCR, backbone=HRNET48)(**options)


@register_model
def ocr_lf_hr48(**options: Unpack[CommonOptions]) -> OCR:
    """OCR-LF, with gates sized to match the published 137.4 M parameters."""
    return partial(OCR, gate_share=0.8, backbone=HRNET48)(**options)
