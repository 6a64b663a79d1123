"""LFRSNet's two light-field features, and the attention that weights them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.layers.angular import build_epi_input, init_as_plane_sweep, normalise_pixels
from lfzoo.layers.blocks import BatchNorm2d
from lfzoo.ops.image import split_into_chunks
from lfzoo.ops.views import Views, circle_groups, list_ray_epi_offsets

_CIRCLE_DILATIONS = ((1, 2, 3), (1, 2, 4), (1, 3, 5), (1, 4, 8))
_NEGATIVE_SLOPE = 0.1
_CIRCLE_BATCH_ELEMENTS = 2**22


def _create_input_conv(in_channels: int, width: int) -> nn.Conv2d:
    """Create the convolution that downsamples views to the stride of the ResNet's stem."""
    return nn.Conv2d(in_channels, width, 7, stride=4, padding=3)


class ResBlock(nn.Module):
    """Two 3x3 convolutions and a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.leaky_relu_(self.first(x), _NEGATIVE_SLOPE))


class ResASPP(nn.Module):
    """Atrous spatial pyramid pooling with a skip connection."""

    def __init__(self, width: int, dilation_rates: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
            for dilation in dilation_rates
        )
        self.fuse = nn.Conv2d(len(dilation_rates) * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = torch.cat([branch(x) for branch in self.branches], dim=1)
        return x + self.fuse(F.leaky_relu_(pyramid, _NEGATIVE_SLOPE))


class ContextualFeature(nn.Module):
    """LFCF (section 3.1): encodes each surrounding view, with weights shared within a circle."""

    def __init__(self, grid: int, width: int) -> None:
        super().__init__()
        self.circles = circle_groups((grid, grid))
        self.offsets = [offset for circle in self.circles for offset in circle]
        self.branches = nn.ModuleList()
        for index in range(len(self.circles)):
            dilation_rates = _CIRCLE_DILATIONS[min(index, len(_CIRCLE_DILATIONS) - 1)]
            branch = nn.Sequential(
                _create_input_conv(3, width),
                ResASPP(width, dilation_rates),
                ResBlock(width),
                ResASPP(width, dilation_rates),
                ResBlock(width),
            )
            self.branches.append(branch)

    def forward(self, views: Views) -> Tensor:
        features: list[Tensor] = []
        view_elements = views.pixels[:, 0].numel()
        for branch, circle in zip(self.branches, self.circles, strict=True):
            # A circle is one batch, unless its views are so large that chunks are faster.
            for chunk in split_into_chunks(
                len(circle), view_elements, views.pixels, _CIRCLE_BATCH_ELEMENTS
            ):
                images = normalise_pixels(views.take(circle[chunk]).transpose(0, 1).flatten(0, 1))
                encoded = branch(images.contiguous(memory_format=torch.channels_last))
                # Scaled, because 80 similar views would otherwise dominate the other features.
                features.extend(
                    (encoded / len(self.offsets)).unflatten(0, (-1, views.pixels.shape[0])).unbind()
                )
        return torch.cat(features, dim=1)


class GeometricFeature(nn.Module):
    """LFGF (section 3.2): encodes each of the eight RayEPI stacks with three ResBlocks."""

    def __init__(self, grid: int, width: int) -> None:
        super().__init__()
        self.stacks = list_ray_epi_offsets(grid // 2)
        self.offsets = [offset for stack in self.stacks for offset in stack]
        self.branches = nn.ModuleList(
            nn.Sequential(
                init_as_plane_sweep(_create_input_conv(3 * len(stack), width), stack),
                nn.LeakyReLU(_NEGATIVE_SLOPE),
                BatchNorm2d(width),
                *(ResBlock(width) for _ in range(3)),
            )
            for stack in self.stacks
        )

    def forward(self, views: Views) -> Tensor:
        features = [
            branch(build_epi_input(views, stack).contiguous(memory_format=torch.channels_last))
            for branch, stack in zip(self.branches, self.stacks, strict=True)
        ]
        return torch.cat(features, dim=1)


class GroupAttention(nn.Module):
    """Weights each group of channels (a view, a ray or a stem channel) by position (section 3.3).

    The paper concatenates three features and applies one 1x1 convolution. `join` is the slice of
    that convolution that reads this feature, so the three outputs are summed.
    """

    def __init__(self, in_channels: int, group_count: int, out_channels: int) -> None:
        super().__init__()
        self.weights = nn.Conv2d(in_channels, group_count, 1)
        self.join = nn.Conv2d(in_channels, out_channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weights(x).sigmoid().permute(0, 2, 3, 1)[..., None]
        groups = x.permute(0, 2, 3, 1).unflatten(3, (weights.shape[3], -1))
        return self.join((groups * weights).flatten(3).permute(0, 3, 1, 2))
