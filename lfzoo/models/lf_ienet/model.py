"""LF-IENet (CVPR 2023): implicit feature integration and explicit feature propagation."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Unpack

import torch
from torch import Tensor, nn

from lfzoo.core.base import CommonOptions, LightFieldModel, Outputs, Request
from lfzoo.core.protocols import Protocol
from lfzoo.core.registry import register_model
from lfzoo.errors import LFZooValueError
from lfzoo.layers.backbone import HRNET48, RESNET50, HRNetBackbone, create_backbone
from lfzoo.layers.blocks import Classifier, ConvNormAct, create_auxiliary_head
from lfzoo.models.lf_ienet.branches import (
    CentreView,
    ExplicitPropagation,
    ImplicitIntegration,
    ReferenceView,
)
from lfzoo.models.lf_ienet.joins import Join
from lfzoo.models.lf_ienet.protocol import LFIENetAuthorsProtocol
from lfzoo.models.lf_ienet.stacks import (
    DIRECTIONS,
    encode_views,
    iter_stack_batches,
    merge_outputs,
    repeat_for_stacks,
)
from lfzoo.ops.image import resize
from lfzoo.ops.views import CENTRE, Offset, Views, list_ray_offsets
from lfzoo.ops.warp import resample_along_directions

_MASK_WEIGHT = 0.2


class ImplicitExplicitNet(LightFieldModel):
    """The architecture that LF-IENet and LF-IENet++ share.

    A stack is the centre view and the reference views along one ray. Training decodes one stack,
    and prediction averages all eight.

    Args:
        backbone: The name of a timm model.
        num_classes: The number of classes.
        freeze_backbone: Whether the backbone's weights and statistics are fixed.
        width: The channels of both branches.
        steps: Each reference view's distance from the centre, the largest first.
        shared_offsets: Other views that every stack reads.
        implicit: Whether there is cross-attention.
        explicit: Whether there is an explicit branch.
        refine_disparity: Whether there is a network that refines the input disparity.
    """

    protocols = {"default": Protocol(), "authors": LFIENetAuthorsProtocol()}  # noqa: RUF012
    lower_precision = "float16"
    mask_threshold: float
    """The displacement, in pixels, above which a reference's token is inconsistent."""

    def __init__(
        self,
        backbone: str,
        num_classes: int,
        freeze_backbone: bool,
        width: int,
        steps: Sequence[int],
        *,
        shared_offsets: Sequence[Offset] = (),
        implicit: bool = True,
        explicit: bool = True,
        refine_disparity: bool = False,
    ) -> None:
        super().__init__(num_classes)
        self.stacks = [list_ray_offsets(ray, steps) for ray in DIRECTIONS] if steps else [[]]
        self._training_views = tuple(
            tuple(dict.fromkeys([CENTRE, *shared_offsets, *stack])) for stack in self.stacks
        )
        self.views = tuple(
            dict.fromkeys(offset for offsets in self._training_views for offset in offsets)
        )

        self.backbone = create_backbone(backbone, frozen=freeze_backbone)
        channels = self.backbone.channels
        # HRNet's features have stride 4, and attention runs at stride 8.
        is_hrnet = isinstance(self.backbone, HRNetBackbone)
        self.implicit = ImplicitIntegration(
            channels, width, len(steps) if implicit else 0, stride=2 if is_hrnet else 1
        )
        self.explicit = ExplicitPropagation(channels, width, len(steps)) if explicit else None
        self.refinement = _create_refinement(max(1, width // 8)) if refine_disparity else None
        self.join = Join(width, 2 if explicit else 1)
        self.classifier = Classifier(width, num_classes)

        centre_head_width = channels * width // 1024 if is_hrnet else width // 2
        self.centre_head = create_auxiliary_head(channels, centre_head_width, num_classes)
        self.aligned_heads = nn.ModuleList(
            create_auxiliary_head(width, width // 2, num_classes) for _ in steps if explicit
        )

    @property
    def training_views(self) -> tuple[tuple[Offset, ...], ...]:
        return self._training_views

    def aux_weight(self, name: str) -> float:
        return 0.4 if name == "centre" else 0.1

    def decode_stacks(self, centre: CentreView, views: Views, request: Request) -> Outputs:
        """Run the backbone and `decode_stack` on each stack that `request` selects.

        Args:
            centre: The encoded centre view.
            views: The light fields, from which the reference views are read.
            request: Which stacks and optional outputs to compute.

        Returns:
            Logits `[B, C, h, w]` for each stack.
        """
        outputs = []
        for pixels, offsets in iter_stack_batches(views, self.stacks, request):
            features = encode_views(self.backbone, pixels)
            references = [ReferenceView(*x) for x in zip(pixels, offsets, features, strict=True)]
            outputs.append(self.decode_stack(centre, references, request))
        return merge_outputs(outputs, views.pixels.shape[0])

    def decode_stack(
        self, centre: CentreView, references: list[ReferenceView], request: Request
    ) -> Outputs:
        """Run both branches, their join and the classifier.

        Args:
            centre: The encoded centre view.
            references: One stack for each sample, from the farthest view to the nearest.
            request: Which optional outputs to compute.

        Returns:
            One map of logits, at the resolution of the backbone's features.
        """
        cross_attended = None
        if self.implicit.reference_keys:
            cross_attended = self.apply_cross_attention(centre, references)
        integrated = self.implicit(centre, cross_attended)

        aligned = []
        if self.explicit:
            for reducer, reference in zip(self.explicit.reducers, references, strict=True):
                aligned.append(self.align_features(reducer(reference.features), centre, reference))
            features = self.join(self.explicit(aligned), integrated)
        else:
            features = self.join(resize(integrated, centre.features.shape[2:]))

        aux = {}
        if request.aux:
            aux = {f"aligned{i}": head(aligned[i]) for i, head in enumerate(self.aligned_heads)}
        return Outputs([self.classifier(features)], features if request.features else None, aux)

    def apply_cross_attention(self, centre: CentreView, references: list[ReferenceView]) -> Tensor:
        """Attend from the centre's queries to the tokens of all references.

        Args:
            centre: The encoded centre view.
            references: One stack for each sample.

        Returns:
            `[B, width, h, w]`, at the resolution of the queries.
        """
        raise NotImplementedError

    def compute_mask(self, centre: CentreView, references: list[ReferenceView]) -> Tensor:
        """Return which reference tokens are inconsistent, as bool `[B, N]` (equation 2)."""
        disparity = centre.sample_disparity(
            centre.queries.shape[2:], references[0].offsets.shape[0]
        )
        magnitude = disparity.flatten(1).abs()
        displacements = [magnitude * reference.offsets.norm(dim=2) for reference in references]
        return torch.cat(displacements, dim=1) > self.mask_threshold

    def align_features(
        self, features: Tensor, centre: CentreView, reference: ReferenceView
    ) -> Tensor:
        """Align a reference's `features` with the centre view.

        Args:
            features: `[B, width, h, w]`.
            centre: The encoded centre view.
            reference: The view that `features` belong to.

        Returns:
            `[B, width, h, w]`.
        """
        return self.warp_to_centre(features, centre, reference)

    def warp_to_centre(self, x: Tensor, centre: CentreView, reference: ReferenceView) -> Tensor:
        """Warp `x`, a `[B, C, h, w]` map of `reference`, by the centre's disparity."""
        scale = self.backbone.get_disparity_scale(reference.pixels.shape[-1], x.shape[-1])
        disparity = centre.sample_disparity(x.shape[2:], x.shape[0]) * scale
        return resample_along_directions(x[:, None], disparity, reference.offsets, stretch=True)[
            :, 0
        ]


def _create_refinement(width: int) -> nn.Sequential:
    """Create the five layers that predict a residual for the disparity."""
    channel_pairs = pairwise([1, width, width, width, width, 1])
    return nn.Sequential(*(ConvNormAct(*channels, 3) for channels in channel_pairs))


class LFIENet(ImplicitExplicitNet):
    """LF-IENet. The last three options are the ablations of the paper's table 3.

    Args:
        backbone: The name of a timm model.
        references: The number of reference views in a stack, 1 to 4.
        num_classes: The number of classes.
        freeze_backbone: Whether the backbone's weights and statistics are fixed.
        width: The channels of both branches.
        implicit: Whether there is cross-attention.
        explicit: Whether there is an explicit branch.
        mask: Whether cross-attention has its mask term.
    """

    mask_threshold = 0.8

    def __init__(
        self,
        backbone: str,
        references: int,
        num_classes: int = 14,
        freeze_backbone: bool = False,
        width: int = 512,
        implicit: bool = True,
        explicit: bool = True,
        mask: bool = True,
    ) -> None:
        if references not in (1, 2, 3, 4):
            raise LFZooValueError(f"references must be 1, 2, 3 or 4, got references={references!r}")
        super().__init__(
            backbone,
            num_classes,
            freeze_backbone,
            width,
            steps=range(references, 0, -1) if implicit or explicit else (),
            implicit=implicit,
            explicit=explicit,
            refine_disparity=explicit,  # only the warp passes a gradient to the refinement
        )
        self.mask = mask and implicit
        self.needs_disparity = explicit or self.mask

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        centre = self.encode_centre(self.backbone(views.centre), disparity)
        outputs = self.decode_stacks(centre, views, request)
        if request.aux:
            outputs.aux = {"centre": self.centre_head(centre.features), **outputs.aux}
        return outputs

    def encode_centre(self, features: Tensor, disparity: Tensor | None) -> CentreView:
        """Apply self-attention to the centre view, and refine its disparity.

        Args:
            features: The backbone's output for the centre view, `[B, C, h, w]`.
            disparity: `[B, H, W]`, or None if the model needs none.

        Returns:
            The input of `decode_stack`.
        """
        if disparity is not None:
            disparity = disparity[:, None]
            if self.refinement:
                disparity = disparity + self.refinement(disparity)
        return CentreView(features, *self.implicit.apply_self_attention(features), disparity)

    def apply_cross_attention(self, centre: CentreView, references: list[ReferenceView]) -> Tensor:
        keys, values = self.implicit.project_references(references)
        queries = repeat_for_stacks(centre.queries, keys.shape[0])
        attended = self.implicit.attention(queries, keys, values)
        if not self.mask:
            return attended
        # The mask term of equation 3 is the same vector for every query.
        mask = self.compute_mask(centre, references)[..., None]
        return attended + _MASK_WEIGHT * (values * mask).mean(1)[..., None, None]


class LFIENetOptions(CommonOptions, total=False):
    """The options of LF-IENet's factories."""

    implicit: bool
    explicit: bool
    mask: bool


def _register_variant(reference_count: int, suffix: str, backbone: str) -> None:
    def create_variant(**options: Unpack[LFIENetOptions]) -> LFIENet:
        return partial(LFIENet, references=reference_count, backbone=backbone)(**options)

    create_variant.__name__ = f"lf_ienet{reference_count}_{suffix}"
    register_model(create_variant)


for _reference_count in (1, 2, 3, 4):
    _register_variant(_reference_count, "res50", RESNET50)
    _register_variant(_reference_count, "hr48", HRNET48)


@register_model
def lf_ienet3_vits(**options: Unpack[LFIENetOptions]) -> LFIENet:
    """LF-IENet with narrow branches on a frozen DINOv2-S."""
    create = partial(LFIENet, backbone="vit_small_patch14_dinov2", freeze_backbone=True, width=64)
    return create(references=3, **options)
