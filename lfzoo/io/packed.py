"""Images that contain a full grid of views: lenslet images, mosaics and quilts.

Every `image` is an array `[H, W, C]`.
"""

import re
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lfzoo.ops.rigs import Grid

_QUILT_PATTERN = re.compile(r"(?<![a-z])qs([1-9][0-9]*)x([1-9][0-9]*)")
_MAX_GRID_LENGTH = 32
_MIN_VIEW_LENGTH = 16
_JPEG_BLOCK_SIZE = 8


def parse_quilt_grid(name: str) -> Grid | None:
    """Return the rows and columns of tiles that a Looking Glass file name states.

    Args:
        name: A file name such as `toy_qs8x6.png`.
    """
    match = _QUILT_PATTERN.search(name.lower())
    return (int(match[2]), int(match[1])) if match else None


def is_eslf(name: str, size: tuple[int, int] = (0, 0), has_alpha: bool = False) -> bool:
    """Return whether a file has the name, or the size and alpha, of a Lytro Illum's ESLF export.

    Args:
        name: The file name.
        size: The image's height and width.
        has_alpha: Whether it has an alpha channel.
    """
    return "eslf" in name.lower() or (has_alpha and min(size) >= 5000)


def _get_green_channel(image: NDArray[Any]) -> NDArray[Any]:
    return image[..., min(1, image.shape[-1] - 1)]


def _sample_lines(image: NDArray[Any]) -> list[NDArray[np.float32]]:
    """Return a sample of the image's columns, and one of its rows."""
    green = _get_green_channel(image)
    samples = []
    for lines in (green.T, green):
        # Evenly spaced lines could all cross the black corners of the lenslets.
        indices = (np.arange(min(len(lines), 96)) * 0.618034 % 1 * len(lines)).astype(int)
        samples.append(lines[indices].astype(np.float32))
    return samples


def _compute_mean_difference(lines: NDArray[np.float32], pixel_lag: int) -> float:
    return float(np.abs(lines[:, pixel_lag:] - lines[:, :-pixel_lag]).mean()) + 1e-6


def _compute_log_steps(lines: NDArray[np.float32], pixel_lag: int) -> NDArray[Any]:
    """Return, at each position, the log mean squared difference to the pixel `pixel_lag` later."""
    steps = np.square(lines[:, pixel_lag:] - lines[:, :-pixel_lag]).mean(0)
    return np.asarray(np.log(steps + 0.02 * steps.mean() + 1e-12))


def _fold_steps(steps: NDArray[Any], period_length: int) -> NDArray[Any]:
    """Return the median step at each phase of a period."""
    periods = steps[: len(steps) // period_length * period_length].reshape(-1, period_length)
    return np.asarray(np.median(periods, 0))


def _compute_border_contrast(pattern: NDArray[Any], pixel_lag: int) -> float:
    """Return the ratio by which the steps across a lenslet's border differ from those inside it.

    They are larger, unless parallax reflects the image there: then a lag of 2 finds no step.
    """
    if len(pattern) <= pixel_lag:
        return 1.0
    difference = pattern[-pixel_lag:].max() - np.median(pattern[:-pixel_lag])
    return float(np.exp(difference if pixel_lag == 1 else -difference / 2))


def _find_border_period(
    lines: NDArray[np.float32], pixel_lag: int, candidates: list[int]
) -> int | None:
    """Return the period of the lenslets' borders along `lines`."""
    steps = _compute_log_steps(lines, pixel_lag)
    patterns = {period: _fold_steps(steps, period) for period in {*candidates, _JPEG_BLOCK_SIZE}}
    max_variance = max(pattern.var() for pattern in patterns.values())
    period = min(p for p, pattern in patterns.items() if pattern.var() >= 0.8 * max_variance)
    # JPEG blocks have borders too, and the pixels of an upsampled photo have weaker ones.
    block_pattern = patterns[_JPEG_BLOCK_SIZE]
    if period % _JPEG_BLOCK_SIZE == 0:
        min_contrast = 20 if np.exp(block_pattern[-1] / 2) > 0.03 * np.ptp(lines) else np.inf
    elif period in (2, 4):
        min_contrast = 3.5 if block_pattern[7] - block_pattern[3] < 0.3 else np.inf
    else:
        min_contrast = 2.5 if period % 3 == 0 else 2
    contrast = _compute_border_contrast(patterns[period], pixel_lag)
    return period if period in candidates and contrast > min_contrast else None


def _find_lenslet_period(lines: NDArray[np.float32]) -> int | None:
    """Return the width of a lenslet along `lines`, or None if they are a photo's."""
    length = lines.shape[1]
    max_period = min(_MAX_GRID_LENGTH, length // _MIN_VIEW_LENGTH)
    candidates = [period for period in range(2, max_period + 1) if length % period == 0]
    if not candidates:
        return None
    for pixel_lag in (1, 2):
        if period := _find_border_period(lines, pixel_lag, candidates):
            return period
    # Under wide parallax or vignetting, a pixel best matches the same pixel of the next lenslet.
    lags = range(1, candidates[-1] + 1)
    differences = [0.0, *(_compute_mean_difference(lines, lag) for lag in lags)]
    ratio, period = min((differences[p] / max(differences[:p]), p) for p in candidates)
    return period if ratio < 0.85 else None


def detect_lenslet_grid(image: NDArray[Any]) -> Grid | None:
    """Return the grid of a lenslet image from the period of its lenslets, or None.

    Args:
        image: `[H, W, C]`.
    """
    row_count, column_count = map(_find_lenslet_period, _sample_lines(image))
    if row_count and column_count and 0.5 <= row_count / column_count <= 2:
        return row_count, column_count
    return None


def _has_lenslets(image: NDArray[Any], grid: Grid) -> bool:
    """Return whether there is even weak evidence of lenslets with the periods of `grid`."""

    def has_period(lines: NDArray[np.float32], period_length: int) -> bool:
        if lines.shape[1] < 4 * period_length:
            return False
        half_period_difference = _compute_mean_difference(lines, period_length // 2)
        if _compute_mean_difference(lines, period_length) < 0.9 * half_period_difference:
            return True
        patterns = {n: _fold_steps(_compute_log_steps(lines, n), period_length) for n in (1, 2)}
        return any(_compute_border_contrast(pattern, n) > 1.6 for n, pattern in patterns.items())

    axes = zip(_sample_lines(image), grid, strict=True)
    return all(has_period(lines, period) for lines, period in axes if period > 1)


def _create_thumbnail(image: NDArray[Any], max_length: int = 512) -> Tensor:
    green = _get_green_channel(image)
    row_stride, column_stride = (max(1, length // (2 * max_length)) | 1 for length in green.shape)
    grey = torch.from_numpy(green[::row_stride, ::column_stride].astype(np.float32))
    size = (min(max_length, grey.shape[0]), min(max_length, grey.shape[1]))
    return F.adaptive_avg_pool2d(grey[None], size)[0]


def _score_tile_counts(lines: Tensor, image_length: int) -> dict[int, float]:
    """Return, for each tile count along `lines`, the difference of adjacent tiles: 0 to about 1."""
    lines = lines[:: max(1, len(lines) // 64)]
    width = lines.shape[1]

    def compute_difference(pixel_lag: float) -> float:
        integer_lag = int(pixel_lag)
        shifted = lines[:, integer_lag:-1].lerp(lines[:, integer_lag + 1 :], pixel_lag % 1)
        return float((shifted - lines[:, : width - integer_lag - 1]).abs().mean()) + 1e-6

    ratios = {}
    for count in range(2, min(_MAX_GRID_LENGTH, image_length // _MIN_VIEW_LENGTH) + 1):
        can_be_quilt = count <= 12 and image_length >= 2048  # whose tiles need not divide it
        if image_length % count == 0 or can_be_quilt:
            tile_width = width / count
            baseline = min(compute_difference(tile_width * x) for x in (0.4, 0.6, 0.8))
            ratios[count] = compute_difference(tile_width) / baseline
    return ratios


def detect_mosaic_grid(image: NDArray[Any], max_ratio: float = 0.6) -> Grid | None:
    """Return the grid of a mosaic from the period at which it repeats, or None.

    Args:
        image: `[H, W, C]`.
        max_ratio: The largest difference of adjacent tiles, relative to that at other lags.
    """
    grey = _create_thumbnail(image)
    counts = []
    for lines, image_length in ((grey.T, image.shape[0]), (grey, image.shape[1])):
        ratios = _score_tile_counts(lines, image_length)
        counts.append(max((count for count in ratios if ratios[count] < max_ratio), default=1))
    return None if counts == [1, 1] else (counts[0], counts[1])


def split_mosaic(image: NDArray[Any], grid: Grid) -> NDArray[Any]:
    """Return the tiles of a mosaic as `[U, V, H, W, C]`, without a copy.

    Args:
        image: `[U * H, V * W, C]`.
        grid: `(U, V)`.
    """
    height, width, channel_count = image.shape
    shape = (grid[0], height // grid[0], grid[1], width // grid[1], channel_count)
    return image.reshape(shape).swapaxes(1, 2)


def split_lenslets(image: NDArray[Any], grid: Grid) -> NDArray[Any]:
    """Return the views of a lenslet image as `[U, V, H, W, C]`, without a copy.

    Args:
        image: `[H * U, W * V, C]`.
        grid: `(U, V)`.
    """
    height, width, channel_count = image.shape
    shape = (height // grid[0], grid[0], width // grid[1], grid[1], channel_count)
    return image.reshape(shape).transpose(1, 3, 0, 2, 4)


def detect_packing(image: NDArray[Any]) -> tuple[str, Grid] | None:
    """Detect an image that is clearly not a single photo.

    Args:
        image: `[H, W, C]`.

    Returns:
        "mosaic" or "lenslet image", and the grid. None for a photo.
    """
    for name, detect_grid, split_views in (
        ("mosaic", detect_mosaic_grid, split_mosaic),
        ("lenslet image", detect_lenslet_grid, split_lenslets),
    ):
        if grid := detect_grid(image):
            height, width = image.shape[0] // grid[0], image.shape[1] // grid[1]
            views = split_views(image[: height * grid[0], : width * grid[1]], grid)
            stride = max(1, height // 128)
            green = _get_green_channel(views)[..., ::stride, ::stride]
            corner = green[0, 0].astype(np.float32)
            centre = green[grid[0] // 2, grid[1] // 2].astype(np.float32)
            # Identical views are a tiled or an upsampled photo.
            return (name, grid) if np.abs(corner - centre).mean() > 0.002 * np.ptp(centre) else None
    return None


def contains_grid(image: NDArray[Any], grid: Grid, *, accept_weak_evidence: bool) -> bool:
    """Return whether an image is a mosaic or a lenslet image of `grid`.

    Args:
        image: `[H, W, C]`.
        grid: The stated grid.
        accept_weak_evidence: Whether any sign of lenslets with that period is sufficient.
    """
    packing = detect_packing(image)
    if packing is not None and packing[1] == grid:
        return True
    return accept_weak_evidence and _has_lenslets(image, grid)


def is_mosaic(image: NDArray[Any], grid: Grid) -> bool:
    """Distinguish a mosaic from a lenslet image: its tiles differ less than the cells of a tile.

    Args:
        image: `[H, W, C]`, whose size is a multiple of `grid`.
        grid: The grid, which is not 1x1.
    """
    tiles = _get_green_channel(split_mosaic(image, grid))
    rows, columns = (slice(max(0, count // 2 - 1), count // 2 + 2) for count in grid)
    stride = max(1, min(tiles.shape[2:]) // 256) | 1
    central_tiles = torch.from_numpy(tiles[rows, columns, ::stride, ::stride].astype(np.float32))
    cells = F.adaptive_avg_pool2d(central_tiles, 6)

    def compute_difference(axis_pair: tuple[int, int]) -> float:
        return float(torch.cat([cells.diff(dim=axis).abs().flatten() for axis in axis_pair]).mean())

    between_tiles = compute_difference((0, 1))
    within_tiles = compute_difference((2, 3))
    if between_tiles < within_tiles / 3:  # weak evidence of lenslets is then probably JPEG blocks
        return detect_lenslet_grid(image) != grid
    return between_tiles < within_tiles and not _has_lenslets(image, grid)


def get_quilt_view(image: NDArray[Any], grid: Grid, index: int) -> NDArray[Any]:
    """Return one view of a quilt.

    Args:
        image: `[H, W, C]`. Pixels that do not fill a tile are at the top and the right.
        grid: The rows and columns of tiles.
        index: The view, counted row by row from the bottom left tile.
    """
    height, width = image.shape[0] // grid[0], image.shape[1] // grid[1]
    row, column = divmod(index, grid[1])
    bottom = image.shape[0] - row * height
    return image[bottom - height : bottom, column * width : (column + 1) * width]
