"""LF-IENet++ (TCSVT 2024): LF-IENet with learned disparity, a hard mask and a warp confidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from lfzoo.core.base import CommonOptions, Outputs, Request
from lfzoo.core.registry import register_model
from lfzoo.errors import LFZooValueError
from lfzoo.layers.backbone import HRNET48, RESNET50, RESNET101, HRNetBackbone
from lfzoo.layers.blocks import create_projection
from lfzoo.models.lf_ienet.branches import CentreView, ReferenceView
from lfzoo.models.lf_ienet.cost_volume import CostVolumeEstimator
from lfzoo.models.lf_ienet.model import ImplicitExplicitNet
from lfzoo.models.lf_ienet.stacks import repeat_for_stacks
from lfzoo.ops.image import resize
from lfzoo.ops.views import (
    Offset,
    Views,
    get_constant,
    list_grid_offsets,
    list_star_offsets,
    to_float,
)

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class _SubsetConfig:
    """The authors' configuration for one subset of UrbanLF. Checkpoints do not store it."""

    estimator_offsets: list[Offset]
    estimator_width: int
    candidates: list[float]
    mask_threshold: float
    uses_outermost_views: bool


_CONFIGS = {
    "real": _SubsetConfig(
        estimator_offsets=sorted(list_star_offsets([1, 2])),
        estimator_width=100,
        candidates=[0.15 * k for k in range(-1, 8)],
        mask_threshold=0.25,
        uses_outermost_views=True,
    ),
    "syn_small": _SubsetConfig(
        estimator_offsets=list_grid_offsets((5, 5)),
        estimator_width=150,
        candidates=[0.25 * k for k in range(-2, 7)],
        mask_threshold=1.0,
        uses_outermost_views=True,
    ),
    "syn_big": _SubsetConfig(
        estimator_offsets=list_grid_offsets((5, 5)),
        estimator_width=150,
        candidates=[1.75 * k for k in range(-4, 5)],
        mask_threshold=1.0,
        uses_outermost_views=False,
    ),
}


@dataclass
class _CentreViewWithFallback(CentreView):
    """Adds the greyscale image for the confidence, and the features to use where that is low."""

    greyscale: Tensor
    fallback: Tensor


class LFIENetPP(ImplicitExplicitNet):
    """LF-IENet++. It estimates its own disparity, and ignores the `disparity` argument.

    Args:
        backbone: The name of a timm model.
        references: The number of reference views in a stack.
        num_classes: The number of classes.
        freeze_backbone: Whether the backbone's weights and statistics are fixed.
        width: The channels of both branches.
        setting: The authors' configuration: `real`, `syn_small` or `syn_big`.
    """

    def __init__(
        self,
        backbone: str,
        references: int,
        num_classes: int = 14,
        freeze_backbone: bool = False,
        width: int = 512,
        setting: str = "real",
    ) -> None:
        if setting not in _CONFIGS:
            raise LFZooValueError(
                f"setting must be one of {', '.join(_CONFIGS)}, got setting={setting!r}"
            )
        config = _CONFIGS[setting]
        max_step = 4 if config.uses_outermost_views else references
        super().__init__(
            backbone,
            num_classes,
            freeze_backbone,
            width,
            steps=range(max_step, max_step - references, -1),
            shared_offsets=config.estimator_offsets,
        )
        self.mask_threshold = config.mask_threshold

        candidates = list(config.candidates)
        if setting == "syn_small" and isinstance(self.backbone, HRNetBackbone):
            candidates[3] = -0.25  # a typo in the released configuration, used in training
        estimator_width = max(4, config.estimator_width * width // 512)
        self.estimator = CostVolumeEstimator(config.estimator_offsets, candidates, estimator_width)
        self.centre_reducer = create_projection(self.backbone.channels, width)

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        features = self.backbone(views.centre)
        regions = self.centre_head(features)
        estimator_input = _to_normalised_greyscale(views.take(self.estimator.offsets))
        estimate = self.estimator(estimator_input, regions)
        centre = _CentreViewWithFallback(
            features,
            *self.implicit.apply_self_attention(features),
            disparity=estimate,
            greyscale=_to_resized_greyscale(views.centre, features.shape[2:]),
            fallback=self.centre_reducer(features),
        )
        outputs = self.decode_stacks(centre, views, request)
        outputs.aux = {"centre": regions, **outputs.aux}
        outputs.disparity = estimate[:, 0]
        return outputs

    def apply_cross_attention(self, centre: CentreView, references: list[ReferenceView]) -> Tensor:
        keys, values = self.implicit.project_references(references)
        queries = repeat_for_stacks(centre.queries, keys.shape[0])
        mask = self.compute_mask(centre, references)
        # If the mask is empty, the authors' program returns NaN; attend to all tokens instead.
        mask = mask | ~mask.any(1, keepdim=True)
        return self.implicit.attention(queries, keys, values, mask)

    def align_features(
        self, features: Tensor, centre: CentreView, reference: ReferenceView
    ) -> Tensor:
        """Blend the warped `features` with the centre's, by the photometric consistency."""
        assert isinstance(centre, _CentreViewWithFallback)
        batch_size = features.shape[0]
        greyscale = _to_resized_greyscale(reference.pixels, features.shape[2:])
        greyscale = self.warp_to_centre(greyscale, centre, reference)
        confidence = (1 - (greyscale - repeat_for_stacks(centre.greyscale, batch_size)).abs()) ** 2
        warped = self.warp_to_centre(features, centre, reference)
        fallback = repeat_for_stacks(centre.fallback, batch_size)
        return fallback.lerp(warped, confidence.to(features.dtype))


def _sum_channels(pixels: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the weighted sum of `[..., 3, H, W]` as `[..., 1, H, W]`."""
    return (to_float(pixels) * get_constant(weights, pixels)[:, None, None]).sum(-3, keepdim=True)


def _to_normalised_greyscale(pixels: Tensor) -> Tensor:
    """Return the luma of `pixels` after ImageNet normalisation."""
    weights = [luma / std for luma, std in zip(_LUMA_WEIGHTS, IMAGENET_DEFAULT_STD, strict=True)]
    bias = sum(weight * mean for weight, mean in zip(weights, IMAGENET_DEFAULT_MEAN, strict=True))
    return _sum_channels(pixels, weights) - bias


def _to_resized_greyscale(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Return the luma at `size`, with red and blue swapped as in the authors' program."""
    return resize(_sum_channels(pixels, _LUMA_WEIGHTS[::-1]), size)


class LFIENetPPOptions(CommonOptions, total=False):
    """The options of LF-IENet++'s factories."""

    setting: str


@register_model
def lf_ienetpp3_hr48(**options: Unpack[LFIENetPPOptions]) -> LFIENetPP:
    """LF-IENet++ with three reference views on HRNetV2-W48."""
    return partial(LFIENetPP, references=3, backbone=HRNET48)(**options)


@register_model
def lf_ienetpp4_res50(**options: Unpack[LFIENetPPOptions]) -> LFIENetPP:
    """LF-IENet++ with four reference views on ResNet-50."""
    return partial(LFIENetPP, references=4, backbone=RESNET50)(**options)


@register_model
def lf_ienetpp3_res101(**options: Unpack[LFIENetPPOptions]) -> LFIENetPP:
    """LF-IENet++ with three reference views on ResNet-101."""
    return partial(LFIENetPP, references=3, backbone=RESNET101)(**options)
