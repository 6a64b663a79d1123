"""LF-Prism's semantic decoder, and the guided upsampler of the `.street` weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.layers.angular import normalise_pixels
from lfzoo.layers.blocks import ConvNormAct
from lfzoo.models.lf_prism.cells import compute_cell_distances, merge_cells, split_into_cells
from lfzoo.models.lf_prism.cues import CUE_CHANNELS, compress_disparity_step
from lfzoo.ops.image import average_boxes

CELLS_PER_PATCH = 2
PIXELS_PER_CELL = 4
_WINDOW_SIZE = 5


class _MixerBlock(nn.Module):
    """Mixes patches `[B, h, w, C]` with their neighbours and with the mean over the image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.near = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.far = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.ReLU(inplace=True),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        local_context = self.near(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        global_context = self.far(x.mean((1, 2), keepdim=True))
        return x + self.mlp(x + local_context + global_context)


class SemanticDecoder(nn.Module):
    """Maps backbone features `[B, in_channels, h, w]` to cells `[B, out_channels, 2h, 2w]`."""

    def __init__(self, in_channels: int, width: int, out_channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(in_channels, width),
            nn.LayerNorm(width),
            _MixerBlock(width),
            _MixerBlock(width),
            nn.LayerNorm(width),
            nn.Linear(width, out_channels * CELLS_PER_PATCH**2),
        )

    def forward(self, features: Tensor) -> Tensor:
        patches = self.layers(features.permute(0, 2, 3, 1))
        return merge_cells(patches.unflatten(3, (CELLS_PER_PATCH**2, -1)), CELLS_PER_PATCH)


def _gather_windows(cell_features: Tensor) -> Tensor:
    """Rearrange `[B, C, h, w]` as `[B, h, w, 25, C]`: the 5x5 cells around each cell."""
    height, width = cell_features.shape[2:]
    device = cell_features.device
    steps = torch.arange(_WINDOW_SIZE, device=device) - _WINDOW_SIZE // 2
    rows = (torch.arange(height, device=device)[:, None] + steps).clamp(0, height - 1)
    columns = (torch.arange(width, device=device)[:, None] + steps).clamp(0, width - 1)
    indices = (rows[:, None, :, None] * width + columns[:, None]).flatten()
    tokens = cell_features.permute(0, 2, 3, 1).flatten(1, 2)
    return tokens.index_select(1, indices).unflatten(1, (height, width, _WINDOW_SIZE**2))


class GuidedUpsampler(nn.Module):
    """Upsamples cells by a factor of four, guided by the image and the geometry cues.

    Each pixel attends to the cells around it, with a penalty for those at another disparity.
    """

    def __init__(
        self, in_channels: int, out_channels: int, guide_channels: int = 24, key_channels: int = 16
    ) -> None:
        super().__init__()
        pooled_channels = in_channels // 2
        self.split_sizes = [key_channels, out_channels]
        self.guide = nn.Sequential(
            ConvNormAct(3 + CUE_CHANNELS, guide_channels, 3),
            ConvNormAct(guide_channels, guide_channels, 3),
        )
        self.pool = ConvNormAct(guide_channels, pooled_channels, PIXELS_PER_CELL, PIXELS_PER_CELL)
        self.gate = nn.Conv2d(pooled_channels, in_channels, 1)
        self.fuse = ConvNormAct(in_channels + pooled_channels, in_channels, 3)
        self.key_value = nn.Conv2d(in_channels + pooled_channels, key_channels + out_channels, 1)
        self.query = nn.Conv2d(guide_channels, key_channels + 1, 1)
        self.detail = nn.Conv2d(guide_channels, out_channels, 1)
        self.refine = ConvNormAct(out_channels, out_channels, 3)
        # The attention's position bias.
        self.nearness = nn.Parameter(-compute_cell_distances(PIXELS_PER_CELL, _WINDOW_SIZE))

    def forward(self, cell_features: Tensor, image: Tensor, geometry_cues: Tensor) -> Tensor:
        disparity = geometry_cues[:, :1]
        inputs = torch.cat([normalise_pixels(image), disparity.abs(), geometry_cues[:, 1:]], dim=1)
        guide = self.guide(inputs.contiguous(memory_format=torch.channels_last))
        pooled = self.pool(guide)
        gated = cell_features * self.gate(pooled).sigmoid()
        cell_features = cell_features + self.fuse(torch.cat([gated, pooled], dim=1))

        key_values = self.key_value(torch.cat([cell_features, pooled], dim=1))
        keys, values = key_values.split(self.split_sizes, dim=1)
        queries = split_into_cells(self.query(guide), PIXELS_PER_CELL)
        cell_disparity = _gather_windows(average_boxes(disparity, PIXELS_PER_CELL)).mT
        steps = split_into_cells(disparity, PIXELS_PER_CELL) - cell_disparity
        scores = queries[..., 1:] @ _gather_windows(keys).mT + self.nearness
        scores = scores - F.softplus(queries[..., :1] + 1) * compress_disparity_step(steps)
        attended = scores.softmax(-1).to(values.dtype) @ _gather_windows(values)
        features = merge_cells(attended, PIXELS_PER_CELL)
        return features + self.refine(features + self.detail(guide))
