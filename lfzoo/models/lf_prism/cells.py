"""Rearrange maps between pixels and square cells."""

import torch
from torch import Tensor


def split_into_cells(feature_maps: Tensor, cell_size: int) -> Tensor:
    """Rearrange `[B, C, h * cell_size, w * cell_size]` as `[B, h, w, cell_size ** 2, C]`."""
    split = feature_maps.unflatten(2, (-1, cell_size)).unflatten(4, (-1, cell_size))
    return split.permute(0, 2, 4, 3, 5, 1).flatten(3, 4)


def merge_cells(cell_features: Tensor, cell_size: int) -> Tensor:
    """Invert `split_into_cells`."""
    split = cell_features.unflatten(3, (cell_size, cell_size)).transpose(2, 3)
    return split.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def compute_cell_distances(cell_size: int, window_size: int) -> Tensor:
    """Return the squared distance, in cells, from each pixel of a cell to each cell around it.

    Returns:
        `[cell_size ** 2, window_size ** 2]`.
    """
    pixel_positions = (torch.arange(cell_size) + 0.5) / cell_size - 0.5
    cell_positions = torch.arange(window_size) - window_size // 2
    distances = (pixel_positions[:, None] - cell_positions).square()
    distances = distances[:, None, :, None] + distances[None, :, None, :]
    return distances.reshape(cell_size**2, window_size**2)
