"""SegFormer's all-MLP decoder, and its inference optimisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lfzoo.layers.blocks import BatchNorm2d, can_fold_norm, fold_norm
from lfzoo.models.cmnext.layers import contains_only, create_conv, create_linear
from lfzoo.ops.image import resize


class SegFormerDecoder(nn.Module):
    """Projects each stage's features to `width`, resizes them to the first stage's, and fuses."""

    def __init__(self, stage_channels: Sequence[int], width: int, bias: bool = False) -> None:
        super().__init__()
        self.projections = nn.ModuleList(create_linear(c, width) for c in stage_channels)
        self.fuse = create_conv(len(stage_channels) * width, width, bias=bias)
        self.norm = BatchNorm2d(width)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        projected = [
            resize(projection(x), features[0].shape[2:])
            for projection, x in zip(self.projections, features, strict=True)
        ]
        return self.norm(self.fuse(torch.cat(projected[::-1], dim=1))).relu()

    def for_inference(self) -> nn.Module:
        if contains_only(self.projections, nn.Conv2d) and can_fold_norm(self.fuse, self.norm):
            return FoldedDecoder(self)
        return self


class FoldedDecoder(nn.Module):
    """A `SegFormerDecoder` in eval mode, with a fourteenth of its FLOPs.

    Everything before the ReLU is linear, so each stage needs one layer at its own resolution.
    """

    def __init__(self, module: Any) -> None:
        super().__init__()
        fuse = fold_norm(module.fuse, module.norm)
        assert fuse.bias is not None
        stage_count = len(module.projections)
        fuse_weights = fuse.weight.flatten(1).chunk(stage_count, dim=1)[::-1]
        self.projections = nn.ModuleList()
        for projection, fuse_weight in zip(module.projections, fuse_weights, strict=True):
            with torch.device("meta"):
                folded = create_linear(projection.in_channels, projection.out_channels)
            weight = fuse_weight @ projection.weight.flatten(1)
            folded.weight = nn.Parameter(weight[..., None, None])
            folded.bias = nn.Parameter(fuse_weight @ projection.bias + fuse.bias / stage_count)
            self.projections.append(folded)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        output, *coarser = (
            projection(x) for projection, x in zip(self.projections, features, strict=True)
        )
        for x in coarser:
            output += resize(x, output.shape[2:])
        return output.relu_()
