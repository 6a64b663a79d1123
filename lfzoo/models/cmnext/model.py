"""CMNeXt (Zhang et al., CVPR 2023): a MiT on the centre view, and a side branch for all others."""

from collections.abc import Sequence
from typing import Unpack

from timm.layers import LayerNorm2d
from torch import Tensor, nn

from lfzoo.core.registry import register_model
from lfzoo.layers.blocks import Classifier
from lfzoo.models.cmnext.decoder import SegFormerDecoder
from lfzoo.models.cmnext.fusion import FeatureFusion, FeatureRectification
from lfzoo.models.cmnext.hub import HubList, SelfQueryHub
from lfzoo.models.cmnext.loss import compute_hard_pixel_loss
from lfzoo.models.cmnext.mit import MixTransformer, StageConfig, get_stage_configs
from lfzoo.models.cmnext.mixer import PoolingMixer
from lfzoo.models.cmnext.protocol import SHORT_SIDE, CMNeXtAuthorsProtocol
from lfzoo.models.cmnext.segformer import SegFormer, SegFormerOptions
from lfzoo.ops.views import CENTRE, Offset, Views, list_grid_offsets, list_star_offsets

_MIXER_EXPANSION_RATIOS = (8, 8, 4, 4)


class SideStage(nn.Module):
    """One stage of the side branch after its hub: mixers, rectification and fusion."""

    def __init__(self, config: StageConfig, expansion_ratio: int) -> None:
        super().__init__()
        channels = config.channels
        hidden_channels = expansion_ratio * channels
        self.mixers = nn.Sequential(
            *(PoolingMixer(channels, hidden_channels, drop_rate) for drop_rate in config.drop_rates)
        )
        self.norm = LayerNorm2d(channels, eps=1e-6)
        self.rectify = FeatureRectification(channels)
        self.fuse = FeatureFusion(channels, config.head_count)

    def forward(self, centre: Tensor, hub_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rectified features of the centre and side branches, and their fusion."""
        centre, side_features = self.rectify(centre, self.norm(self.mixers(hub_output)))
        return centre, side_features, self.fuse(centre, side_features)


class CMNeXt(SegFormer):
    """CMNeXt. With the centre as its only view, it is SegFormer.

    Args:
        views: The offsets of the views to read.
        backbone: `mit_b0` to `mit_b5`, which sets the size of both branches.
        num_classes: The number of classes.
        freeze_backbone: Whether the centre view's MiT is fixed.
        width: The channels of the decoder.
        scramble: Whether to apply `Scramble` between stages, as the published weights require.
        short_side: The shorter dimension at which `predict` runs; None for the image's own.
    """

    def __init__(
        self,
        views: Sequence[Offset],
        backbone: str = "mit_b4",
        num_classes: int = 14,
        freeze_backbone: bool = False,
        width: int = 512,
        scramble: bool = True,
        short_side: int | None = SHORT_SIDE,
    ) -> None:
        super().__init__(num_classes, short_side, CMNeXtAuthorsProtocol(short_side or SHORT_SIDE))
        # Each side view has its own weights, in row-major order.
        self.side_offsets = sorted(set(views) - {CENTRE})
        self.views = (CENTRE, *self.side_offsets)
        configs = get_stage_configs(backbone)
        self.backbone = MixTransformer(backbone, configs, eps=1e-5, frozen=freeze_backbone)
        if view_count := len(self.side_offsets):
            self.hubs = HubList(SelfQueryHub(config, view_count, scramble) for config in configs)
            self.side_stages = nn.ModuleList(map(SideStage, configs, _MIXER_EXPANSION_RATIOS))
        self.decoder = SegFormerDecoder(self.backbone.stage_channels, width)
        self.classifier = Classifier(width, num_classes)

    def encode(self, views: Views) -> list[Tensor]:
        if not self.side_offsets:
            return self.backbone.stages(views.centre)
        centre = self.backbone.normalise_images(views.centre)
        side_views = [views.pixels[:, views.offsets.index(offset)] for offset in self.side_offsets]
        side_features = None
        features = []
        for index, centre_stage in enumerate(self.backbone.net):
            centre = centre_stage(centre)
            hub_output, side_views = self.hubs[index](side_views, side_features)
            centre, side_features, fused = self.side_stages[index](centre, hub_output)
            features.append(fused)
        return features

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        return compute_hard_pixel_loss(logits, labels)


@register_model
def cmnext1_b4(**options: Unpack[SegFormerOptions]) -> CMNeXt:
    """SegFormer-B4 on the centre view alone, the paper's CMNeXt-RGB."""
    return CMNeXt([CENTRE], **options)


@register_model
def cmnext8_b4(**options: Unpack[SegFormerOptions]) -> CMNeXt:
    """CMNeXt with the eight other views of the centre's row."""
    return CMNeXt(list_grid_offsets((1, 9)), **options)


@register_model
def cmnext33_b4(**options: Unpack[SegFormerOptions]) -> CMNeXt:
    """CMNeXt with the 33 views of the centre's row, column and diagonals."""
    return CMNeXt(list_star_offsets(range(1, 5)), **options)


@register_model
def cmnext80_b4(**options: Unpack[SegFormerOptions]) -> CMNeXt:
    """CMNeXt with all 80 side views of a 9x9 grid."""
    return CMNeXt(list_grid_offsets((9, 9)), **options)
