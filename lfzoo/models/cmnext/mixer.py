"""The parallel pooling mixer (PPX), the block of CMNeXt's side branch."""

import torch
import torch.nn.functional as F
from timm.layers import DropPath, EcaModule
from torch import Tensor, nn

from lfzoo.layers.blocks import BatchNorm2d
from lfzoo.models.cmnext.layers import MixFeedForward, create_conv, create_depthwise_conv

_POOL_SIZES = (3, 7, 11)


def compute_window_mean(x: Tensor, size: int) -> Tensor:
    """Average `[B, C, h, w]` over a square around each position, excluding the padding."""
    x = F.avg_pool2d(x, (size, 1), 1, (size // 2, 0), count_include_pad=False)
    return F.avg_pool2d(x, (1, size), 1, (0, size // 2), count_include_pad=False)


class ParallelPooling(nn.Module):
    """Gates the features by their averages over windows of several sizes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.local = create_depthwise_conv(channels, 7)
        self.weigh = create_conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        local = self.local(x)
        pooled = sum((compute_window_mean(local, size) for size in _POOL_SIZES), local)
        return x * (1 + self.weigh(pooled).sigmoid())


class PoolingMixer(nn.Module):
    """Parallel pooling, then a feed-forward layer with channel attention on its skip connection."""

    def __init__(self, channels: int, hidden_channels: int, drop_rate: float) -> None:
        super().__init__()
        self.norm1 = BatchNorm2d(channels)
        self.pooling = ParallelPooling(channels)
        self.pooling_scale = nn.Parameter(torch.full((channels,), 0.01))
        self.channel_gate = EcaModule(kernel_size=3)
        self.norm2 = BatchNorm2d(channels)
        self.feed_forward = MixFeedForward(channels, hidden_channels, create_conv)
        self.feed_forward_scale = nn.Parameter(torch.full((channels,), 0.01))
        self.drop = DropPath(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.pooling(self.norm1(x))
        x = x + self.drop(pooled * self.pooling_scale[:, None, None])
        mixed = self.feed_forward(self.norm2(x))
        return self.channel_gate(x) + self.drop(mixed * self.feed_forward_scale[:, None, None])
