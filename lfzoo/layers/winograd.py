"""Winograd's F(4x4, 3x3) algorithm: a 3x3 convolution with a quarter of the multiplications.

cuDNN selects such algorithms itself. On a CPU, torch always convolves directly.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.ops.image import split_into_chunks

_TILE_SIZE = 4
_INPUT_TILE_SIZE = _TILE_SIZE + 2
# With these interpolation points, the rounding error is smaller than with 0, +-1 and +-2.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
# Below these sizes, the transforms cost more than they save.
_MIN_CHANNELS = 256
_MIN_PIXELS = 2048


def _build_vandermonde(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
    finite_rows = np.vander(_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _to_2d_transform(matrix: np.ndarray) -> Tensor:
    """Return the matrix that applies `matrix` to both axes of a flattened tile."""
    return torch.from_numpy(np.kron(matrix, matrix)).float()


_INPUT_TRANSFORM = _to_2d_transform(np.linalg.inv(_build_vandermonde(_INPUT_TILE_SIZE)).T)
_KERNEL_TRANSFORM = _to_2d_transform(_build_vandermonde(3))
_OUTPUT_TRANSFORM = _to_2d_transform(_build_vandermonde(_TILE_SIZE).T)


def convolve_winograd(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.conv2d(x, weight, bias, padding=1)` in float32 on a CPU.

    Args:
        x: `[B, C, H, W]`.
        weight: `[K, C, 3, 3]`.
        bias: `[K]`.

    Returns:
        `[B, K, H, W]`, channels last.
    """
    batch_size, in_channels, height, width = x.shape
    out_channels = weight.shape[0]
    kernels = _KERNEL_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    kernels = kernels.view(-1, out_channels, in_channels).mT
    row_count, column_count = -(-height // _TILE_SIZE), -(-width // _TILE_SIZE)
    output = x.new_empty(batch_size, row_count, _TILE_SIZE, column_count, _TILE_SIZE, out_channels)
    row_elements = _INPUT_TILE_SIZE**2 * column_count * max(in_channels, out_channels)
    for image, output_tiles in zip(x.permute(0, 2, 3, 1), output, strict=True):
        for rows in split_into_chunks(row_count, row_elements, x, 2**22):
            tiles = _extract_tiles(image, rows, column_count)
            tiles = (_INPUT_TRANSFORM @ tiles.flatten(1)).view_as(tiles)
            tiles = _OUTPUT_TRANSFORM @ (tiles @ kernels).flatten(1)
            tiles = tiles.view(_TILE_SIZE, _TILE_SIZE, -1, column_count, out_channels)
            output_tiles[rows] = (tiles if bias is None else tiles.add_(bias)).permute(
                2, 0, 3, 1, 4
            )
    output = output.flatten(3, 4).flatten(1, 2)[:, :height, :width]
    return output.contiguous().permute(0, 3, 1, 2)


def _extract_tiles(image: Tensor, tile_rows: slice, column_count: int) -> Tensor:
    """Return the overlapping 6x6 tiles of a zero-padded `[H, W, C]` as `[36, tiles, C]`."""
    height, width, channels = image.shape
    top = tile_rows.start * _TILE_SIZE - 1
    bottom = tile_rows.stop * _TILE_SIZE + 1
    column_padding = (1, column_count * _TILE_SIZE + 1 - width)
    row_padding = (max(-top, 0), max(bottom - height, 0))
    band = F.pad(image[max(top, 0) : bottom], (0, 0, *column_padding, *row_padding))
    tiles = band.unfold(0, _INPUT_TILE_SIZE, _TILE_SIZE).unfold(1, _INPUT_TILE_SIZE, _TILE_SIZE)
    return tiles.permute(3, 4, 0, 1, 2).reshape(_INPUT_TILE_SIZE**2, -1, channels)


def dispatch_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.conv2d(x, weight, bias, padding=1)`, by `convolve_winograd` if that is faster.

    Args:
        x: `[B, C, H, W]`.
        weight: `[K, C, 3, 3]`.
        bias: `[K]`.

    Returns:
        `[B, K, H, W]`.
    """
    if (
        x.device.type == "cpu"
        and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and not torch.is_autocast_enabled("cpu")
        and x.dtype == torch.float32
        and min(weight.shape[:2]) >= _MIN_CHANNELS
        and x.numel() >= _MIN_PIXELS * x.shape[1]
    ):
        return convolve_winograd(x, weight, bias)
    return F.conv2d(x, weight, bias, padding=1)


class WinogradConv2d(nn.Module):
    """Runs a convolution with `dispatch_conv3x3`, in a model prepared for inference."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    @staticmethod
    def supports_layer(conv: nn.Conv2d) -> bool:
        """Return whether `conv` is a wide, dense 3x3 convolution that preserves the size."""
        return (
            conv.kernel_size == (3, 3)
            and conv.stride == conv.padding == conv.dilation == (1, 1)
            and (conv.groups, conv.padding_mode) == (1, "zeros")
            and min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
        )

    def forward(self, x: Tensor) -> Tensor:
        return dispatch_conv3x3(x, self.conv.weight, self.conv.bias)
