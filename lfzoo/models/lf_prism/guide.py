"""LF-Prism's full-size stage: which cell each pixel belongs to, and which of its two layers.

The guide sees colour and matching costs but no classes, so one set of its weights serves every
backbone, and stays frozen when a user fine-tunes to other classes.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from lfzoo.layers.angular import normalise_pixels
from lfzoo.models.lf_prism.cells import compute_cell_distances, merge_cells, split_into_cells
from lfzoo.models.lf_prism.matching import COST_CHANNELS, PLANES
from lfzoo.ops.image import list_shifted_maps, resize

CELL_SIZE = 8
"""The height and width of a cell, in pixels."""
LAYER_COUNT = 2
"""A cell has features for its foreground, and for its background."""
_WIDTHS = (32, 48, 64, 96)
_CANDIDATE_COUNT = 9 * LAYER_COUNT


def _create_conv_relu(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.ReLU(inplace=True))


def _gather_candidates(layer_features: Tensor) -> Tensor:
    """Rearrange `[B, 2C, h, w]` as `[B, h, w, 18, C]`: both layers of the 3x3 cells around each."""
    shifted = [maps.permute(0, 2, 3, 1) for maps in list_shifted_maps(layer_features)]
    return torch.stack(shifted, dim=3).unflatten(4, (LAYER_COUNT, -1)).flatten(3, 4)


class Guide(nn.Module):
    """A small U-Net over the image and the plane sweep."""

    detail_channels = _WIDTHS[0]
    context_channels = _WIDTHS[-1]

    def __init__(self) -> None:
        super().__init__()
        detail_channels, context_channels = self.detail_channels, self.context_channels
        self.stem = _create_conv_relu(3 + COST_CHANNELS, detail_channels)
        self.down = nn.ModuleList(
            nn.Sequential(_create_conv_relu(narrow, wide, stride=2), _create_conv_relu(wide, wide))
            for narrow, wide in pairwise(_WIDTHS)
        )
        self.narrow = nn.ModuleList(
            nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(_WIDTHS)
        )
        self.up = nn.ModuleList(_create_conv_relu(width, width) for width in _WIDTHS[:-1])
        self.context = _create_conv_relu(context_channels + detail_channels, context_channels)
        self.keys = nn.Conv2d(context_channels, LAYER_COUNT * detail_channels, 1)
        self.planes = nn.Conv2d(detail_channels, len(PLANES) + 1, 1)
        # Untrained, it selects the last class, "no plane", which retains the coarse disparity.
        nn.init.zeros_(self.planes.weight)
        self.planes.bias = nn.Parameter(10 * torch.eye(len(PLANES) + 1)[-1])
        # The attention's position bias, equal for both layers at first.
        position_bias = -2.5 * compute_cell_distances(CELL_SIZE, 3).T
        self.nearness = nn.Parameter(position_bias.repeat_interleave(LAYER_COUNT, 0).contiguous())

    def forward(self, image: Tensor, costs: Tensor) -> dict[str, Tensor]:
        """Compute each pixel's attention weights over the layers of the cells around it.

        Args:
            image: `[B, 3, H, W]`, where H and W are multiples of 8.
            costs: `[B, COST_CHANNELS, H, W]`.

        Returns:
            `detail` `[B, 32, H, W]`, `context` `[B, 96, H / 8, W / 8]`, and the `weights` of each
            cell's 64 pixels, `[B, 18 * 64, H / 8, W / 8]`.
        """
        image = normalise_pixels(image).to(costs.dtype, memory_format=torch.channels_last)
        inputs = torch.cat([image, costs], dim=1)
        levels = [self.stem(inputs.contiguous(memory_format=torch.channels_last))]
        for down in self.down:
            levels.append(down(levels[-1]))
        detail = coarse = levels.pop()
        for index in reversed(range(len(levels))):
            upsampled = resize(self.narrow[index](detail), levels[index].shape[2:])
            detail = self.up[index](upsampled.add_(levels[index]))

        queries = split_into_cells(detail, CELL_SIZE)
        context = self.context(torch.cat([coarse, queries.mean(3).permute(0, 3, 1, 2)], dim=1))
        scores = _gather_candidates(self.keys(context) / 4) @ queries.mT
        weights = scores.add_(self.nearness.to(scores.dtype)).softmax(3)
        return {
            "detail": detail,
            "context": context,
            "weights": weights.flatten(3).permute(0, 3, 1, 2),
        }


class LayerCompositor(nn.Module):
    """Computes each cell's two layers of features, and mixes them by the guide's weights."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            _create_conv_relu(in_channels + Guide.context_channels, in_channels),
            nn.Conv2d(in_channels, in_channels, 3, padding=1),
        )
        self.layers = nn.Conv2d(in_channels, LAYER_COUNT * out_channels, 1)
        self.detail = nn.Conv2d(Guide.detail_channels, out_channels, 1, bias=False)

    def compute_layers(self, cell_features: Tensor, guide_context: Tensor) -> Tensor:
        """Map cells of any resolution to `[B, 2 * out_channels, h, w]` on the guide's grid."""
        x = resize(cell_features, guide_context.shape[2:])
        return self.layers(x + self.mix(torch.cat([x, guide_context.to(x.dtype)], dim=1)))

    def forward(self, layer_features: Tensor, weights: Tensor, guide_detail: Tensor) -> Tensor:
        """Return features `[B, out_channels, H, W]`."""
        dtype = layer_features.dtype
        weights = weights.permute(0, 2, 3, 1).unflatten(3, (_CANDIDATE_COUNT, -1)).to(dtype)
        mixture = merge_cells(weights.mT @ _gather_candidates(layer_features), CELL_SIZE)
        return self.detail(guide_detail.to(dtype)).add_(mixture)
