"""The two modules that connect the centre and side branches, from CMX (Zhang et al., 2023)."""

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from lfzoo.layers.blocks import BatchNorm2d
from lfzoo.models.cmnext.layers import (
    create_conv,
    create_depthwise_conv,
    create_linear,
    merge_heads,
    split_heads,
)
from lfzoo.ops.image import disable_autocast


class FeatureRectification(nn.Module):
    """Adds each branch to the other, with channel weights and spatial weights."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel_weights = nn.Sequential(
            create_linear(4 * channels, 4 * channels),
            nn.ReLU(),
            create_linear(4 * channels, 2 * channels),
            nn.Sigmoid(),
        )
        self.spatial_weights = nn.Sequential(
            create_conv(2 * channels, channels), nn.ReLU(), create_conv(channels, 2), nn.Sigmoid()
        )

    def forward(self, centre: Tensor, side_features: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([centre, side_features], dim=1)
        pooled = torch.cat([x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)], dim=1)
        centre_channel_weights, side_channel_weights = self.channel_weights(pooled).chunk(2, dim=1)
        centre_spatial_weights, side_spatial_weights = self.spatial_weights(x).chunk(2, dim=1)
        return (
            centre + side_features * (side_channel_weights + side_spatial_weights) / 2,
            side_features + centre * (centre_channel_weights + centre_spatial_weights) / 2,
        )


class CrossPath(nn.Module):
    """One branch's half of the linear cross-attention: it queries the other branch's context."""

    def __init__(self, channels: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.expand = create_linear(channels, 2 * channels)
        self.key_value = create_linear(channels, 2 * channels, bias=False)
        self.contract = create_linear(2 * channels, channels)
        self.norm = LayerNorm2d(channels, eps=1e-5)

    def compute_context(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the expanded features and their context, `[B, heads, C / heads, C / heads]`."""
        expanded = self.expand(x).relu()
        keys, values = self.key_value(expanded.chunk(2, dim=1)[1]).chunk(2, dim=1)
        with disable_autocast(x):  # the sum over all positions would overflow float16
            keys = split_heads(keys, self.head_count).float()
            values = split_heads(values, self.head_count).float()
            context = (keys.mT @ values / keys.shape[-1] ** 0.5).softmax(-2)
        return expanded, context.to(expanded.dtype)

    def forward(self, x: Tensor, expanded_features: Tensor, other_context: Tensor) -> Tensor:
        residual, queries = expanded_features.chunk(2, dim=1)
        attended = merge_heads(split_heads(queries, self.head_count) @ other_context, x.shape[2:])
        return self.norm(x + self.contract(torch.cat([residual, attended], dim=1)))


class FeatureFusion(nn.Module):
    """Applies cross-attention between the two branches, and merges them into one feature map."""

    def __init__(self, channels: int, head_count: int) -> None:
        super().__init__()
        self.centre = CrossPath(channels, head_count)
        self.side = CrossPath(channels, head_count)
        self.shortcut = create_conv(2 * channels, channels, bias=False)
        self.merge = nn.Sequential(
            create_conv(2 * channels, channels),
            create_depthwise_conv(channels, 3),
            nn.ReLU(),
            create_conv(channels, channels),
            BatchNorm2d(channels),
        )
        self.norm = BatchNorm2d(channels)

    def forward(self, centre: Tensor, side_features: Tensor) -> Tensor:
        centre_expanded, centre_context = self.centre.compute_context(centre)
        side_expanded, side_context = self.side.compute_context(side_features)
        centre = self.centre(centre, centre_expanded, side_context)
        side_features = self.side(side_features, side_expanded, centre_context)
        x = torch.cat([centre, side_features], dim=1)
        return self.norm(self.shortcut(x) + self.merge(x))
