"""LF-IENet++'s disparity estimator, with the deviations that its checkpoints were trained with."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.layers.attention import compute_attention, to_tokens
from lfzoo.layers.blocks import ConvNormAct, create_projection
from lfzoo.ops.image import resize
from lfzoo.ops.views import Offset, get_constant
from lfzoo.ops.warp import resample_along_directions

_VIEW_CHANNELS = 4
_STRIDE = 8
_STAGES = ((4, 4, 2, 2), (4, 8, 2, 8), (8, 16, 2, 2), (16, 16, 1, 2))
"""Each stage's input channels, output channels, stride and number of blocks."""


# These two return lists, because the stored keys number the layers of one flat `Sequential`.
def _create_conv_norm_2d(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.BatchNorm2d(out_channels)]


def _create_conv_norm_3d(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv3d(in_channels, out_channels, 3, 1, 1), nn.BatchNorm3d(out_channels)]


class _ResidualBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, project_shortcut: bool = True
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_create_conv_norm_2d(in_channels, out_channels, stride),
            nn.ReLU(),
            *_create_conv_norm_2d(out_channels, out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if project_shortcut:
            self.shortcut = nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class _PooledContext(nn.Sequential):
    def __init__(self, pool_size: int) -> None:
        super().__init__(nn.Conv2d(16, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.pool_size = pool_size

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        pooled = F.avg_pool2d(x, (min(self.pool_size, height), min(self.pool_size, width)))
        context = super().forward(pooled)
        return F.interpolate(context, (height, width), mode="bilinear", align_corners=True)


class ViewFeatures(nn.Module):
    """Maps greyscale views to four channels at stride 8."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            *_create_conv_norm_2d(1, 4), nn.ReLU(), *_create_conv_norm_2d(4, 4), nn.ReLU()
        )
        self.stages = nn.Sequential()
        for in_channels, channels, stride, block_count in _STAGES:
            stage = nn.Sequential(_ResidualBlock(in_channels, channels, stride))
            for _ in range(block_count - 1):
                stage.append(_ResidualBlock(channels, channels, project_shortcut=channels != 4))
            self.stages.append(stage)
        self.contexts = nn.ModuleList(_PooledContext(pool_size) for pool_size in (2, 4, 8, 16))
        self.fuse = nn.Sequential(
            *_create_conv_norm_2d(32, 16), nn.ReLU(), nn.Conv2d(16, _VIEW_CHANNELS, 1, bias=False)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.stages(self.stem(images))
        return self.fuse(torch.cat([x, *(context(x) for context in self.contexts)], dim=1))


class SemanticContext(nn.Module):
    """Attention from each candidate's cost slice to that slice's mean over each class."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = create_projection(width, width)
        self.key, self.value = (
            nn.Sequential(ConvNormAct(width, width, 1), ConvNormAct(width, width, 1))
            for _ in range(2)
        )
        self.encoding = nn.Sequential(ConvNormAct(width, width, 3), ConvNormAct(width, width, 1))

    def forward(self, cost_volume: Tensor, logits: Tensor) -> Tensor:
        batch_size, _, height, width, candidate_count = cost_volume.shape
        slices = cost_volume.permute(0, 4, 1, 2, 3).flatten(0, 1)
        regions = resize(logits, (height, width)).flatten(2).softmax(2)
        regions = regions.repeat_interleave(candidate_count, 0)
        class_means = (regions @ to_tokens(slices)).mT[..., None]
        context = compute_attention(
            self.query(slices), to_tokens(self.key(class_means)), to_tokens(self.value(class_means))
        )
        context = self.encoding(context).unflatten(0, (batch_size, candidate_count))
        return cost_volume + context.permute(0, 2, 3, 4, 1)


class CostVolumeEstimator(nn.Module):
    """Regresses the centre view's disparity at stride 8, in pixels of the input.

    Args:
        offsets: The N input views.
        candidates: The D disparities of the cost volume.
        width: The channels of the cost aggregation.
    """

    def __init__(self, offsets: Sequence[Offset], candidates: Sequence[float], width: int) -> None:
        super().__init__()
        self.offsets = tuple(offsets)
        self.candidates = tuple(candidates)
        channels = _VIEW_CHANNELS * len(offsets)
        self.view_features = ViewFeatures()
        self.view_weights = nn.Sequential(
            nn.Conv3d(channels, 170, 1), nn.ReLU(), nn.Conv3d(170, len(offsets), 1), nn.Sigmoid()
        )
        self.aggregate = nn.Sequential(
            *_create_conv_norm_3d(channels, width),
            nn.ReLU(),
            *_create_conv_norm_3d(width, width),
            nn.ReLU(),
        )
        self.residuals = nn.ModuleList(
            nn.Sequential(
                *_create_conv_norm_3d(width, width), nn.ReLU(), *_create_conv_norm_3d(width, width)
            )
            for _ in range(2)
        )
        self.context = SemanticContext(width)
        self.score = nn.Sequential(
            *_create_conv_norm_3d(width, width), nn.ReLU(), nn.Conv3d(width, 1, 3, 1, 1, bias=False)
        )

    def forward(self, images: Tensor, logits: Tensor) -> Tensor:
        """Map greyscale views `[B, N, 1, H, W]` and the centre's logits to `[B, 1, h, w]`."""
        candidates = get_constant(self.candidates, images)
        features = self.view_features(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        volume = self._build_volume(features, candidates)
        weights = self.view_weights(volume.mean((2, 3, 4), keepdim=True))
        # Deviation: channel c gets the weight of view c % N, although it belongs to view c // 4.
        cost_volume = self.aggregate(volume * weights.repeat(1, _VIEW_CHANNELS, 1, 1, 1))
        for residual in self.residuals:
            cost_volume = (cost_volume + residual(cost_volume)) / 2
        scores = self.score(self.context(cost_volume, logits))
        return (scores.float().softmax(-1) * candidates).sum(-1)

    def _build_volume(self, features: Tensor, candidates: Tensor) -> Tensor:
        """Shift features `[B, N, 4, h, w]` by each candidate: `[B, 4 * N, h, w, D]`."""
        height, width = features.shape[-2:]
        # Deviation: du shifts x and dv shifts y, each scaled by the aspect ratio.
        du, dv = get_constant(self.offsets, features).unbind(1)
        directions = torch.stack([-dv * height / width, -du * width / height], dim=1)
        shifts = (candidates / _STRIDE).view(-1, 1, 1, 1).unbind()
        slices = [
            resample_along_directions(features, shift, directions).flatten(1, 2) for shift in shifts
        ]
        return torch.stack(slices, dim=-1)
